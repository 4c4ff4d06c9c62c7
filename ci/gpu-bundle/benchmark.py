"""CUDA hand-offs between two processes: tensorlend beside torch's CUDA IPC, in interleaved runs.

A round trip is: allocate and send; receive, drop and acknowledge. Each side allocates from its own
warm cache. Where torch has no CUDA, tensorlend runs alone, with its own tensors.
"""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from typing import Any

import tensorlend as tl

SIZES = {"4 KiB": 4 << 10, "1 MiB": 1 << 20, "64 MiB": 64 << 20}
RUNS, ROUND_TRIPS, PATIENCE = 11, 50, 60
OURS = {"dtype": "uint8", "device": "cuda:0"}


def echo(end: Any, with_torch: bool) -> None:
    if with_torch:
        import torch.multiprocessing

        torch.cuda.init()
    while (tensor := end.recv()) is not None:
        length = tensor.shape[0]
        del tensor
        end.send(length)


class Contender:
    """A consumer process, and how to allocate for it."""

    def __init__(self, pipe: tuple[Any, Any], empty: Callable[[int], Any], with_torch: bool):
        self.end, self.empty = pipe[0], empty
        spawn = multiprocessing.get_context("spawn")
        self.consumer = spawn.Process(target=echo, args=(pipe[1], with_torch), daemon=True)
        self.consumer.start()
        pipe[1].close()

    def run(self, size: int) -> float:
        """The median round trip in µs."""
        times = []
        for _ in range(ROUND_TRIPS):
            start = time.perf_counter()
            self.end.send(self.empty(size))
            if self.end.recv() != size:
                raise RuntimeError("the consumer got another tensor")
            times.append(time.perf_counter() - start)
        return statistics.median(times) * 1e6

    def stop(self) -> None:
        self.end.send(None)
        self.consumer.join(PATIENCE)


def contenders() -> dict[str, Contender]:
    try:
        import torch
        import torch.multiprocessing

        import tensorlend.torch as tlt

        if not torch.cuda.is_available():
            raise ImportError("it has no CUDA")
    except ImportError as error:
        print(f"torch is left out: {error}")
        return {"tensorlend": Contender(tl.pipe(), lambda n: tl.empty((n,), **OURS), False)}
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name(0)}")
    kind = {"dtype": torch.uint8, "device": "cuda:0"}
    return {
        "tensorlend": Contender(tl.pipe(), lambda n: tlt.empty(n, **kind), True),
        "torch": Contender(torch.multiprocessing.Pipe(), lambda n: torch.empty(n, **kind), True),
    }


def main() -> None:
    field = contenders()
    if "torch" in field:
        try:
            field["torch"].run(1)
        except (RuntimeError, EOFError, OSError) as error:
            # As on Jetson.
            print(f"torch cannot share CUDA tensors here: {error!r}")
            del field["torch"]
    for label, size in SIZES.items():
        runs = [{name: it.run(size) for name, it in field.items()} for _ in range(RUNS + 1)][1:]
        cells = [f"{name} {statistics.median(run[name] for run in runs):.1f} us" for name in field]
        if "torch" in field:
            speedup = statistics.median(run["torch"] / run["tensorlend"] for run in runs)
            cells.append(f"speedup {speedup:.1f}x (the target is 10x)")
        print(f"{label:>7}: " + ", ".join(cells), flush=True)
    for contender in field.values():
        contender.stop()


if __name__ == "__main__":
    main()
