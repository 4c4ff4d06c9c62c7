"""Times tensorlend beside torch's defaults. docs/benchmarks.md has the method."""

import argparse
import json
import multiprocessing
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import loading
import round_trip
import torch

import tensorlend.torch as tlt
import tensorlend.torch.multiprocessing as ours

Measure = Callable[[], float]


@dataclass
class Case:
    name: str
    ours: Measure
    target: float


@dataclass
class Group:
    """Cases that take turns with one peer."""

    peer: str
    unit: str
    theirs: Measure
    cases: list[Case]


def groups() -> Iterator[Group]:
    sizes = [("4 KiB", 4 << 10, 15, 5), ("1 MiB", 1 << 20, 10, 4), ("64 MiB", 64 << 20, 8, 1.8)]
    for label, size, connection_target, queue_target in sizes:
        connection = partial(round_trip.over_connection, size)
        queue = partial(round_trip.over_queue, ours, size)
        cases = [
            Case(f"Python connection, filled {label}", connection, connection_target),
            Case(f"Python Queue, filled {label}", queue, queue_target),
        ]
        theirs = partial(round_trip.over_queue, torch.multiprocessing, size)
        yield Group("torch Queue", "µs", theirs, cases)
    for label, samples, target in [("images", loading.images, 2.5), ("dicts", loading.dicts, 12)]:
        case = Case(
            f"Python DataLoader, filled {label}",
            partial(loading.epoch, tlt.DataLoader, samples),
            target,
        )
        theirs = partial(loading.epoch, torch.utils.data.DataLoader, samples)
        yield Group("torch DataLoader", "batches/s", theirs, [case])


def in_fresh_process(measure: Measure) -> float:
    reader, writer = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=lambda: writer.send(measure()))
    process.start()
    writer.close()
    figure = reader.recv()
    process.join()
    return figure


def rows_of(group: Group, runs: int) -> Iterator[dict[str, object]]:
    sides = [group.theirs, *(case.ours for case in group.cases)]
    theirs, *all_ours = zip(*([*map(in_fresh_process, sides)] for _ in range(runs)), strict=True)
    for case, figures in zip(group.cases, all_ours, strict=True):
        pairs = zip(figures, theirs, strict=True)
        speedups = [b / a if group.unit == "µs" else a / b for a, b in pairs]
        yield {
            "case": case.name,
            "peer": group.peer,
            "unit": group.unit,
            "ours": statistics.median(figures),
            "theirs": statistics.median(theirs),
            "speedup": statistics.median(speedups),
            "speedups": speedups,
            "target": {"speedup_at_least": case.target},
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "filters", nargs="*", help="run only the cases with one of these in the name"
    )
    parser.add_argument("--quick", action="store_true", help="take 3 runs of each case, not 11")
    parser.add_argument("--json", type=Path, help="write the results to this file")
    options = parser.parse_args()
    # Each process has a core to itself, and OpenMP's threads would not survive fork.
    torch.set_num_threads(1)
    rows = []
    for group in groups():
        wanted = options.filters or [""]
        group.cases = [case for case in group.cases if any(word in case.name for word in wanted)]
        for row in rows_of(group, 3 if options.quick else 11) if group.cases else ():
            line = "{case}: {ours:.1f} against {theirs:.1f} {unit}, {speedup:.2f}x"
            print(line.format(**row), flush=True)
            rows.append(row)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main()
