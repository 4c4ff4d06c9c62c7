"""One run of giving a trainer's new weights to three workers, until each has acknowledged them."""

import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from reading import Reading
from training_checkpoints import gpt2

import tensorlend as tl

WORKERS, WARM_UP, MEASURED = 3, 3, 3
Weights = dict[str, torch.Tensor]


def by_topic() -> Reading:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "weights")
        acks = [_start(lambda: tl.Subscriber(path).recv) for _ in range(WORKERS)]
        with tl.Publisher(path) as publisher:
            return _versions(publisher.publish, acks)


def by_queues() -> Reading:
    """The snapshot is made in torch's shared memory, by one copy for all the workers."""
    queues = [torch.multiprocessing.get_context("fork").Queue() for _ in range(WORKERS)]
    acks = [_start(partial(getattr, queue, "get")) for queue in queues]

    def publish(weights: Weights) -> None:
        snapshot = {name: _shared_copy(tensor) for name, tensor in weights.items()}
        for queue in queues:
            queue.put(snapshot)

    return _versions(publish, acks)


def _shared_copy(tensor: torch.Tensor) -> torch.Tensor:
    storage = torch.UntypedStorage._new_shared(tensor.nbytes)
    return tensor.new_empty(0).set_(storage).view(tensor.shape).copy_(tensor)


def _start(connect: Callable[[], Callable[[], Weights]]) -> Connection:
    reader, writer = multiprocessing.Pipe(duplex=False)

    def work() -> None:
        receive = connect()
        while True:
            # The last version is dropped, and the last element of each new tensor is read.
            weights = receive()
            writer.send(sum(tensor.view(-1)[-1].item() for tensor in weights.values()))

    multiprocessing.get_context("fork").Process(target=work, daemon=True).start()
    return reader


def _versions(publish: Callable[[Weights], object], acks: list[Connection]) -> Reading:
    weights, times = gpt2(), []
    for version in range(WARM_UP + MEASURED):
        for tensor in weights.values():
            tensor.view(-1)[-1] = version
        start = time.perf_counter()
        publish(weights)
        seen = [ack.recv() for ack in acks]
        times.append(time.perf_counter() - start)
        if seen != [version * len(weights)] * WORKERS:
            raise RuntimeError("a worker saw wrong weights")
    return Reading(statistics.median(times[WARM_UP:]) * 1e3)
