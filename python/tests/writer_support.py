"""What the tests of `save_async` share: states, and ways to stop or kill a writer."""

import contextlib
import multiprocessing
import os
import signal

import torch

import tensorlend.torch as tlt
from support import run_in_child, wait_until
from tensorlend import _background_saves, _claims
from tensorlend._background_saves import saves

KILLED = -signal.SIGKILL


def state(step, size=1024):
    return {"step": step, "weight": torch.full([size], float(step))}


def step_in(path):
    """The step of a whole checkpoint."""
    loaded = tlt.load_state(path)
    assert (loaded["weight"] == loaded["step"]).all()
    return loaded["step"]


def writer_pid():
    return saves._writer.process.pid


def status_of(pid):
    return _claims._look_up(pid)[0]


def has_ended(pid):
    return status_of(pid) in "XZ"


def stop(pid):
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: status_of(pid) == "T")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def signal_the_writer_at(step, number):
    """Have the next writer signal itself before that line of its first save."""
    tracer = f"""
import itertools, os, sys
steps = itertools.count()
def trace(frame, event, _):
    if frame.f_code.co_name in ("_write", "void"):
        if event == "line" and next(steps) == {step}:
            os.kill(os.getpid(), {int(number)})
        return trace
sys.settrace(trace)
"""
    _background_saves._BOOT = tracer + _background_saves._BOOT.rpartition("\n")[2]


@contextlib.contextmanager
def orphaned_save(path, step, at=0):
    """The writer of a killed trainer, which is stopped at a line of its save or has ended."""
    pids = multiprocessing.SimpleQueue()

    def train():
        signal_the_writer_at(at, signal.SIGSTOP)
        tlt.save_async(state(step), path)
        pids.put(writer_pid())
        die()

    run_in_child(train, exitcode=KILLED)
    pid = pids.get()
    wait_until(lambda: status_of(pid) in "TXZ")
    try:
        yield pid
    finally:
        if not has_ended(pid):
            os.kill(pid, signal.SIGCONT)
        wait_until(lambda: has_ended(pid))
