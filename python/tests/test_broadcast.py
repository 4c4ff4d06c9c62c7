"""`tensorlend.torch.distributed.broadcast`, between hosts that are network namespaces."""

import datetime
import hashlib
import multiprocessing
import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import tensorlend as tl
import tensorlend.torch as tlt
from device_support import filled
from hosts import link_bytes, run_on_hosts
from support import MIB, TIMEOUT, wait_until
from tensorlend.torch.distributed import broadcast

TWO_HOSTS = [[0, 1, 2], [3, 4, 5]]


def gathered(number):
    rows = [torch.zeros(1, dtype=torch.int64) for _ in range(dist.get_world_size())]
    dist.all_gather(rows, torch.tensor([number]))
    return [row.item() for row in rows]


def memory():
    """This process's share of anonymous and shared memory. Mapped libraries are left out."""
    text = Path("/proc/self/smaps_rollup").read_text()
    return sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+) kB", text))) << 10


def digest(weights):
    total = hashlib.sha1()
    for name, tensor in weights.items():
        total.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        total.update(tensor.numpy())
    return int.from_bytes(total.digest()[:7], "little")


def broadcast_gpt2(rank, path):
    size, host, copies = os.path.getsize(path), TWO_HOSTS[rank // 3], tl.stats()["copies"]
    dist.barrier()
    memory_before, link_before = gathered(memory()), link_bytes()
    dist.barrier()
    original = tlt.load(path) if rank == 0 else None
    weights = broadcast(original)
    received, sent = (now - then for now, then in zip(link_bytes(), link_before, strict=True))
    # The digest reads every page, so each rank's share of the memory is counted.
    assert len(weights) == 160 and set(gathered(digest(weights))) == {digest(original or weights)}
    grown = [now - then for now, then in zip(gathered(memory()), memory_before, strict=True)]
    dist.barrier()
    carried, returned = (sent, received) if rank < 3 else (received, sent)
    assert size < carried < 1.1 * size and returned < 0.02 * size, (carried, returned, size)
    assert 0.99 * size < sum(grown[it] for it in host) < size + 64 * MIB, (grown, size)
    assert tl.stats()["copies"] == copies


@pytest.mark.newest
@pytest.mark.needs("namespaces", "ip", "models")
def test_gpt2_crosses_the_link_once_and_takes_one_copy_on_each_host():
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("openai-community/gpt2", "model.safetensors")
    run_on_hosts(TWO_HOSTS, broadcast_gpt2, path)


def an_object():
    # This is longer than one chunk, and ends in a part of another.
    table = torch.arange(5_000_000, dtype=torch.int32)
    lent = tlt.share(torch.arange(6.0).view(2, 3))
    return {
        "tied": (table, table.detach()),
        "views": [lent.T, lent[1], torch.ones(1).expand(3), torch.empty(0, 2), torch.tensor(7)],
        "parameter": torch.nn.Parameter(torch.ones(2).bfloat16()),
        "array": np.arange(4)[::2],
        "frozen": tl.tensor(np.arange(3, dtype="u1"), frozen=True),
        "records": tl.SharedList(["a", 2]),
        7: [None, 1j, 2**70, "é\n", b"\n\0"],
    }


def broadcast_an_object(rank, hosts, src):
    before = link_bytes()
    dist.barrier()
    got, expected = broadcast(an_object() if rank == src else object(), src), an_object()
    assert list(got) == list(expected) and got[7] == expected[7]
    table = got["tied"][0]
    assert torch.equal(table, expected["tied"][0]) and tlt.is_lent(table)
    assert table.data_ptr() == got["tied"][1].data_ptr()
    assert all(map(torch.equal, got["views"], expected["views"]))
    assert type(got["parameter"]) is torch.nn.Parameter and got["parameter"].requires_grad
    assert got["parameter"].dtype == torch.bfloat16 and got["array"].tolist() == [0, 2]
    assert got["frozen"].frozen and got["frozen"].tobytes() == b"\0\1\2"
    assert list(got["records"]) == ["a", 2]
    received, sent = (now - then for now, then in zip(link_bytes(), before, strict=True))
    assert max(received, sent) < 1.2 * table.nbytes

    dist.barrier()
    table[rank] = -1
    dist.barrier()
    (host,) = (ranks for ranks in hosts if rank in ranks)
    assert (table == -1).nonzero().flatten().tolist() == host
    assert broadcast("no tensors" if rank == 0 else None) == "no tensors"

    pool = tl.default_pool()
    del got, expected, table
    wait_until(lambda: pool.stats()["live_bytes"] + pool.stats()["lent_bytes"] == 0)
    dist.barrier()


@pytest.mark.parametrize(
    ("hosts", "src"), [([[0]], 0), ([[0, 1]], 1), ([[0, 3], [1, 4], [2]], 4)], ids=str
)
def test_any_object_reaches_every_rank_and_is_shared_on_each_host(hosts, src):
    run_on_hosts(hosts, broadcast_an_object, hosts, src)


def broadcast_in_a_subgroup(rank):
    group = dist.new_group([1, 2, 3])
    got = broadcast(torch.tensor([rank]), src=2, group=group)
    assert got.item() == (0 if rank == 0 else 2)
    dist.barrier()


def test_a_subgroup_numbers_its_source_as_the_job_does():
    run_on_hosts([[0, 1], [2, 3]], broadcast_in_a_subgroup)


def broadcast_in_inference_mode(rank):
    with torch.inference_mode():
        assert broadcast(torch.tensor([rank + 7])).item() == 7
    dist.barrier()


def test_a_broadcast_works_in_inference_mode():
    run_on_hosts([[0], [1, 2]], broadcast_in_inference_mode)


def broadcast_from_a_device(rank, plugin):
    tl.load_plugin(plugin)
    got = broadcast(filled(b"weights", "npu:1") if rank == 0 else None)
    assert (got.device, got.tobytes()) == ("npu:1", b"weights")
    assert got.route == ("npu-ipc" if rank == 2 else None)
    dist.barrier()


def test_a_device_tensor_arrives_on_that_device_of_each_host(plugin):
    run_on_hosts([[0], [1, 2]], broadcast_from_a_device, plugin)


def fail_and_go_on(rank):
    def fails(culprit, error, text, *args):
        with pytest.raises(error if rank == culprit else tl.PeerError, match=text):
            broadcast(*args)

    fails(0, tl.UnsupportedError, "cannot send a value of type set", {1})
    fails(2, tl.InvalidError, "src is 9", None, 9 if rank == 2 else 0)
    with pytest.raises(tl.InvalidError, match=r"disagree on src, and name \[0, 1\]"):
        broadcast(None, rank % 2)
    tl.set_default_pool(tl.Pool(budget=2 * MIB))
    fails(1, tl.BudgetError, "budget", torch.ones(MIB))
    assert broadcast(torch.tensor(rank)).item() == 0
    dist.barrier()


def test_a_failure_on_one_rank_is_raised_on_all_and_the_group_goes_on():
    run_on_hosts([[0], [1, 2]], fail_and_go_on)


def lose_a_rank(rank, victim, owner, call, count, all_have_failed):
    dist.barrier()
    group = dist.new_group(timeout=datetime.timedelta(seconds=5))
    dist.barrier()
    if rank == victim:
        real, calls = getattr(owner, call), iter(range(count - 1, -1, -1))

        def deadly(*args, **options):
            return real(*args, **options) if next(calls) else os.kill(os.getpid(), signal.SIGKILL)

        setattr(owner, call, deadly)
    with pytest.raises((RuntimeError, tl.Error)):
        broadcast([torch.ones(MIB) for _ in range(4)], group=group)
    # A survivor that exited would end the others' waits, which the timeout must do by itself.
    all_have_failed.wait(TIMEOUT / 2)


def stall_a_lender(rank):
    dist.barrier()
    group, lender = dist.new_group(timeout=datetime.timedelta(seconds=5)), gathered(os.getpid())[0]
    if rank == 0:
        with pytest.raises(RuntimeError):
            broadcast(None, group=group)
        return
    real = tl._tokens.redeem

    def redeem_too_late(*args):
        os.kill(lender, signal.SIGSTOP)
        threads = Path(f"/proc/{lender}/task")
        wait_until(lambda: all("T (stopped)" in it.read_text() for it in threads.glob("*/status")))
        return real(*args)

    tl._tokens.redeem = redeem_too_late
    try:
        with pytest.raises(tl.TimedOutError):
            broadcast(None, group=group)
    finally:
        os.kill(lender, signal.SIGCONT)


def test_a_stopped_lender_is_waited_for_only_as_long_as_the_group_allows():
    run_on_hosts([[0, 1]], stall_a_lender)


@pytest.mark.parametrize(
    ("victim", "owner", "call", "count"),
    [(0, dist, "isend", 4), (3, dist, "recv", 4), (4, tl._tokens, "redeem", 5)],
    ids=["the source while it sends", "a leader while it receives", "a rank while it borrows"],
)
def test_a_killed_rank_gives_every_other_an_error(victim, owner, call, count):
    death = victim, owner, call, count, multiprocessing.get_context("fork").Barrier(5)
    run_on_hosts(TWO_HOSTS, lose_a_rank, *death, exitcodes={victim: -signal.SIGKILL})
