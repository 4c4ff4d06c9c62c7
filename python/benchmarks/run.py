"""Times tensorlend beside torch's defaults. docs/benchmarks.md has the method."""

import argparse
import json
import multiprocessing
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import hand_off
import loading
import pipelines
import queues
import tokens
import torch
import weights
from reading import Reading
from training_checkpoints import load, stall

import tensorlend.torch as tlt
import tensorlend.torch.multiprocessing as ours

Measure = Callable[[], Reading]
Result = TypeVar("Result")


@dataclass
class Case:
    name: str
    ours: Measure
    target: float | None = None
    reports_worst_run: bool = False


@dataclass
class Group:
    """Cases that take turns with one peer."""

    peer: str
    unit: str
    theirs: Measure
    cases: list[Case]
    most_runs: int | None = None
    set_up: Callable[[], None] | None = None


def groups() -> Iterator[Group]:
    sizes = [("4 KiB", 4 << 10, 18, 5), ("1 MiB", 1 << 20, 10, 4), ("64 MiB", 64 << 20, 8, 1.8)]
    for label, size, connection_target, queue_target in sizes:
        connection = partial(hand_off.over_connection, size)
        queue = partial(hand_off.over_queue, ours, size)
        cases = [
            Case(f"Python connection, filled {label}", connection, connection_target),
            Case(f"Python Queue, filled {label}", queue, queue_target),
        ]
        theirs = partial(hand_off.over_queue, torch.multiprocessing, size)
        yield Group("torch Queue", "µs", theirs, cases)
    yield from placement_groups()
    for label, count in [("1 consumer", 1), ("2 consumers", 2), ("8 consumers", 8)]:
        stream = partial(hand_off.to_consumers, size=4 << 10, count=count)
        case = Case(f"Python Queue to {label}, filled 4 KiB", partial(stream, ours))
        yield Group("torch Queue", "messages/s", partial(stream, torch.multiprocessing), [case])
    yield from queue_groups()
    yield from token_groups()
    case = Case("Python topic, GPT-2 to 3 workers", weights.by_topic, 10)
    yield Group("torch Queue", "ms", weights.by_queues, [case])
    for label, samples, target in [("images", loading.images, 3.5), ("dicts", loading.dicts, 20)]:
        case = Case(
            f"Python DataLoader, filled {label}",
            partial(loading.epoch, tlt.DataLoader, samples),
            target,
        )
        theirs = partial(loading.epoch, torch.utils.data.DataLoader, samples)
        yield Group("torch DataLoader", "batches/s", theirs, [case])
    yield from pipeline_groups()
    yield from numpy_groups()
    peak = partial(loading.peak_memory, tlt.DataLoader)
    case = Case("Python DataLoader, peak memory of variable-size batches", peak, 0.67)
    theirs = partial(loading.peak_memory, torch.utils.data.DataLoader)
    yield Group("torch DataLoader", "MiB", theirs, [case])
    yield from training_checkpoint_groups()


def placement_groups() -> Iterator[Group]:
    """The 4 KiB round trip with no pinning, and with both processes on one core."""
    connection = partial(hand_off.over_connection, 4 << 10, pinned=False)
    queue = partial(hand_off.over_queue, torch.multiprocessing, 4 << 10, pinned=False)
    case = Case("Python connection, unpinned, filled 4 KiB", connection, 30, reports_worst_run=True)
    yield Group("torch Queue", "µs", queue, [case])
    for peer, theirs, target in [
        ("torch Queue", queue, None),
        ("our connection with spin=0", partial(connection, spin=0), 0.5),
    ]:
        name = "Python connection, one core, filled 4 KiB"
        case = Case(name, partial(hand_off.on_one_core, connection), target)
        yield Group(peer, "µs", partial(hand_off.on_one_core, theirs), [case])


def pipeline_groups() -> Iterator[Group]:
    loaders = [torch.utils.data.DataLoader, tlt.DataLoader]
    for label, pipeline in [("JPEG images", pipelines.JPEG), ("tokenised text", pipelines.TEXT)]:
        # The folder lasts until the caller has run this group and asks for the next.
        with tempfile.TemporaryDirectory() as folder:
            theirs, epoch = (partial(pipelines.epoch, pipeline, Path(folder), it) for it in loaders)
            set_up = partial(pipelines.set_up, pipeline, Path(folder), loaders)
            case = Case(f"Python pipeline, filled with {label}", epoch)
            yield Group("torch DataLoader", "batches/s", theirs, [case], set_up=set_up)


def training_checkpoint_groups() -> Iterator[Group]:
    for label, pause in [("in a row", 0), ("30 s apart", 30)]:
        for peer, target in [("torch.save", 8), ("dcp.async_save", 2)]:
            name = f"Python save_async beside {peer}, GPT-2's stall, saves {label}"
            case = Case(name, partial(stall, "save_async", pause), target)
            yield Group(peer, "ms", partial(stall, peer, pause), [case], 3 if pause else None)
    cases = [
        Case(f"Python {call} of a torch.save file, GPT-2, warm", partial(load, call), 4)
        for call in ("load", "load_state")
    ]
    yield Group("torch.load and share_memory_", "ms", partial(load, "torch.load"), cases)


def queue_groups() -> Iterator[Group]:
    for label, item, peer, target in [
        ("a dict of two small tensors", queues.two_tensors, torch.multiprocessing, 25),
        ("a bare 4 KiB tensor", queues.bare_tensor, torch.multiprocessing, 15),
        ("a dict without tensors", queues.small_dict, multiprocessing, 1),
        ("1 MiB of bytes", queues.megabyte, multiprocessing, 1),
    ]:
        name = "standard Queue" if peer is multiprocessing else "torch Queue"
        trips = partial(queues.round_trips, item=item)
        case = Case(f"Python Queue both ways, {label}", partial(trips, ours), target)
        yield Group(name, "µs", partial(trips, peer), [case])
    for label, item, count in [
        ("dicts without tensors", queues.small_dict, 20_000),
        ("1 MiB of bytes each", queues.megabyte, 300),
    ]:
        stream = partial(queues.stream, item=item, count=count)
        case = Case(f"Python Queue one way, {label}", partial(stream, ours), 1)
        yield Group("standard Queue", "messages/s", partial(stream, multiprocessing), [case])
    case = Case("Python Queue backlog, each of 1,000,000", partial(queues.backlog, ours, 10**6))
    yield Group("each of 100,000", "µs", partial(queues.backlog, ours, 10**5), [case])


def numpy_groups() -> Iterator[Group]:
    stacked = partial(loading.collated, loading.stack_arrays)
    into_pool = partial(loading.collated, loading.stack_arrays_into_pool)
    case = Case("Python DataLoader, NumPy images beside torch.stack", stacked, 0.83)
    tensors = partial(loading.collated, loading.stack_tensors)
    yield Group("our loader with torch.stack", "batches/s", tensors, [case])
    cases = [
        Case("Python DataLoader, NumPy images beside default collation", stacked, 0.83),
        Case("Python DataLoader, NumPy images stacked into the pool", into_pool, 0.83),
    ]
    yield Group(
        "our loader with default collation", "batches/s", partial(loading.collated, None), cases
    )


def token_groups() -> Iterator[Group]:
    for label, size in [("4 KiB", 4 << 10), ("64 MiB", 64 << 20)]:
        cases = [
            Case(f"Python token, {label}", partial(tokens.by_token, size), 8),
            Case(f"Python ForkingPickler after install, {label}", partial(tokens.installed, size)),
        ]
        yield Group("torch ForkingPickler", "µs", partial(tokens.by_torch, size), cases)
    case = Case("Python token, flat from 4 KiB to 1 GiB", partial(tokens.by_token, 1 << 30), 0.9)
    yield Group("a token of 4 KiB", "µs", partial(tokens.by_token, 4 << 10), [case])


def in_fresh_process(work: Callable[[], Result]) -> Result:
    reader, writer = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=lambda: writer.send(work()))
    process.start()
    writer.close()
    result = reader.recv()
    process.join()
    return result


def rows_of(group: Group, runs: int) -> Iterator[dict[str, object]]:
    if group.set_up:
        in_fresh_process(group.set_up)
    runs = min(runs, group.most_runs or runs)
    sides = [group.theirs, *(case.ours for case in group.cases)]
    theirs, *all_ours = zip(*([*map(in_fresh_process, sides)] for _ in range(runs)), strict=True)
    for case, readings in zip(group.cases, all_ours, strict=True):
        if len({reading.checksum for reading in readings + theirs}) > 1:
            raise RuntimeError(f"{case.name}: the runs did not all receive the same data")
        yield row_of(case, group.peer, group.unit, readings, theirs)
        if cpu := cpu_times(readings):
            cpu_case = Case(f"{case.name}, the training process's CPU per batch", case.ours)
            yield row_of(cpu_case, group.peer, "ms", cpu, cpu_times(theirs))


def cpu_times(readings: Sequence[Reading]) -> list[Reading]:
    return [Reading(reading.cpu_ms) for reading in readings if reading.cpu_ms is not None]


def row_of(
    case: Case, peer: str, unit: str, readings: Sequence[Reading], theirs: Sequence[Reading]
) -> dict[str, object]:
    ratios = [a.value / b.value for a, b in zip(readings, theirs, strict=True)]
    speedups = [1 / ratio if unit in ("µs", "ms", "MiB") else ratio for ratio in ratios]
    worst = speedups.index(min(speedups))
    reported = slice(worst, worst + 1) if case.reports_worst_run else slice(None)
    return {
        "case": case.name,
        "peer": peer,
        "unit": unit,
        **medians("ours", readings[reported]),
        **medians("theirs", theirs[reported]),
        "speedup": statistics.median(speedups[reported]),
        "speedups": speedups,
        **({"target": {"speedup_at_least": case.target}} if case.target else {}),
    }


def medians(side: str, readings: Sequence[Reading]) -> dict[str, float]:
    figures = {side: statistics.median(reading.value for reading in readings)}
    if p99s := [reading.p99 for reading in readings if reading.p99 is not None]:
        figures[f"{side}_p99"] = statistics.median(p99s)
    return figures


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
            line = "{case}: {ours:.2f} against {theirs:.2f} {unit} for {peer}, {speedup:.2f}x"
            line += "; p99 {ours_p99:.1f} against {theirs_p99:.1f}" if "ours_p99" in row else ""
            line += ", target {target[speedup_at_least]}x" if "target" in row else ""
            print(line.format(**row), flush=True)
            rows.append(row)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main()
