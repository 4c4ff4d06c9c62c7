"""One epoch of a loader with 2 workers and default collation, from its start to its shutdown."""

import time
from collections.abc import Callable
from typing import Any

import torch
from reading import Reading
from torch.utils.data import DataLoader

BATCHES = 64

# Each gives one batch's samples. They cost nothing to fetch, so only the loader is timed.
Samples = Callable[[], list[dict[str, torch.Tensor]]]


def images() -> list[dict[str, torch.Tensor]]:
    """A batch is 64x3x224x224 float32."""
    return [{"image": torch.ones(3, 224, 224)} for _ in range(64)]


def dicts() -> list[dict[str, torch.Tensor]]:
    """A batch is 200 tensors of 1 KiB."""
    return [{f"field {n}": torch.ones(64) for n in range(200)} for _ in range(4)]


def epoch(loader: type[DataLoader[Any]], samples: Samples) -> Reading:
    """Batches per second. The loop checks one number per page."""
    batch = samples()
    start = time.perf_counter()
    for tensors in loader(batch * BATCHES, batch_size=len(batch), num_workers=2):
        for tensor in tensors.values():
            if not (tensor.numpy().reshape(-1)[::1024] == 1).all():
                raise RuntimeError("the loader gave wrong numbers")
    return Reading(BATCHES / (time.perf_counter() - start))
