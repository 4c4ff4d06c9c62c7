"""Lets a tensor, or an unused end of a pipe, be an argument of any `Process`."""

from typing import Any

from . import _native
from ._errors import UnsupportedError
from ._native import Connection, Tensor
from ._passing import Reduced, Ticket, hand_over, is_spawning, redeem, take_over, ticket


def _reduce_tensor(tensor: Tensor) -> Reduced:
    if not is_spawning():
        raise UnsupportedError(
            "a tensorlend.Tensor cannot be pickled: send it over a connection or through "
            "tensorlend.torch.multiprocessing, or pass it as an argument of a Process"
        )
    return _rebuild_tensor, (hand_over([tensor]),)


def _rebuild_tensor(passed: Ticket) -> Tensor:
    return take_over(passed)[0]


def _reduce_connection(connection: Connection) -> Reduced:
    fd, options = connection._pass()
    # A pool belongs to one process.
    portable = {name: value for name, value in (options or {}).items() if name != "pool"}
    return _rebuild_connection, (ticket(fd), portable)


def _rebuild_connection(passed: Ticket, options: dict[str, Any]) -> Connection:
    with redeem(passed) as fd:
        return _native.open_connection(fd, **options)


# Set from here, so that the native module imports nothing that imports it.
Tensor.__reduce__ = _reduce_tensor  # type: ignore[method-assign, assignment]
Connection.__reduce__ = _reduce_connection  # type: ignore[method-assign, assignment]
