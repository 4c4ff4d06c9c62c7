"""`save_async` when a trainer or a writer is killed or stopped, at each step."""

import concurrent.futures
import contextlib
import itertools
import multiprocessing
import os
import resource
import runpy
import signal
import sys
import threading

import pytest
import torch

import tensorlend as tl
import tensorlend.torch as tlt
from device_support import isolated
from support import MIB, ROOT, TIMEOUT, child, run_in_child, wait_until
from tensorlend import _background_saves
from tensorlend._background_saves import saves
from writer_support import (
    KILLED,
    die,
    has_ended,
    orphaned_save,
    signal_the_writer_at,
    state,
    step_in,
    writer_pid,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state"


@isolated
def test_a_writer_killed_at_any_step_fails_its_future_and_is_replaced(path):
    tlt.save_state(state(0), path)
    outcomes, boot = set(), _background_saves._BOOT
    for step in itertools.count():
        old = step_in(path)
        signal_the_writer_at(step, signal.SIGKILL)
        error = tlt.save_async(state(step + 1), path).exception(TIMEOUT)
        assert step_in(path) in (old, step + 1) and os.listdir(path.parent) == ["state"]
        if error is None:
            break
        assert isinstance(error, tl.Error) and "killed by signal 9" in str(error)
        outcomes.add(step_in(path) == old)
    assert outcomes == {True, False}
    _background_saves._BOOT = boot
    os.kill(idle := writer_pid(), signal.SIGKILL)
    wait_until(lambda: has_ended(idle) and len(os.listdir(f"/proc/{idle}/task")) == 1)
    tlt.save_async(state(99), path).result(TIMEOUT)
    assert step_in(path) == 99


def test_a_trainer_killed_at_any_step_leaves_a_whole_file_and_no_writer(path):
    def train(step, pids):
        steps = itertools.count()

        def trace(frame, event, _):
            if frame.f_code.co_name == "_save":
                if event == "line" and next(steps) == step:
                    pids.put(saves._writer and writer_pid())
                    die()
                return trace

        threading.settrace(trace)
        tlt.save_async(state(step + 1), path).result(TIMEOUT)
        pids.put("survived")
        die()

    tlt.save_state(state(0), path)
    outcomes, pids = [], multiprocessing.SimpleQueue()
    for step in itertools.count():
        old = step_in(path)
        run_in_child(train, step, pids, exitcode=KILLED)
        if (pid := pids.get()) == "survived":
            break
        wait_until(lambda pid=pid: pid is None or has_ended(pid))
        assert step_in(path) in (old, step + 1) and os.listdir(path.parent) == ["state"]
        outcomes.append(step_in(path) != old)
    assert outcomes == sorted(outcomes) and set(outcomes) == {True, False}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_trainers_group_spares_the_save(number, path):
    pids = multiprocessing.SimpleQueue()

    def train():
        os.setsid()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        tlt.save_async(state(1, MIB), path)
        pids.put(writer_pid())
        # A scheduler signals each process of the job.
        for catchable in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
            os.kill(writer_pid(), catchable)
        os.killpg(os.getpid(), number)

    run_in_child(train, exitcode=-number)
    assert step_in(path) == 1
    pid = pids.get()
    wait_until(lambda: has_ended(pid))


def test_a_forked_worker_keeps_no_writer_alive_and_can_save_by_itself(path):
    pids, (release, releaser) = multiprocessing.SimpleQueue(), os.pipe()

    def train():
        tlt.save_async(state(1), path)
        pids.put(writer_pid())
        if os.fork() == 0:
            tlt.save_async(state(2), path.with_name("worker's")).result(TIMEOUT)
            pids.put(writer_pid())
            os.read(release, 1)
        die()

    try:
        with child(train, exitcode=KILLED):
            trainers, workers = pids.get(), pids.get()
            wait_until(lambda: has_ended(trainers))
            assert not has_ended(workers)
            os.write(releaser, b"!")
    finally:
        os.write(releaser, b"!"), os.close(releaser), os.close(release)
    wait_until(lambda: has_ended(workers))
    assert (step_in(path), step_in(path.with_name("worker's"))) == (1, 2)


@pytest.mark.parametrize("newer", ["save_state", "save_async"])
def test_an_older_save_stopped_at_any_step_never_replaces_a_newer_one(newer, path, capfd):
    for step in itertools.count():
        tlt.save_state(state(0), path)
        with orphaned_save(path, 1, at=step) as pid:
            if has_ended(pid):
                break
            assert step_in(path) in (0, 1)
            run_in_child(getattr(tlt, newer), state(2), path)
            assert step_in(path) == 2
        assert step_in(path) == 2 and os.listdir(path.parent) == ["state"]
    assert step > 5 and step_in(path) == 1 and not capfd.readouterr().err


def test_a_newer_save_that_fails_or_goes_elsewhere_leaves_the_older_one_to_finish(path):
    def fail():
        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))
        with pytest.raises(OSError):
            tlt.save_state(state(2, MIB), path)

    with orphaned_save(path, 1):
        run_in_child(fail)
        run_in_child(tlt.save_async, state(3), path.with_name("other"))
    assert step_in(path) == 1


def test_two_orphaned_saves_finish_in_their_order(path):
    with orphaned_save(path, 1) as first, orphaned_save(path, 2):
        os.kill(first, signal.SIGCONT)
        wait_until(lambda: has_ended(first))
        assert step_in(path) == 1
    assert step_in(path) == 2


@pytest.mark.parametrize("name", ["model.safetensors", "latest", ".", "links"])
@isolated
def test_a_load_waits_for_a_writer_that_is_at_work(name, tmp_path, tmp_path_factory):
    (tmp_path / "latest").symlink_to(path := tmp_path / "model.safetensors")
    (tmp_path / "links").mkdir(), (tmp_path / "links" / path.name).symlink_to(path)
    os.mkfifo(gate := tmp_path_factory.mktemp("gate") / "fifo")
    _background_saves._BOOT = f"open({str(gate)!r}).read(); {_background_saves._BOOT}"
    tlt.save_async(state(1), path)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        load = threads.submit(step_in, tmp_path / name)
        assert not concurrent.futures.wait([load], 0.3).done
        gate.write_text("")
        assert load.result(TIMEOUT) == 1


def test_the_next_save_removes_what_a_killed_trainer_and_writer_have_left(path):
    with orphaned_save(path, 1, at=3) as pid:
        os.kill(pid, signal.SIGKILL)
    assert len(os.listdir(path.parent)) == 1
    with pytest.raises(FileNotFoundError):
        tlt.load_state(path)
    tlt.save_state(state(2), path.with_name("other"))
    assert os.listdir(path.parent) == ["other"]


def test_training_that_is_killed_as_save_async_returns_resumes_with_the_same_losses(tmp_path):
    def run_the_example(*arguments):
        sys.argv[1:] = map(str, arguments)
        with open(tmp_path / "losses", "w") as losses, contextlib.redirect_stdout(losses):
            runpy.run_path(ROOT / "python/examples/resumable_training.py", run_name="__main__")

    def train(name, *options, exitcode=0):
        run_in_child(run_the_example, tmp_path / name, *options, exitcode=exitcode)
        return (tmp_path / "losses").read_text().splitlines()

    # The first optimiser imports much of torch, which the children then inherit.
    torch.optim.SGD([torch.ones(1)])
    unbroken = train("unbroken")
    assert len({line.partition(":")[2] for line in unbroken}) == 30
    # After step 5 no earlier checkpoint exists, and after step 15 the one of step 10 does.
    assert train("broken", "--die-at", 5, exitcode=KILLED) == unbroken[:5]
    assert train("broken", "--die-at", 15, exitcode=KILLED) == unbroken[5:15]
    assert train("broken") == unbroken[15:]
