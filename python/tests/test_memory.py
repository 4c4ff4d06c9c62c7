"""Memory comes back once its producers have gone, and a cgroup's limit is an error."""

import contextlib
import ctypes
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
from torch.utils import data

import tensorlend as tl
import tensorlend.torch as tlt
import tensorlend.torch.multiprocessing as mp
from support import (
    MIB,
    TIMEOUT,
    limit_descriptors,
    open_descriptors,
    python,
    run,
    run_in_child,
    wait_until,
)

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def resident_segment_bytes() -> int:
    """The memory in the mapped segments. RSS shows only the pages that this process touched."""
    mincore, pages = ctypes.CDLL(None).mincore, 0
    maps = Path("/proc/self/maps").read_text()
    for start, end in re.findall(r"^(\w+)-(\w+) .*/memfd:tensorlend(?!-)", maps, re.M):
        size = int(end, 16) - int(start, 16)
        states = ctypes.create_string_buffer(size // mmap.PAGESIZE)
        mincore(ctypes.c_void_p(int(start, 16)), ctypes.c_size_t(size), states)
        pages += len(states.raw) - states.raw.count(0)
    return pages * mmap.PAGESIZE


class Images(data.Dataset[tuple[torch.Tensor, int]]):
    def __len__(self) -> int:
        return 256

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.full((3, 128, 128), float(index)), index


def keep_labels() -> None:
    limit_descriptors(1024)
    before = resident_segment_bytes()
    loader = tlt.DataLoader(Images(), batch_size=16, num_workers=4, timeout=TIMEOUT)
    descriptors = open_descriptors()
    kept: list[torch.Tensor] = []
    for _ in range(10):
        kept += [labels for _, labels in loader]
        most = before + len(kept) * 2 * mmap.PAGESIZE
        wait_until(lambda most=most: resident_segment_bytes() <= most)
    wait_until(lambda: open_descriptors() - descriptors < 150)
    assert torch.equal(torch.cat(kept), torch.arange(256).repeat(10))


def test_labels_kept_from_each_epoch_cost_only_their_pages() -> None:
    run_in_child(keep_labels)


def keep_labels_with_few_descriptors() -> None:
    limit_descriptors(256)
    before = resident_segment_bytes()
    loader = tlt.DataLoader(Images(), batch_size=32, num_workers=4, timeout=TIMEOUT)
    descriptors = open_descriptors()
    kept = [labels for _ in range(20) for _, labels in loader]
    wait_until(lambda: open_descriptors() - descriptors < 48)
    wait_until(lambda: resident_segment_bytes() <= before + len(kept) * 2 * mmap.PAGESIZE)


def test_kept_labels_leave_a_low_descriptor_limit_room_to_watch_new_workers() -> None:
    run_in_child(keep_labels_with_few_descriptors)


def produce(queue: Any, number: int) -> None:
    queue.put((tlt.empty(MIB, dtype=torch.uint8).fill_(1), torch.full((256,), float(number))))


def keep_a_kibibyte_from_each_producer() -> None:
    limit_descriptors(1024)
    context = mp.get_context("fork")
    queue = context.Queue()
    before, descriptors = resident_segment_bytes(), open_descriptors()
    kept = []
    for number in range(500):
        producer = context.Process(target=produce, args=(queue, number))
        producer.start()
        kept.append(queue.get(timeout=TIMEOUT)[1])
        producer.join()
        producer.close()
    wait_until(lambda: resident_segment_bytes() - before <= len(kept) * 2 * mmap.PAGESIZE)
    wait_until(lambda: open_descriptors() - descriptors < 150)

    # Most have lost their descriptors by now, and so go on as copies.
    here, there = context.Pipe()
    for number, tensor in enumerate(kept):
        queue.put(tensor)
        here.send(tensor)
        for arrived in (queue.get(timeout=TIMEOUT), there.recv()):
            assert arrived.tolist() == [number] * 256


def test_a_kibibyte_from_each_of_500_producers_costs_a_few_mebibytes() -> None:
    run_in_child(keep_a_kibibyte_from_each_producer)


# Forks workers that allocate without end, and prints the bytes that they have taken in all.
WORKERS = """
    import multiprocessing, os, sys
    import numpy
    import tensorlend as tl

    def work(end):
        private, held = b"1" * int(sys.argv[2]), []
        try:
            while True:
                held.append(tl.empty(12 << 20, "uint8"))
                numpy.asarray(held[-1])[::4096] = 1
        except tl.BudgetError as error:
            assert "cgroup" in str(error), error
        end.send(len(private) + len(held) * (12 << 20))
        end.recv()

    def start():
        ours, theirs = multiprocessing.Pipe()
        worker = multiprocessing.get_context("fork").Process(target=work, args=(theirs,))
        worker.start()
        theirs.close()
        return worker, ours

    for group in sys.argv[3:]:
        with open(f"{group}/cgroup.procs", "w") as members:
            members.write(str(os.getpid()))
    workers = [start() for _ in range(int(sys.argv[1]))]
    print(sum(end.recv() for _, end in workers))
    for worker, end in workers:
        end.send(None)
    for worker, _ in workers:
        worker.join()
        assert worker.exitcode == 0, worker.exitcode
"""


@pytest.fixture
def cgroup() -> Iterator[Path]:
    """A new memory cgroup of 1 GiB without swap."""
    parent = os.environ.get("TENSORLEND_TEST_CGROUP")
    if parent is None:
        pytest.skip("needs TENSORLEND_TEST_CGROUP, a folder in which it may make memory cgroups")
    group = Path(parent, f"tensorlend-{os.getpid()}")
    try:
        group.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a cgroup: {error}")
    is_v2 = (group / "memory.max").exists()
    (group / ("memory.max" if is_v2 else "memory.limit_in_bytes")).write_text(str(1024 * MIB))
    # A kernel without swap has neither file.
    with contextlib.suppress(OSError):
        (group / ("memory.swap.max" if is_v2 else "memory.swappiness")).write_text("0")
    yield group
    group.rmdir()


@pytest.mark.parametrize(("workers", "private"), [(4, 0), (1, 300 * MIB)])
def test_workers_in_a_real_cgroup_get_budget_errors(
    cgroup: Path, workers: int, private: int
) -> None:
    taken = int(run(*python(WORKERS, workers, private, cgroup)).stdout)
    assert 512 * MIB < taken < 1024 * MIB


@pytest.mark.needs("namespaces")
def test_workers_in_a_simulated_full_cgroup_get_budget_errors(tmp_path: Path) -> None:
    (tmp_path / "memory").mkdir()
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        (tmp_path / name).write_text(str(1024 * MIB))
    for name in ("memory.current", "memory/memory.usage_in_bytes"):
        (tmp_path / name).write_text(str(1000 * MIB))
    script = 'mount --bind "$0" /sys/fs/cgroup && exec "$@"'
    prefix = ["unshare", "--mount", "--map-root-user", "sh", "-c", script, tmp_path]
    assert int(run(*prefix, *python(WORKERS, 4, 0)).stdout) == 0


def test_a_budget_of_exactly_two_frames_holds_two() -> None:
    frame = 3_110_400
    pool = tl.Pool(budget=2 * frame)
    frames = [pool.empty(frame, "uint8") for _ in range(2)]
    with pytest.raises(tl.BudgetError):
        pool.empty(frame, "uint8")
    assert [each.nbytes for each in frames] == [frame, frame]
