"""One run of safetensors and torch, in a fresh process. Prints its figure as JSON."""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

PAGE = 4096


def wait_for_start() -> float:
    print("ready", flush=True)
    sys.stdin.read()
    return time.perf_counter()


def touch(tensors: dict[str, torch.Tensor]) -> None:
    for tensor in tensors.values():
        tensor.reshape(-1).view(torch.uint8).numpy()[::PAGE].sum()


def load(model: str) -> float:
    start = wait_for_start()
    tensors = {name: tensor.share_memory_() for name, tensor in load_file(model).items()}
    touch(tensors)
    return (time.perf_counter() - start) * 1e3


def quarters(model: str, dimension: int) -> float:
    """A slice is a view of the mapped file, so it is cloned into memory of its own."""
    start, tensors = wait_for_start(), {}
    with safe_open(model, "pt") as file:
        for name in file.offset_keys():
            whole = file.get_slice(name)
            if len(shape := whole.get_shape()) == 2:
                part = slice(shape[dimension] // 4, shape[dimension] // 4 * 2)
                view = whole[:, part] if dimension else whole[part]
                tensors[name] = view.clone(memory_format=torch.contiguous_format)
        touch(tensors)
        return (time.perf_counter() - start) * 1e3


def save(model: str, destination: str) -> float:
    tensors = {name: tensor.clone() for name, tensor in load_file(model).items()}
    start = wait_for_start()
    save_file(tensors, destination)
    with Path(destination).open("rb") as file:
        os.fsync(file.fileno())
    return (time.perf_counter() - start) * 1e3


if __name__ == "__main__":
    job, *paths = sys.argv[1:]
    rows, columns = partial(quarters, dimension=0), partial(quarters, dimension=1)
    jobs: dict[str, Callable[..., float]] = {
        "load": load,
        "save": save,
        "rows": rows,
        "columns": columns,
    }
    print(json.dumps(jobs[job](*paths)))
