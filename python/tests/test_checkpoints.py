"""Loading, saving and attaching."""

import contextlib
import io
import json
import os
import re
import signal
import sys
import threading

import numpy as np
import pytest
import torch

import tensorlend as tl
import tensorlend.torch as tlt
from device_support import build_plugin, isolated, serving
from support import MIB, ROOT, TIMEOUT, child, examples_in, python, run, wait_until_asleep


def weights():
    return {"embedding": torch.arange(4096.0).view(64, 64), "bïas": torch.ones(3).bfloat16()}


def assert_same(got, expected):
    assert got.keys() == expected.keys()
    for name, tensor in expected.items():
        assert got[name].dtype == tensor.dtype and torch.equal(got[name], tensor), name


@pytest.fixture
def path(tmp_path):
    tlt.save(weights(), tmp_path / "model.safetensors", {"format": "pt"})
    return tmp_path / "model.safetensors"


@pytest.fixture(scope="module")
def socket(tmp_path_factory):
    path = tmp_path_factory.mktemp("served") / "model.safetensors"
    tlt.save(weights(), path, {"format": "pt"})
    with serving(path) as (socket, _):
        yield socket


def host_transfer(nbytes):
    return tl.Transfer(path="host", nbytes=nbytes, reason=None)


@pytest.mark.newest
def test_the_safetensors_package_reads_views_ties_and_every_library(tmp_path):
    from safetensors import safe_open

    matrix = torch.nn.Parameter(torch.arange(12.0).view(3, 4))
    tensors = {
        "matrix": matrix,
        "tied": matrix,
        "view": matrix.T[1:, ::2],
        "expanded": torch.tensor([True]).expand(2, 3),
        "scalar": torch.tensor(7),
        "empty": torch.empty(0, 5),
    }
    others = {"array": np.arange(5, dtype=np.int16)[::-1], "lent": tl.tensor(matrix.detach())}
    transfers = tl.save(tensors | others, tmp_path / "file", {"step": "9"})
    with safe_open(tmp_path / "file", "pt") as file:
        assert file.metadata() == {"step": "9"}
        read = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    assert_same(read, tensors | {"array": torch.arange(5).flip(0).short(), "lent": matrix})
    assert transfers == [host_transfer(sum(each.nbytes for each in read.values()))]


def test_a_load_tells_its_metadata_path_and_progress(path):
    calls, total = [], sum(tensor.nbytes for tensor in weights().values())
    loaded = tlt.load(path.parent, progress=lambda *counts: calls.append(counts))
    assert_same(loaded, weights())
    assert (loaded.metadata, loaded.transfers) == ({"format": "pt"}, [host_transfer(total)])
    assert (calls[0], calls[-1]) == ((0, total), (total, total))


def test_a_loaded_checkpoint_serves_as_a_state_dict(path, pipe):
    loaded, stream = tlt.load(path), io.BytesIO()
    assert pipe[0].send(loaded).copies == ()
    assert_same(pipe[1].recv(), weights())
    torch.save(loaded, stream)
    assert_same(torch.load(io.BytesIO(stream.getvalue()), weights_only=True), weights())


def test_shards_load_whole_or_by_name(tmp_path):
    shards = {name: f"{number}.safetensors" for number, name in enumerate(weights())}
    for name, shard in shards.items():
        tlt.save({name: weights()[name]}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_same(tlt.load(tmp_path), weights())
    with pytest.raises(tl.InvalidError, match="absent"):
        tl.load(tmp_path, names=["absent"])
    (tmp_path / "0.safetensors").unlink()
    assert list(tl.load(tmp_path, names={"bïas"})) == ["bïas"]
    with pytest.raises(FileNotFoundError, match=r"0\.safetensors"):
        tl.load(tmp_path)
    with pytest.raises(tl.UnsupportedError, match="one string"):
        tl.load(tmp_path, names="bïas")


@pytest.mark.parametrize(
    ("tensors", "metadata", "text"),
    [
        ({"count": 3}, None, 'cannot save "count": expected a tensor'),
        ({"sparse": torch.eye(2).to_sparse()}, None, 'cannot save "sparse"'),
        ({"wide": torch.zeros(1, dtype=torch.complex128)}, None, '"wide"'),
        ({1: torch.zeros(1)}, None, "1 is not one"),
        ({}, {"step": 9}, "9 is not one"),
        (torch.nn.ReLU(), None, "not a ReLU"),
    ],
)
def test_what_cannot_be_saved_is_named_and_the_old_file_stays(path, tensors, metadata, text):
    with pytest.raises(tl.Error, match=text):
        tl.save(tensors, path, metadata)
    assert_same(tlt.load(path), weights())


def test_saving_into_a_missing_folder_is_an_os_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        tl.save(weights(), tmp_path / "nowhere/file")


def test_a_dangling_link_and_a_directory_are_their_own_os_errors(tmp_path):
    (tmp_path / "link").symlink_to("pruned")
    with pytest.raises(FileNotFoundError, match="pruned"):
        tl.load(tmp_path / "link")
    with pytest.raises(IsADirectoryError):
        tl.save(weights(), tmp_path)


def test_an_exception_from_progress_ends_the_work_and_leaves_nothing(path):
    def give_up(done, _total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tl.save({"large": np.zeros(16 * MIB, np.uint8)}, path, progress=give_up)
    assert list(path.parent.iterdir()) == [path]
    pool = tl.Pool()
    with pytest.raises(KeyboardInterrupt):
        tl.load(path, pool=pool, progress=give_up)
    assert pool.stats()["live_bytes"] == 0
    assert_same(tlt.load(path), weights())


def test_python_exits_cleanly_while_a_daemon_thread_loads(tmp_path):
    # The load looks for Ctrl-C now and then, and must outlast the interpreter to do so too late.
    size, path = 1024 * MIB, tmp_path / "sparse.safetensors"
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}})
    path.write_bytes(len(header).to_bytes(8, "little") + header.encode())
    os.truncate(path, path.stat().st_size + size)
    source = """
        import os, sys, threading, time, tensorlend as tl

        class SlowExit:
            def __del__(self, sleep=time.sleep, write=os.write):
                sleep(2)
                write(1, b"slow")

        sys.slow_exit = SlowExit()
        threading.Thread(target=tl.load, args=sys.argv[1:], daemon=True).start()
        time.sleep(0.02)
    """
    done = run(*python(source, path))
    assert (done.stdout, done.stderr) == ("slow", "")


@pytest.mark.parametrize("device", ["vulkan:0", "npu:1"])
@isolated
def test_a_checkpoint_goes_to_a_device_and_back_by_the_fallback(path, device):
    tl.load_plugin(build_plugin())
    loaded = tl.load(path, device)
    assert {tensor.device for tensor in loaded.values()} == {device}
    assert [each.path for each in loaded.transfers + tl.save(loaded, path)] == ["fallback"] * 2
    assert_same(tlt.load(path), weights())
    with pytest.raises(tl.CopyRefusedError, match="strict"):
        tl.load(path, device, strict=True)
    with pytest.raises(tl.DeviceError, match=device):
        tlt.load(path, device)


def test_attached_weights_are_frozen_and_can_be_lent_on(socket, pipe):
    attached = tl.attach(socket)
    assert attached.metadata == {"format": "pt"}
    assert all(each.frozen and each.route == "host-memfd" for each in attached.values())
    assert pipe[0].send(attached).copies == ()
    assert np.array_equal(np.asarray(pipe[1].recv()["embedding"]), weights()["embedding"])
    assert list(tl.attach(socket, names=["bïas"])) == ["bïas"]
    with pytest.raises(tl.InvalidError, match="absent"):
        tl.attach(socket, names=["absent"])


def write_in_place(socket, end):
    attached = tlt.attach(socket)
    attached["embedding"].mul_(2)
    attached["bïas"].zero_()
    assert attached["embedding"][0, 1] == 2
    end.send("written")
    end.recv(TIMEOUT)


def test_an_in_place_operation_on_attached_weights_reaches_nobody_else(socket, pipe):
    before, copies = tlt.attach(socket), tl.stats()["copies"]
    with child(write_in_place, socket, pipe[1]):
        assert pipe[0].recv(TIMEOUT) == "written"
        assert_same(before, weights())
        assert_same(tlt.attach(socket), weights())
        pipe[0].send("seen")
    assert tl.stats()["copies"] == copies


def test_written_weights_are_private_memory_like_any_other(socket, pipe):
    tensor = tlt.attach(socket)["embedding"].add_(1)
    assert not tlt.is_lent(tensor) and not tensor.is_shared()
    (copy,) = pipe[0].send(tensor[0, :2]).copies
    assert (copy.nbytes, pipe[1].recv().tolist()) == (8, [1, 2])
    assert tlt.is_lent(tlt.share(tensor)) and tensor[0, 0] == 1


def test_attach_waits_for_a_server_and_its_weights_outlive_it(path):
    socket = path.with_suffix(".sock")
    with pytest.raises(FileNotFoundError):
        tl.attach(socket)
    with pytest.raises(TimeoutError, match=socket.name):
        tl.attach(socket, 0.05)
    results = []
    waiter = threading.Thread(target=lambda: results.append(tlt.attach(socket, TIMEOUT)))
    waiter.start()
    with serving(path) as (_, server):
        waiter.join()
        server.kill()
    assert_same(results[0], weights())


def wait_for_ever(socket, end):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        end.send("waiting")
        tl.attach(socket, 10 * TIMEOUT)


@pytest.mark.parametrize("is_listening", [False, True])
def test_ctrl_c_ends_an_attach(tmp_path, pipe, is_listening):
    socket = tmp_path / "silent"
    listener = tl.listen(socket) if is_listening else contextlib.nullcontext()
    with listener, child(wait_for_ever, socket, pipe[1]) as process:
        pipe[0].recv(TIMEOUT)
        wait_until_asleep(process.pid)
        os.kill(process.pid, signal.SIGINT)


@isolated
def test_device_weights_that_cannot_be_lent_are_reported(path):
    os.environ["EXAMPLE_NPU_IPC"] = "0"
    tl.load_plugin(build_plugin())
    with serving(path, "--device=npu:0", f"--plugin={build_plugin()}") as (socket, _):
        with pytest.warns(tl.CopyWarning, match="2 of the tensors"):
            assert (
                tl.attach(socket)["embedding"].tobytes() == weights()["embedding"].numpy().tobytes()
            )
        with pytest.raises(tl.CopyRefusedError):
            tl.attach(socket, strict=True)


def test_the_examples_in_the_manual_run(tmp_path):
    examples = examples_in("docs/reference/python-checkpoints.md")
    assert examples
    run(sys.executable, "-c", "\n".join(examples), cwd=tmp_path)


@pytest.mark.newest
def test_several_workers_run_one_copy_of_a_transformers_model():
    example = ROOT / "python/examples/one_model_many_workers.py"
    output = run(sys.executable, example).stdout
    reports = re.findall(r"norm ([\d.]+), (\d+) of (\d+) bytes shared", output)
    assert len(reports) == 3 and len(set(reports)) == 1, output
    norm, shared, total = reports[0]
    assert float(norm) > 0 and int(shared) == int(total) > 20 * MIB
