"""One run of hand-offs: allocate, fill, send; check a byte per page, drop, acknowledge."""

import contextlib
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from reading import Reading

import tensorlend as tl
import tensorlend.torch as tlt

PAGE = 4096
WARM_UP, MEASURE = (0.05, 3), (0.25, 9)  # At least so many seconds, and so many round trips.
IN_FLIGHT = 8

Send, Receive = Callable[[Any], object], Callable[[], Any]
End = tuple[Send, Receive]


def on_one_core(measure: Callable[[], Reading]) -> Reading:
    """Every thread and process that `measure` starts inherits the one core."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
    return measure()


def over_connection(size: int, pinned: bool = True, **options: Any) -> Reading:
    here, there = tl.pipe(**options)
    with _consumers(1, here.send, (there.send, there.recv), pinned):
        return _round_trips(tlt.empty, size, here.send, here.recv)


def over_queue(mp: ModuleType, size: int, pinned: bool = True) -> Reading:
    with _queues(mp, 1, pinned) as producer:
        return _round_trips(torch.empty, size, *producer)


def to_consumers(mp: ModuleType, size: int, count: int) -> Reading:
    """Messages per second, with `IN_FLIGHT` of them shared out among `count` consumers."""
    with _queues(mp, count) as (send, receive):
        for seconds, least in (WARM_UP, MEASURE):
            start, sent, owed = time.perf_counter(), 0, []
            while (goes_on := time.perf_counter() < start + seconds or sent < least) or owed:
                if goes_on and len(owed) < IN_FLIGHT:
                    value, sent = sent % 250 + 1, sent + 1
                    send(torch.empty(size, dtype=torch.uint8).fill_(value))
                    owed.append(value * (size // PAGE))
                elif (total := receive()) in owed:
                    owed.remove(total)
                else:
                    raise RuntimeError("a consumer saw wrong bytes")
            rate = sent / (time.perf_counter() - start)
    return Reading(rate)


@contextlib.contextmanager
def _queues(mp: ModuleType, consumers: int, pinned: bool = True) -> Iterator[End]:
    """The same program with either module. A `SimpleQueue` spares torch a second thread."""
    tensors, acknowledgements = mp.Queue(), mp.SimpleQueue()
    with _consumers(consumers, tensors.put, (acknowledgements.put, tensors.get), pinned):
        yield tensors.put, acknowledgements.get


@contextlib.contextmanager
def _consumers(count: int, send: Send, their_end: End, pinned: bool) -> Iterator[None]:
    """If `pinned`, the producer gets the first core, and the consumers are dealt the others, from
    the last."""
    cores, fork = sorted(os.sched_getaffinity(0)), multiprocessing.get_context("fork")
    theirs, processes = cores[:0:-1] or cores, []
    for number in range(count):
        arguments = (theirs[number % len(theirs)] if pinned else None, *their_end)
        processes.append(fork.Process(target=_consume, args=arguments, daemon=True))
        processes[-1].start()
    if pinned:
        os.sched_setaffinity(0, cores[:1])
    yield
    for _ in processes:
        send(None)
    for process in processes:
        process.join()


def _consume(core: int | None, acknowledge: Send, receive: Receive) -> None:
    if core is not None:
        os.sched_setaffinity(0, [core])
    while (tensor := receive()) is not None:
        total = tensor[::PAGE].sum().item()
        del tensor
        acknowledge(total)


def _round_trips(
    empty: Callable[..., torch.Tensor], size: int, send: Send, receive: Receive
) -> Reading:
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
    return Reading.of_times(times)
