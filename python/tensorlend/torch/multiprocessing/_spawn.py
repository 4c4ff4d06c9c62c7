"""torch's `spawn`, with the arguments lent."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.multiprocessing.spawn import ProcessContext
from torch.multiprocessing.spawn import spawn as torchs_spawn
from torch.multiprocessing.spawn import start_processes as torchs_start_processes

from ._pickling import LendsWhenSpawned


class _Call(LendsWhenSpawned):
    def __init__(self, fn: Callable[..., object], args: Iterable[Any]) -> None:
        self._fn, self._args = fn, tuple(args)

    def __call__(self, index: int) -> None:
        self._fn(index, *self._args)


def start_processes(
    fn: Callable[..., object],
    args: Iterable[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> ProcessContext | None:
    """Run `fn(i, *args)` in `nprocs` processes, as `torch.multiprocessing.start_processes` does."""
    started: ProcessContext | None = torchs_start_processes(
        _Call(fn, args), (), nprocs, join, daemon, start_method
    )
    return started


def spawn(
    fn: Callable[..., object],
    args: Iterable[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> ProcessContext | None:
    """Run `fn(i, *args)` in `nprocs` processes, as `torch.multiprocessing.spawn` does."""
    started: ProcessContext | None = torchs_spawn(
        _Call(fn, args), (), nprocs, join, daemon, start_method
    )
    return started
