"""`serve`, in this process and in the background."""

import contextlib
import gc
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorlend as tl
import tensorlend.torch as tlt
from device_support import filled, in_new_interpreter, isolated
from support import MIB, TIMEOUT, python, run, run_in_child, wait_until

either_way = pytest.mark.parametrize("detach", [False, True], ids=["here", "detached"])


def command(*words):
    return json.loads(run(sys.executable, "-m", "tensorlend", *words, "--json").stdout)


def listed(socket):
    return [it for it in command("ps")["servers"] if it["socket"] == str(socket)]


def children():
    return {
        pid for it in Path("/proc/self/task").glob("*/children") for pid in it.read_text().split()
    }


@pytest.fixture
def socket(tmp_path):
    return tmp_path / "wéights 1.sock"


@either_way
def test_any_librarys_tensors_are_copied_and_tied_ones_stored_once(socket, detach):
    table, lent = torch.nn.Parameter(torch.arange(12.0).view(3, 4)), tlt.empty(2).fill_(5)
    tensors = {
        "table": table,
        "head": table.detach(),
        "view": table.T[1:, ::2],
        "lent": lent,
        "lent again": tl.view(lent),
        "array": np.arange(6, dtype="i2")[::2],
        "scalar": torch.tensor(7).bfloat16(),
        "empty": torch.empty(0, 3),
    }
    with tl.serve(tl.Checkpoint(tensors, metadata={"step": "9"}), socket, detach) as server:
        assert (server.pid != os.getpid(), server.path) == (detach, socket)
        table.data.zero_(), lent.zero_()
        served, status = tlt.attach(socket, strict=True), command("inspect", socket)
    assert server.closed and not socket.exists() and not listed(socket)
    assert served.keys() == tensors.keys() and served.metadata == {"step": "9"}
    assert served["head"].data_ptr() == served["table"].data_ptr()
    assert served["head"].flatten().tolist() == list(range(12))
    assert served["view"].tolist() == [[1, 9], [2, 10], [3, 11]]
    assert (served["lent again"].tolist(), served["array"].tolist()) == ([5, 5], [0, 2, 4])
    assert (served["scalar"].dtype, served["scalar"].item()) == (torch.bfloat16, 7)
    assert served["empty"].shape == (0, 3)
    assert (status["bytes"], status["server"]["clients"]) == (48 + 24 + 8 + 6 + 2, 1)


@either_way
def test_the_kernel_refuses_a_write_to_served_tensors(socket, detach):
    def try_to_write():
        weights = tl.attach(socket)
        assert weights["a"].frozen
        maps = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
        spans = (([int(it, 16) for it in line[0].split("-")], int(line[4])) for line in maps)
        (inode,) = (it for (start, end), it in spans if start <= weights["a"].data_ptr() < end)
        files = [it for it in Path("/proc/self/fd").iterdir() if it.exists()]
        segment = next(it for it in files if it.stat().st_ino == inode)
        with pytest.raises(PermissionError), open(segment, "r+b", buffering=0) as file:
            file.write(b"x")
        tlt.attach(socket)["a"].zero_()

    with tl.serve({"a": torch.ones(4)}, socket, detach):
        run_in_child(try_to_write)
        assert tlt.attach(socket)["a"].tolist() == [1] * 4


@either_way
def test_a_file_is_served_in_another_dtype(socket, detach, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tl.save({"a": torch.ones(2)}, "model.safetensors", {"format": "pt"})
    with tl.serve("model.safetensors", socket.name, detach, dtype=torch.float16):
        served = tlt.attach(socket)
        assert listed(socket)[0]["checkpoint"] == str(tmp_path / "model.safetensors")
    assert (served["a"].dtype, served["a"].tolist()) == (torch.float16, [1, 1])
    assert served.metadata == {"format": "pt"}


@either_way
def test_a_server_that_cannot_start_says_why_and_leaves_nothing(socket, detach, tmp_path):
    (tmp_path / "page").write_text("<html>404</html>")
    before = children()
    for weights, error, text in [
        (tmp_path / "absent", FileNotFoundError, "absent"),
        (tmp_path / "page", tl.CheckpointFormatError, "HTML"),
        (torch.nn.Linear(1, 1), tl.UnsupportedError, "state dict, not Linear"),
        ({"step": 3}, tl.UnsupportedError, '"step": expected a tensor'),
        ({1: torch.ones(1)}, tl.UnsupportedError, "must be strings"),
        ({"a": torch.ones(1, device="meta")}, tl.DeviceError, '"a": .*meta'),
    ]:
        with pytest.raises(error, match=text):
            tl.serve(weights, socket, detach)
        assert not socket.exists()
    with tl.serve({}, socket):
        with pytest.raises(OSError, match="a live listener"):
            tl.serve({str(name): torch.ones(9) for name in range(9)}, socket, detach)
        assert tl.attach(socket) == {}
    assert children() <= before


@either_way
@isolated
def test_tensors_stay_on_their_devices_or_go_to_the_one_named(socket, detach, plugin):
    tl.load_plugin(plugin)
    tensors = {"near": filled(b"host", "cpu"), "far": filled(b"device", "npu:1")}
    for device, expected in (None, ["cpu", "npu:1"]), ("npu:0", ["npu:0"] * 2):
        with tl.serve(tensors, socket, detach, device=device):
            served = tl.attach(socket, strict=True)
            assert [served[name].device for name in tensors] == expected
            assert [served[name].tobytes() for name in tensors] == [b"host", b"device"]


def serve_from_cuda(socket):
    for detach in False, True:
        tensor = filled(b"device", "cuda:0")
        with tl.serve({"a": tensor, "tied": tensor}, socket, detach) as server:
            tensor.write(b"change")
            served = tl.attach(socket, strict=True)
            assert [(it.device, it.tobytes()) for it in served.values()] == [
                ("cuda:0", b"device")
            ] * 2
            assert [(it["pid"], it["bytes"]) for it in listed(socket)] == [(server.pid, 6)]


def test_tensors_on_the_stand_in_for_cuda_are_served(socket, cuda):
    in_new_interpreter(serve_from_cuda, str(socket))


def test_a_server_needs_no_reference_and_survives_a_forked_childs_close(socket):
    tl.serve({"a": np.ones(1)}, socket)
    gc.collect()
    with next(it for it in tl._serving._open if it.path == socket) as server:
        run_in_child(server.close)
        assert list(tl.attach(socket)) == ["a"]
        assert [(it["pid"], it["stop"]) for it in listed(socket)] == [(os.getpid(), None)]


SERVE_AND_END = """
    import os, sys, tensorlend as tl
    tensor = tl.empty(3, "uint8")
    tensor.write(b"abc")
    print(tl.serve({"a": tensor}, sys.argv[1], sys.argv[2] != "here").pid, flush=True)
    if sys.argv[2] == "killed":
        os.killpg(0, 9)
"""


def test_a_programs_own_server_ends_with_it(socket):
    run(*python(SERVE_AND_END, socket, "here"))
    assert not socket.exists()


@pytest.mark.parametrize("ending", ["exits", "killed"])
def test_a_detached_server_outlives_its_caller_until_it_is_stopped_as_ps_says(socket, ending):
    caller = run(*python(SERVE_AND_END, socket, ending), check=False, start_new_session=True)
    pid = int(caller.stdout)
    try:
        assert caller.returncode == (0 if ending == "exits" else -signal.SIGKILL)
        served, (server,) = tl.attach(socket, strict=True), listed(socket)
        assert (server["pid"], server["bytes"], server["stop"]) == (pid, 3, f"kill {pid}")
    finally:
        os.kill(pid, signal.SIGTERM)
    wait_until(lambda: not socket.exists())
    assert served["a"].tobytes() == b"abc"


def test_a_detached_server_keeps_one_copy_and_the_caller_none(socket):
    tensors, before = {str(n): torch.ones(MIB) for n in range(16)}, tl.stats()["own_bytes"]
    with tl.serve(tensors, socket, detach=True) as server:

        def resident():
            segments = command("ps")["segments"]
            return sum(it["resident_bytes"] for it in segments if it["owner"] == server.pid)

        assert 64 * MIB <= resident() < 70 * MIB
        wait_until(lambda: tl.stats()["own_bytes"] <= before)
        os.kill(server.pid, signal.SIGKILL)
        wait_until(lambda: server.closed)
        assert str(server.pid) not in children()


def test_a_detached_server_reloads_on_sighup(socket, tmp_path):
    path = tmp_path / "model.safetensors"
    tl.save({"a": torch.tensor(1)}, path)
    with tl.serve(path, socket, detach=True) as server:
        old = tlt.attach(socket)
        path.unlink()
        os.kill(server.pid, signal.SIGHUP)
        wait_until(lambda: "No such file" in (listed(socket)[0]["reload_error"] or ""))
        assert tlt.attach(socket)["a"] == 1
        tl.save({"a": torch.tensor(2)}, path)
        os.kill(server.pid, signal.SIGHUP)
        wait_until(lambda: tlt.attach(socket)["a"] == 2)
    assert old["a"] == 1


def test_an_interrupted_hand_over_leaves_no_server(socket, monkeypatch):
    def interrupted(connection, items, process):
        connection.send(items[0])
        wait_until(socket.exists)
        raise KeyboardInterrupt

    before = children()
    monkeypatch.setattr(tl._serving, "_hand_over", interrupted)
    with contextlib.suppress(KeyboardInterrupt):
        tl.serve({"a": torch.ones(1)}, socket, detach=True)
    assert not socket.exists() and children() <= before


def test_the_command_reloads_on_sighup_but_ends_if_that_is_from_a_closed_terminal(socket, tmp_path):
    path, (window, terminal) = tmp_path / "model.safetensors", os.openpty()
    tl.save({"a": torch.tensor(1)}, path)
    serve = [sys.executable, "-m", "tensorlend", "serve", path, "--socket", socket]
    with subprocess.Popen(serve, stdin=terminal, stdout=subprocess.DEVNULL) as server:
        try:
            os.close(terminal)
            assert tlt.attach(socket, TIMEOUT)["a"] == 1
            tl.save({"a": torch.tensor(2)}, path)
            server.send_signal(signal.SIGHUP)
            wait_until(lambda: tlt.attach(socket)["a"] == 2)
            os.close(window)
            server.send_signal(signal.SIGHUP)
            assert server.wait(TIMEOUT) == 0 and not socket.exists()
        finally:
            server.kill()
