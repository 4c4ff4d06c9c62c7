"""The coroutines behind the `*_async` methods."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from typing import Any, TypeVar

from ._errors import TimedOutError
from ._native import Connection, Listener
from ._reports import Copy

T = TypeVar("T")

_FIRST_PAUSE = 0.0005
_LONGEST_PAUSE = 0.02


async def recv(connection: Connection) -> Any:
    return await _when_readable(connection, connection.recv)


async def accept(listener: Listener) -> Connection:
    return await _when_readable(listener, listener.accept)


async def send(connection: Connection, obj: object) -> tuple[Copy, ...]:
    # No descriptor tells of room in the connection.
    pause = _FIRST_PAUSE
    while True:
        with contextlib.suppress(TimedOutError):
            return connection.send(obj, 0)
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


async def _when_readable(source: Connection | Listener, attempt: Callable[[float], T]) -> T:
    loop = asyncio.get_running_loop()
    while True:
        with contextlib.suppress(TimedOutError):
            return attempt(0)
        # A loop has one reader for each descriptor, and several tasks may be waiting.
        fd, readable = os.dup(source.fileno()), asyncio.Event()
        try:
            loop.add_reader(fd, readable.set)
            await readable.wait()
        finally:
            loop.remove_reader(fd)
            os.close(fd)
