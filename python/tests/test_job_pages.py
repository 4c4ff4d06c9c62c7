"""Follows docs/serve.md and docs/robot.md, with their own programs and commands."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys

import pytest

import tensorlend as tl
from support import ROOT, TIMEOUT, examples_in, run, wait_until

pytestmark = pytest.mark.newest

TENSORLEND = [sys.executable, "-m", "tensorlend"]


class Reader(contextlib.ExitStack):
    """Someone who has saved a page's programs in a folder, and runs its commands there."""

    def __init__(self, page, folder):
        super().__init__()
        self.text, self.folder = (ROOT / page).read_text(), folder
        for program in examples_in(page):
            (folder / re.match(r"# (\w+\.py)\n", program)[1]).write_text(program)
        (folder / "python").symlink_to(ROOT / "python")

    def start(self, command, replacing=None):
        """Run one of the page's commands, with other words for any in `replacing`."""
        assert command in self.text.splitlines()
        name, *words = [(replacing or {}).get(word, word) for word in command.split()]
        process = subprocess.Popen(
            [*{"python": [sys.executable], "tensorlend": TENSORLEND}[name], *words],
            cwd=self.folder,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def sees(self, process, line):
        """The process prints this line next, and the page shows it."""
        assert process.stdout.readline() == line + "\n"
        assert line in self.text.splitlines()


def enter(process, line):
    print(line, file=process.stdin, flush=True)


def read_until(process, pattern):
    passed = []
    for line in process.stdout:
        if found := re.match(pattern, line):
            return found
        passed.append(line)
    pytest.fail(f"{process.args} ended without {pattern!r}:\n{''.join(passed)}")


def kill(process):
    process.kill()
    process.wait()


def wait_for_copies(*groups):
    """Until `tensorlend ps` shows that each group of processes holds one copy, and no other."""
    expected = sorted(sorted(process.pid for process in group) for group in groups)
    pids = {pid for group in expected for pid in group}

    def holders():
        segments = json.loads(run(*TENSORLEND, "ps", "--json").stdout)["segments"]
        return sorted(sorted(it["holders"]) for it in segments if pids & set(it["holders"]))

    wait_until(lambda: holders() == expected)


def test_workers_share_weights_through_a_reload_and_a_restart(tmp_path):
    serve = "tensorlend serve model.safetensors --socket weights.sock"
    with Reader("docs/serve.md", tmp_path) as reader:
        workers = first, second = [reader.start("python worker.py") for _ in range(2)]
        assert reader.start("python save_model.py 1").wait(TIMEOUT) == 0
        server = reader.start(serve)
        read_until(server, "ready: 1 tensor, 16.0 MiB, on cpu at ")
        for worker in workers:
            reader.sees(worker, "version 1, 16777216 bytes shared")
        wait_for_copies([server, *workers])

        assert reader.start("python save_model.py 2").wait(TIMEOUT) == 0
        server.send_signal(signal.SIGHUP)
        read_until(server, "reloaded")
        enter(first, "update")
        reader.sees(first, "version 2, 16777216 bytes shared")
        wait_for_copies([server, first], [second])

        kill(server)
        for worker, answer in (first, "answer: 6.0"), (second, "answer: 3.0"):
            enter(worker, "3")
            reader.sees(worker, answer)

        server = reader.start(serve)
        for worker in workers:
            enter(worker, "update")
            reader.sees(worker, "version 2, 16777216 bytes shared")
        wait_for_copies([server, *workers])


def test_a_service_writes_to_the_batch_of_a_token(tmp_path):
    with Reader("docs/serve.md", tmp_path) as reader:
        service = reader.start("python service.py 8000", {"8000": "0"})
        port = read_until(service, r"listening on port (\d+)")[1]
        client = reader.start("python client.py 8000", {"8000": port})
        reader.sees(client, "sent 52 bytes for 19267584, and the largest value is now 1.0")


def read_past(detector, frame):
    """Read until a detector reports a frame after this one, and give its count of missed ones."""
    while True:
        found = read_until(detector, r"frame (\d+): square at (\d+), (\d+) missed")
        number, left, missed = map(int, found.groups())
        assert left == number % 1856
        if number > frame:
            return missed


def test_readers_go_on_when_another_stops_and_when_the_camera_restarts(tmp_path):
    path = tmp_path / "camera.sock"
    with Reader("docs/robot.md", tmp_path) as reader, tl.Subscriber(path) as viewer:

        def start(program):
            return reader.start(f"python {program} /tmp/camera.sock", {"/tmp/camera.sock": path})

        fast, slow = (start("python/examples/detector.py") for _ in range(2))
        watchdog, camera = start("watchdog.py"), start("camera.py")
        read_until(watchdog, "the camera is running")
        read_past(slow, 0)

        slow.send_signal(signal.SIGSTOP)
        os.waitpid(slow.pid, os.WUNTRACED)
        newest = max(viewer.recv(TIMEOUT)["number"] for _ in range(10))
        read_past(fast, newest)
        slow.send_signal(signal.SIGCONT)
        assert read_past(slow, newest) > 0
        kill(slow)

        kill(camera)
        read_until(watchdog, "the camera is gone")
        while viewer.poll():
            newest = viewer.recv()["number"]
        start("camera.py")
        read_until(watchdog, "the camera is running")
        # The first camera never got this far, so the frame is the second one's.
        read_past(fast, newest + 30)
