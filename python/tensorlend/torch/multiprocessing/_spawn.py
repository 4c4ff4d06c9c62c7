"""torch's `spawn`, with the arguments lent."""

from collections.abc import Callable, Iterable
from typing import Any

import torch.multiprocessing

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
) -> torch.multiprocessing.ProcessContext | None:
    """Run `fn(i, *args)` in `nprocs` processes, as `torch.multiprocessing.start_processes` does."""
    started: torch.multiprocessing.ProcessContext | None = torch.multiprocessing.start_processes(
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
) -> torch.multiprocessing.ProcessContext | None:
    """Run `fn(i, *args)` in `nprocs` processes, as `torch.multiprocessing.spawn` does."""
    started: torch.multiprocessing.ProcessContext | None = torch.multiprocessing.spawn(
        _Call(fn, args), (), nprocs, join, daemon, start_method
    )
    return started
