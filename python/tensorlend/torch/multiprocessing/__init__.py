"""In place of `torch.multiprocessing`: the same names, with tensors lent from a pool.

Importing this changes nothing for code that does not use it.
"""

import importlib
from typing import Any

import torch.multiprocessing
from torch.multiprocessing.spawn import (
    ProcessContext,
    ProcessExitedException,
    ProcessRaisedException,
)

from ._context import Process
from ._context import default as _default
from ._spawn import spawn, start_processes

JoinableQueue = _default.JoinableQueue
Pipe = _default.Pipe
Pool = _default.Pool
Queue = _default.Queue
SimpleQueue = _default.SimpleQueue
get_context = _default.get_context

__all__ = [
    "JoinableQueue",
    "Pipe",
    "Pool",
    "Process",
    "ProcessContext",
    "ProcessExitedException",
    "ProcessRaisedException",
    "Queue",
    "SimpleQueue",
    "get_context",
    "spawn",
    "start_processes",
]
__all__ += [name for name in torch.multiprocessing.__all__ if name not in __all__]

_STANDARD_MODULES = ("connection", "context", "managers", "pool", "queues", "shared_memory")


def __getattr__(name: str) -> Any:
    """Give torch's own for what moves no tensors: locks, events, the start method and so on."""
    if name in _STANDARD_MODULES:
        return importlib.import_module(f"multiprocessing.{name}")
    if name.startswith("__") or not hasattr(torch.multiprocessing, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(torch.multiprocessing, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
