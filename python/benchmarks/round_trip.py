"""One run of round trips: allocate, fill, send; check a byte per page, drop, acknowledge."""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

import tensorlend as tl
import tensorlend.torch as tlt

PAGE = 4096
WARM_UP, MEASURE = (0.05, 3), (0.25, 9)  # At least so many seconds, and so many round trips.

Send, Receive = Callable[[Any], object], Callable[[], Any]


def over_connection(size: int) -> float:
    here, there = tl.pipe()
    return _run(tlt.empty, size, (here.send, here.recv), (there.send, there.recv))


def over_queue(mp: ModuleType, size: int) -> float:
    """The same program with either module. A `SimpleQueue` spares torch a second thread."""
    tensors, acknowledgements = mp.Queue(), mp.SimpleQueue()
    producer, consumer = (tensors.put, acknowledgements.get), (acknowledgements.put, tensors.get)
    return _run(torch.empty, size, producer, consumer)


def _consume(core: int, acknowledge: Send, receive: Receive) -> None:
    os.sched_setaffinity(0, [core])
    while (tensor := receive()) is not None:
        total = tensor[::PAGE].sum().item()
        del tensor
        acknowledge(total)


def _run(
    empty: Callable[..., torch.Tensor],
    size: int,
    producer: tuple[Send, Receive],
    consumer: tuple[Send, Receive],
) -> float:
    """The median time in µs."""
    (send, receive), cores = producer, sorted(os.sched_getaffinity(0))
    fork = multiprocessing.get_context("fork")
    process = fork.Process(target=_consume, args=(cores[-1], *consumer), daemon=True)
    process.start()
    os.sched_setaffinity(0, cores[:1])
    for seconds, least in (WARM_UP, MEASURE):
        times: list[float] = []
        end = time.perf_counter() + seconds
        while (start := time.perf_counter()) < end or len(times) < least:
            value = len(times) % 250 + 1
            send(empty(size, dtype=torch.uint8).fill_(value))
            total = receive()
            times.append(time.perf_counter() - start)
            if total != value * (size // PAGE):
                raise RuntimeError("the consumer saw wrong bytes")
    send(None)
    process.join()
    return statistics.median(times) * 1e6
