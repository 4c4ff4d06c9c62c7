"""Gets tensors and descriptors to another process beside a pickle."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from multiprocessing import context, reduction
from typing import Any, Protocol

from . import _devices, _native
from ._errors import UnsupportedError
from ._native import Tensor

Reduced = tuple[Any, ...]

# A new queue has room, so only the limit on descriptors in flight can hold a send back.
_HAND_OVER_TIMEOUT = 10.0


class Ticket(Protocol):
    """Stands for a descriptor in a pickle."""

    def detach(self) -> int:
        """Give the descriptor, which the caller then owns."""


class Cargo:
    """What travels beside one pickle, which refers to it by position."""

    def __init__(self, tensors: Sequence[Tensor] = (), descriptors: Sequence[int] = ()) -> None:
        self.tensors = list(tensors)
        self.descriptors = list(descriptors)
        self.notes: dict[Any, Any] = {}
        self._outer: Cargo | None = None

    def __enter__(self) -> "Cargo":
        self._outer, _thread.cargo = _thread.cargo, self
        return self

    def __exit__(self, *_: object) -> None:
        _thread.cargo = self._outer

    def add(self, tensor: Tensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1


class _Thread(threading.local):
    cargo: Cargo | None = None


_thread = _Thread()


def has_cargo() -> bool:
    return _thread.cargo is not None


def cargo() -> Cargo:
    """Give the cargo of the pickle that this thread is writing or reading."""
    if _thread.cargo is None:
        raise UnsupportedError("this pickle refers to tensors that only its own message has")
    return _thread.cargo


def is_spawning() -> bool:
    """Whether this thread is pickling the arguments of a new process."""
    return context.get_spawning_popen() is not None


class _InCargo:
    def __init__(self, position: int) -> None:
        self.position = position

    def detach(self) -> int:
        return os.dup(cargo().descriptors[self.position])


def ticket(fd: int) -> Ticket:
    """Pass `fd`, which must stay open until the pickle is sent or the process has started."""
    if is_spawning() or not has_cargo():
        passed: Ticket = reduction.DupFd(fd)
        return _devices.with_setup(passed) if is_spawning() else passed
    cargo().descriptors.append(fd)
    return _InCargo(len(cargo().descriptors) - 1)


@contextlib.contextmanager
def redeem(passed: Ticket) -> Iterator[int]:
    fd = passed.detach()
    try:
        yield fd
    finally:
        os.close(fd)


def hand_over(tensors: Sequence[Tensor]) -> Ticket:
    """Lend `tensors` to the process that is being spawned, through a queue of their own."""
    sender, receiver = _native.queue()
    sender.send(_native.Message(tensors=tensors), _HAND_OVER_TIMEOUT)
    # The child inherits the descriptor only after the pickling is over.
    vars(context.get_spawning_popen()).setdefault("_tensorlend", []).append(receiver)
    return ticket(receiver.fileno())


def take_over(passed: Ticket) -> list[Tensor]:
    with redeem(passed) as fd:
        return _native.QueueReceiver(fd).recv().tensors
