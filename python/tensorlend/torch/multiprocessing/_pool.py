"""The standard `Pool` over our queues. Only its termination, which counts on a lock, differs."""

import contextlib
import threading
from multiprocessing import pool
from typing import Any

from ..._errors import TimedOutError
from ._pickling import pack
from ._queues import SimpleQueue

_DRAIN_TURN = 0.005


class Pool(pool.Pool):
    """`multiprocessing.pool.Pool`, with tensors lent."""

    @staticmethod
    def _help_stuff_finish(tasks: SimpleQueue, feeder: threading.Thread, _: int) -> None:
        while feeder.is_alive() and feeder is not threading.current_thread():
            with contextlib.suppress(TimedOutError):
                tasks._reader.receiver().recv(_DRAIN_TURN)

    @classmethod
    def _terminate_pool(cls, backlog: Any, tasks: Any, results: SimpleQueue, *rest: Any) -> None:
        super()._terminate_pool(backlog, tasks, _WakeUp(results), *rest)  # type: ignore[misc]


class _WakeUp:
    """Termination puts an item only to wake a reader, and a full queue has done so already."""

    def __init__(self, queue: SimpleQueue) -> None:
        self._queue = queue

    def put(self, obj: object) -> None:
        with contextlib.suppress(TimedOutError):
            self._queue._writer.sender().send(pack(obj), 0)
