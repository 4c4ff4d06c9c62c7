"""Whole programs: the examples, the frameworks, the benchmark and a Rust peer."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch

import built
import tensorlend as tl
from support import ROOT, TIMEOUT, examples_in, run, with_small_dev_shm

pytestmark = pytest.mark.newest

EXAMPLES = ROOT / "python/examples"


@contextlib.contextmanager
def started(command, **options):
    """A program in a process group of its own, which ends with the block."""
    options |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, start_new_session=True, **options) as program:
        try:
            yield program
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(program.pid, signal.SIGKILL)


def test_the_training_example_learns():
    assert run(sys.executable, EXAMPLES / "train.py").stdout.endswith("accuracy 1.00\n")


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/troubleshooting.md",
        "docs/reference/python.md",
        "docs/reference/data-loading.md",
        "docs/reference/tokens.md",
        "docs/reference/install.md",
        "docs/reference/serving.md",
        "docs/reference/topics.md",
    ],
)
def test_the_examples_in_the_docs_run(page, tmp_path):
    examples = examples_in(page)
    assert examples
    (tmp_path / "examples.py").write_text("\n".join(examples))
    run(sys.executable, "examples.py", cwd=tmp_path)


def test_the_programs_of_the_training_page_print_what_it_shows(tmp_path):
    programs = {source.split()[1]: source for source in examples_in("docs/train.md")}
    for name, source in programs.items():
        (tmp_path / name).write_text(source)
    page = (ROOT / "docs/train.md").read_text()
    commands = re.findall(r"^\$ (.*)\n((?:[^$`].*\n)*)", page, re.M)
    assert programs and set(programs) <= {command.split()[1] for command, _ in commands}
    for command, shown in commands:
        words = [sys.executable if word == "python" else word for word in command.split()]
        done = run(*words, check=False, cwd=tmp_path)
        # A shell adds this line for a program that SIGKILL has ended.
        ending = {0: "", -signal.SIGKILL: "Killed\n"}.get(done.returncode, "an error")
        assert done.stdout + ending == shown, f"{command}\n{done.stderr}"


def test_the_broadcast_example_gives_every_rank_shared_weights(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def node(rank):
        options = f"--nnodes 2 --node-rank {rank} --nproc-per-node 2 --master-port {port}"
        command = [sys.executable, "-m", "torch.distributed.run", *options.split()]
        command += ["--master-addr", "127.0.0.1", EXAMPLES / "weights_across_nodes.py"]
        return started(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TMPDIR": tmp_path})

    with node(0) as first, node(1) as second:
        output = "".join(each.communicate(timeout=2 * TIMEOUT)[0] for each in (first, second))
    assert (first.returncode, second.returncode) == (0, 0), output
    ranks = re.findall(r"rank \d: output (\S+), (\d+) bytes shared", output)
    assert ranks == [(ranks[0][0], str(4 * (257 * 1024 + 1025 * 8)))] * 4


@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_a_framework_trains_with_a_small_dev_shm_only_after_install(framework, tmp_path):
    script = ROOT / "python/tests/train_with_framework.py"
    command = with_small_dev_shm(sys.executable, script, framework, tmp_path)
    # torch's queue may only print the failure and then wait for ever, so the run is cut off there.
    out_of_shm, output = re.compile(r"No space left on device|insufficient shared memory"), ""
    with started(command) as program:
        for line in program.stdout:
            output += line
            if out_of_shm.search(line):
                break
    assert "trained with install" in output and "trained without" not in output, output
    assert out_of_shm.search(output), output


def test_the_benchmark_writes_its_rows(tmp_path):
    path = tmp_path / "rows.json"
    cases = ["connection, filled 4 KiB", "Queue, filled 4 KiB", "2 consumers"]
    run(sys.executable, ROOT / "python/benchmarks/run.py", "--quick", "--json", path, *cases)
    rows = json.loads(path.read_text())
    assert len(rows) == 3 and all(row["speedup"] > 0 and "filled" in row["case"] for row in rows)
    assert all(row["ours_p99"] >= row["ours"] and row["theirs_p99"] > 0 for row in rows[:2])


@pytest.mark.timeout(900)
def test_a_rust_end_and_a_python_end_talk_both_ways(tmp_path):
    listener = tl.listen(tmp_path / "socket")
    with started([built.rust_peer(), listener.path]) as peer:
        with listener, listener.accept(TIMEOUT) as connection:
            rest = [None, True, -(2**70), 1j, "é", b"\0", (1, {2: 3})]
            x = torch.arange(6.0).view(2, 3).t()
            connection.send({"factor": 2.0, "x": x, "rest": rest, "array": np.arange(2)})
            reply = connection.recv(TIMEOUT)
            connection.send(tl.Message(b"raw"))
            raw = connection.recv(TIMEOUT)
        assert peer.wait(TIMEOUT) == 0
    assert torch.equal(reply["x"], 2 * x) and torch.equal(reply["request"]["x"], x)
    assert reply["request"]["rest"] == rest and reply["request"]["array"].tolist() == [0, 1]
    assert type(raw) is tl.Message and raw.payload == b"raw" and raw.tensors[0].frozen
    assert np.asarray(raw.tensors[0]).tolist() == [1, 2, 3]
