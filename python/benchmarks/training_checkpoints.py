"""How long a save of GPT-2 stops its trainer, and how long its `torch.save` file takes to load."""

import mmap
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from reading import Reading

import tensorlend.torch as tlt

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tensorlend"

State = dict[str, torch.Tensor]


def gpt2() -> State:
    """The weights in private memory, as a trainer has them."""
    from safetensors.torch import load_file

    path = Path(os.environ.get("TENSORLEND_BENCH_MODEL") or CACHE / "models/gpt2.safetensors")
    if not path.exists():
        from huggingface_hub import hf_hub_download

        path = Path(hf_hub_download("openai-community/gpt2", "model.safetensors"))
    return {name: tensor.clone() for name, tensor in load_file(path).items()}


def _scratch() -> tempfile.TemporaryDirectory[str]:
    """A folder on a real disk, which the system's temporary folder may not be."""
    CACHE.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(dir=CACHE)


def _use_every_core() -> None:
    """A trainer has the machine to itself, and torch's copies gain from that as ours do."""
    torch.set_num_threads(len(os.sched_getaffinity(0)))


def _saver(name: str) -> Callable[[State, Path], Future[Any] | None]:
    if name != "dcp.async_save":
        return torch.save if name == "torch.save" else tlt.save_async
    import torch.distributed.checkpoint as dcp

    warnings.filterwarnings("ignore", module="torch.distributed")
    return lambda state, path: dcp.async_save(state, checkpoint_id=path, no_dist=True)


def stall(saver: str, pause: float) -> Reading:
    """The ms until a call returns, when the save before it ended `pause` seconds ago."""
    _use_every_core()
    state, save, times = gpt2(), _saver(saver), []
    with _scratch() as folder:
        for number in range(2 if pause else 6):
            time.sleep(pause if number else 0)
            # Each file is new, so that no side pays for removing the last.
            start = time.perf_counter()
            future = save(state, Path(folder) / str(number))
            times.append(time.perf_counter() - start)
            if future is not None:
                future.result()
            os.sync()
    return Reading(statistics.median(times[1:]) * 1e3)


def _prime(size: int) -> None:
    """Takes and frees memory. A virtual machine may hand free pages back to its host after two
    seconds, so a side's speed would otherwise depend on how long the side before it took."""
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(len(range(0, size, mmap.PAGESIZE)))


def load(loader: str) -> Reading:
    """The ms of a process's first load into shared memory, with every page touched."""
    with _scratch() as folder:
        path = Path(folder) / "pytorch_model.bin"
        # This process must not have memory that the load could reuse.
        writer = multiprocessing.get_context("fork").Process(
            target=lambda: torch.save(gpt2(), path)
        )
        writer.start()
        writer.join()
        os.sync()
        _use_every_core()
        _prime(3 * path.stat().st_size)
        start = time.perf_counter()
        if loader == "torch.load":
            state = {k: v.share_memory_() for k, v in torch.load(path, weights_only=True).items()}
        else:
            state = getattr(tlt, loader)(path)
        for tensor in state.values():
            tensor.numpy().reshape(-1)[::1024].sum()
        return Reading((time.perf_counter() - start) * 1e3)
