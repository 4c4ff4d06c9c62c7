"""Connections, our queues and tokens."""

import multiprocessing

import pytest
import torch
from device import (
    COUNT,
    ROUTE,
    check,
    check_equal,
    check_received,
    check_route,
    device,
    lent,
    ordinary,
    side_stream,
    synchronize,
    values,
    write,
)
from processes import child, peer

import tensorlend as tl
import tensorlend.torch as tlt
import tensorlend.torch.multiprocessing as mp

LATE = 0.1
ROUNDS = range(1, 4)
DTYPES = [torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.complex64]


def check_then_overwrite(end):
    with side_stream():
        for seed in ROUNDS:
            check_received(tensor := end.recv(), seed)
            end.send(write(tensor, seed + 10, after=LATE))
    end.recv()


def test_a_connection_lends_both_ways_after_each_sides_stream():
    with peer(check_then_overwrite, strict=True) as end, side_stream():
        for seed in ROUNDS:
            tensor = lent(seed, after=LATE)
            assert end.send(tensor).copies == ()
            returned = end.recv()
            assert returned.data_ptr() == tensor.data_ptr()
            check(tensor, seed + 10)
        assert [report.route for report in end.routes() if report.device == device()] == [ROUTE]
        end.send(None)


def views_of(matrix):
    return [matrix, matrix.t(), matrix[3:40:3, 5:], matrix[7, 9], matrix[:1].expand(4, 64)]


def small_matrix(dtype):
    return (torch.arange(48 * 64) % 101).view(48, 64).to(dtype)


def check_views(end):
    for dtype in DTYPES:
        for view, expected in zip(end.recv(), views_of(small_matrix(dtype)), strict=True):
            check_equal(view, expected)
            check_route(view)
    assert end.recv().shape == (0, 3)


@pytest.mark.parametrize("is_lent", [True, False], ids=["lent", "ordinary"])
def test_views_of_each_dtype_keep_their_elements(is_lent):
    with peer(check_views) as end:
        for dtype in DTYPES:
            matrix = small_matrix(dtype).to(device())
            end.send(views_of(tlt.share(matrix) if is_lent else matrix))
        end.send(torch.empty(0, 3, device=device()))


def forward(end, onward):
    assert onward.send(end.recv()).copies == ()


def check_forwarded(end):
    check_received(tensor := end.recv(), 1)
    write(tensor, 2)
    synchronize()


def test_a_received_tensor_is_lent_on():
    to_last, of_last = tl.pipe()
    with child(check_forwarded, of_last), peer(forward, to_last) as end:
        end.send(tensor := lent(1, after=LATE))
    check(tensor, 2)


def check_and_acknowledge(end):
    while (seed := end.recv()) is not None:
        check_received(end.recv(), seed)
        end.send(seed)


def test_a_long_stream_of_tensors_reuses_its_memory():
    with peer(check_and_acknowledge) as end:
        pool = tl.Pool(device(), budget=4 * 4 * COUNT)
        for seed in range(40):
            end.send(seed)
            end.send(write(tlt.as_tensor(pool.empty(COUNT, "int32", timeout=None)), seed))
        assert [end.recv() for _ in range(40)] == list(range(40))
        end.send(None)


def consume_and_overwrite(receive, done):
    for seed in ROUNDS:
        item = receive()
        check_received(item["tensor"], seed)
        check_equal(item["view"], values(seed)[5::2])
        write(item["tensor"], seed + 10)
        synchronize()
    done.set()


@pytest.mark.parametrize("make", [lent, ordinary])
@pytest.mark.parametrize("carrier", ["Queue", "Pipe"])
def test_our_multiprocessing_shares_a_tensor_as_torchs_does(carrier, make):
    context = mp.get_context("fork")
    queue, (reader, writer), done = context.Queue(), context.Pipe(False), context.Event()
    send, receive = (queue.put, queue.get) if carrier == "Queue" else (writer.send, reader.recv)
    with child(consume_and_overwrite, receive, done, context=context), side_stream():
        sent = {}
        for seed in ROUNDS:
            sent[seed] = make(seed, after=LATE)
            send({"tensor": sent[seed], "view": sent[seed][5::2]})
        done.wait()
        for seed, tensor in sent.items():
            check(tensor, seed + 10)


def train_one_step(model):
    assert all(map(tlt.is_lent, model.parameters()))
    model(torch.ones(4, device=device())).sum().backward()
    with torch.no_grad():
        model.weight -= model.weight.grad
    synchronize()


def test_a_spawned_process_trains_its_parents_model():
    model = torch.nn.Linear(4, 2, device=device())
    before = model.weight.detach().cpu().clone()
    with child(train_one_step, tlt.share(model), context=mp.get_context("spawn")):
        pass
    check_equal(model.weight.detach(), before - 1)


def redeem_and_check(tokens):
    item = tl.redeem(tokens.recv_bytes())
    check_received(item["lent"], 1)
    check_received(item["ordinary"], 2)


def test_a_token_gives_its_tensors_to_each_redeemer():
    (first, to_first), (second, to_second) = (multiprocessing.Pipe(False) for _ in range(2))
    with child(redeem_and_check, first), child(redeem_and_check, second), side_stream():
        item = {"lent": lent(1, after=LATE), "ordinary": ordinary(2, after=LATE)}
        token = tl.export(item, uses=2, ttl=None)
        to_first.send_bytes(token)
        to_second.send_bytes(token)
    with pytest.raises(tl.TokenError) as refusal:
        tl.redeem(token)
    assert refusal.value.fault == "spent"
