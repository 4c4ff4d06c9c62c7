"""`save_async`: its writer, its memory and its failures."""

import concurrent.futures
import errno
import multiprocessing
import os
import resource
import signal
import stat
import sys
import threading
from pathlib import Path

import pytest
import torch

import tensorlend as tl
import tensorlend.torch as tlt
from cuda_support import Driver
from device_support import isolated
from support import MIB, TIMEOUT, python, run, run_in_child, wait_until
from tensorlend._background_saves import saves
from writer_support import (
    KILLED,
    die,
    has_ended,
    signal_the_writer_at,
    state,
    status_of,
    step_in,
    stop,
    writer_pid,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state"


@isolated
def test_the_file_has_the_state_as_it_was_when_the_call_returned(path, monkeypatch):
    signal_the_writer_at(0, signal.SIGSTOP)
    monkeypatch.chdir(path.parent)
    live = state(1) | {"lent": tlt.empty(2).fill_(1), "list": [1]}
    future = tlt.save_async(live, "state")
    assert isinstance(future, concurrent.futures.Future) and not future.cancel()
    live["weight"].zero_(), live["lent"].zero_(), live["list"].clear(), os.chdir("/")
    wait_until(lambda: status_of(writer_pid()) == "T")
    assert not future.done() and not path.exists()
    os.kill(writer_pid(), signal.SIGCONT)
    future.result(TIMEOUT)
    loaded = tlt.load_state(path)
    assert (step_in(path), loaded["lent"].tolist(), loaded["list"]) == (1, [1, 1], [1])
    assert "libtorch" not in Path(f"/proc/{writer_pid()}/maps").read_text()


@isolated
def test_a_snapshot_has_every_byte_at_any_length_and_alignment(path):
    lengths = [*range(35), 32 * MIB + 17]
    live = [torch.randint(256, (n + n % 5,), dtype=torch.uint8)[n % 5 :] for n in lengths]
    tlt.save_async(live, path).result(TIMEOUT)
    assert all(map(torch.equal, tlt.load_state(path), live))


@isolated
def test_a_further_save_waits_and_then_reuses_the_memory(path):
    big = state(1, 8 * MIB)
    tlt.save_async(big, path).result(TIMEOUT)
    before, faults = saves._pool.stats(), resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    stop(writer_pid())
    first = tlt.save_async(big, path)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        call = threads.submit(tlt.save_async, big, path)
        assert not concurrent.futures.wait([call], 0.3).done
        assert saves._pool.stats()["allocations"] == before["allocations"] + 1
        os.kill(writer_pid(), signal.SIGCONT)
        second = call.result(TIMEOUT)
    assert first.done() and second.result(TIMEOUT) is None
    assert saves._pool.stats()["warm_bytes"] == before["warm_bytes"] < 40 * MIB
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < 2000


@pytest.mark.newest
@isolated
def test_the_snapshot_stays_warm_after_an_ordinary_pool_has_been_trimmed(path):
    tlt.save_async(state(1, 2 * MIB), path).result(TIMEOUT)
    warm, ordinary = saves._pool.stats()["warm_bytes"], tl.Pool(idle_timeout=6)
    ordinary.empty(MIB).write(b"used")
    wait_until(lambda: ordinary.stats()["warm_bytes"] == 0)
    assert saves._pool.stats()["warm_bytes"] == warm >= 8 * MIB


@isolated
def test_states_of_changing_sizes_and_many_tensors_take_bounded_memory(path):
    for step in range(1, 13):
        tlt.save_async(state(step, MIB + step * 50_000), path)
    tlt.save_async([torch.tensor(n) for n in range(6000)], path).result(TIMEOUT)
    assert saves._pool.stats()["warm_bytes"] <= 16 * MIB
    assert [int(it) for it in tlt.load_state(path)] == list(range(6000))


@pytest.mark.newest
@isolated
def test_a_snapshot_comes_after_the_work_on_a_gpus_streams(cuda, path):
    driver, tensor = Driver(), tl.empty(MIB, "uint8", "cuda:0")
    tensor.record_stream(stream := driver.stream())
    driver.fill_slowly(tensor.data_ptr(), MIB, 7, stream)
    future = tlt.save_async({"weight": tensor}, path)
    tensor.write(bytes(MIB))
    future.result(TIMEOUT)
    assert tlt.load_state(path)["weight"].tobytes() == b"\7" * MIB
    assert "libcuda" not in Path(f"/proc/{writer_pid()}/maps").read_text()


@isolated
def test_a_save_keeps_the_mode_of_the_file_that_it_replaces(tmp_path):
    path = tmp_path / os.fsdecode(b"\xff" + b"n" * 254)
    os.umask(0o022)
    for mode in (0o644, 0o600, 0o440):
        tlt.save_async(state(1), path).result(TIMEOUT)
        assert stat.S_IMODE(path.stat().st_mode) == mode
        path.chmod({0o644: 0o600}.get(mode, 0o440))


@isolated
def test_a_failure_reaches_the_future_and_leaves_the_old_file(path, capfd):
    _, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    tlt.save_async(state(1), path).result(TIMEOUT)
    resource.prlimit(writer_pid(), resource.RLIMIT_FSIZE, (MIB, hard))
    for target, code in [
        (path, errno.EFBIG),
        (path.parent, errno.EISDIR),
        (path.parent / "absent" / "state", errno.ENOENT),
    ]:
        with pytest.raises(OSError, match=f"cannot write {target}: ") as caught:
            tlt.save_async(state(2, MIB), target).result(TIMEOUT)
        assert caught.value.errno == code and isinstance(caught.value, tl.Error)
    assert step_in(path) == 1 and os.listdir(path.parent) == ["state"]
    tlt.save_async(state(3), path).result(TIMEOUT)
    saves.finish()
    assert step_in(path) == 3 and not capfd.readouterr().err


@isolated
def test_a_save_never_replaces_an_index_of_shards(tmp_path):
    tlt.save({"a": torch.ones(2), "b": torch.ones(2)}, tmp_path, max_shard_size=8)
    (index,) = tmp_path.glob("*.json")
    renamed, before = index.rename(tmp_path / "index"), sorted(os.listdir(tmp_path))
    for target in (index, renamed):
        with pytest.raises(OSError, match=f"cannot write {target}: .*index of shards"):
            tlt.save_async(state(1), target).result(TIMEOUT)
    assert sorted(os.listdir(tmp_path)) == before and list(tlt.load(renamed)) == ["a", "b"]


@pytest.mark.parametrize("ending", ["exit", "dropped", "next save", "kill", "kill after failure"])
def test_a_failure_that_nobody_asks_for_is_printed_once(ending, path, capfd):
    pids, kept = multiprocessing.SimpleQueue(), []
    path.mkdir()

    def train():
        kept.append(tlt.save_async(state(1), path))
        pids.put(writer_pid())
        if ending == "dropped":
            kept.clear()
            wait_until(lambda: threading.active_count() == 1)
        elif ending == "next save":
            tlt.save_async(state(2), path / "inner").result(TIMEOUT)
            die()
        elif ending.startswith("kill"):
            concurrent.futures.wait(kept, TIMEOUT if ending.endswith("failure") else 0)
            die()

    run_in_child(train, exitcode=0 if ending in ("exit", "dropped") else KILLED)
    pid = pids.get()
    wait_until(lambda: has_ended(pid))
    assert capfd.readouterr().err.count(f"save_async did not save {path}: ") == 1


@pytest.mark.parametrize("is_killed", [True, False])
@pytest.mark.parametrize("fault", ["no folder", "no writer", "killed writer"])
def test_a_failure_that_only_the_trainer_knows_is_printed_once(fault, is_killed, path, capfd):
    pids = multiprocessing.SimpleQueue()
    target = path / "absent" if fault == "no folder" else path

    def train():
        if fault == "no writer":
            sys.executable = str(path / "python")
        elif fault == "killed writer":
            signal_the_writer_at(0, signal.SIGKILL)
        future = tlt.save_async(state(1), target)
        if fault == "killed writer":
            concurrent.futures.wait([future], TIMEOUT)
        pids.put(saves._writer and writer_pid())
        if is_killed:
            die()

    run_in_child(train, exitcode=KILLED if is_killed else 0)
    pid = pids.get()
    wait_until(lambda: pid is None or has_ended(pid))
    assert capfd.readouterr().err.count(f"save_async did not save {target}: ") == 1


def test_an_interpreter_waits_at_exit_and_can_save_from_an_exit_handler(tmp_path):
    source = """
        import atexit, os
        atexit.register(lambda: print(sorted(os.listdir())))
        atexit.register(lambda: tlt.save_async(2, "late"))
        import tensorlend.torch as tlt
        atexit.register(tlt.save_async, 1, "early")
        kept = tlt.save_async(0, "absent/state")
        kept.add_done_callback(lambda _: tlt.save_async(3, "chained"))
    """
    done = run(*python(source), cwd=tmp_path)
    assert done.stdout == "['chained', 'early', 'late']\n"
    assert done.stderr.count("did not save") == 1 and "absent/state" in done.stderr


def test_a_view_is_saved_in_a_child_forked_after_openmp_ran_and_at_exit(tmp_path):
    source = """
        import atexit, multiprocessing, signal, torch
        import tensorlend.torch as tlt

        def save(name):
            signal.alarm(60)
            tlt.save_async(view, name).result()

        torch.set_num_threads(2)
        view = torch.arange(1 << 20).add(1)[::2]
        worker = multiprocessing.get_context("fork").Process(target=save, args=["forked"])
        worker.start(), worker.join()
        assert worker.exitcode == 0
        atexit.register(save, "at exit")
    """
    run(*python(source), cwd=tmp_path)
    for name in ["forked", "at exit"]:
        assert torch.equal(tlt.load_state(tmp_path / name), torch.arange(1, 1 << 20, 2))


@isolated
def test_ctrl_c_ends_the_wait_of_a_further_save_and_loses_nothing(path):
    tlt.save_async(state(1), path).result(TIMEOUT)
    stop(writer_pid())
    future = tlt.save_async(state(2), path)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        tlt.save_async(state(3), path)
    os.kill(writer_pid(), signal.SIGCONT)
    assert future.result(TIMEOUT) is None and step_in(path) == 2
    assert tlt.save_async(state(4), path).result(TIMEOUT) is None and step_in(path) == 4


@isolated
def test_a_signal_handler_can_save_in_the_middle_of_a_save(path, monkeypatch):
    def snapshot(*args, real=tl._native.snapshot):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGUSR1)
        return real(*args)

    signal.signal(signal.SIGUSR1, lambda *_: tlt.save_async(state(2), path.with_name("last")))
    monkeypatch.setattr(tl._native, "snapshot", snapshot)
    tlt.save_async(state(1), path).result(TIMEOUT)
    assert (step_in(path), step_in(path.with_name("last"))) == (1, 2)
