"""A process of the first release as the peer of a current one, with each in each role.

run.sh runs this. The default suite does not collect it, because it needs the first release built.
"""

import json
import sys

import pytest
from releases import Interpreter, both_ways, build_first_plugin, environment, program, serving
from releases import in_empty_folder as in_empty_folder

from support import run, wait_until

pytestmark = both_ways

PLAIN = [None, True, -(2**70), 1.5, 1j, "é", b"\0", (1, {2: [3]})]


@pytest.fixture
def sides(releases):
    with Interpreter.of(releases[0]) as one, Interpreter.of(releases[1]) as other:
        yield one, other


def by_listening(one, other):
    one("listener = tl.listen('socket')")
    other("end = tl.connect('socket')")
    one("end = listener.accept(TIMEOUT)")


def by_connecting(one, other):
    by_listening(other, one)


def by_a_pickled_end(one, other):
    for side in (one, other):
        side("import multiprocessing, pickle; multiprocessing.current_process().authkey = b'k'")
    pickled = one("end, theirs = tl.pipe(); pickle.dumps(theirs)")
    other(f"end = pickle.loads({pickled!r})")
    one("theirs.close()")


each_way_to_meet = pytest.mark.parametrize("meet", [by_listening, by_connecting, by_a_pickled_end])


@each_way_to_meet
def test_objects_arrive_and_lent_memory_is_shared(sides, meet):
    lender, borrower = sides
    meet(lender, borrower)
    copies = lender(f"""
        lent = tl.tensor(np.arange(6).reshape(2, 3))
        frozen = tl.tensor(np.ones(2), frozen=True)
        sent = [{PLAIN!r}, np.asarray(lent).T, frozen, np.arange(3), bytes(1 << 20)]
        [copy.nbytes for copy in end.send(sent).copies]
    """)
    assert copies == [24]
    seen = borrower("""
        plain, view, frozen, copy, large = end.recv(TIMEOUT)
        view[2, 1] = -1
        plain, view.tolist(), frozen.frozen, copy.tolist(), large == bytes(1 << 20)
    """)
    assert seen == (PLAIN, [[0, 3], [1, 4], [2, -1]], True, [0, 1, 2], True)
    assert lender("np.asarray(lent).tolist()") == [[0, 1, 2], [3, 4, -1]]
    assert not lender("lent.wait_until_released(0)")
    borrower("del view")
    assert lender("lent.wait_until_released(TIMEOUT)")


def test_a_long_stream_keeps_its_order_while_memory_is_reused(sides):
    lender, borrower = sides
    by_listening(lender, borrower)
    lender.begin("for n in range(5000): end.send([tl.tensor(np.full(1 + n % 999, n))] * (n % 5))")
    assert borrower("""
        def is_right(n, got):
            return len(got) == n % 5 and all((np.asarray(it) == n).all() for it in got)
        all(is_right(n, end.recv(TIMEOUT)) for n in range(5000))
    """)
    lender.result()
    assert lender("tl.default_pool().stats()['lent_storages']") == 0


@each_way_to_meet
def test_a_killed_borrower_gives_back_what_it_held_and_what_it_had_not_read(sides, meet):
    lender, borrower = sides
    meet(lender, borrower)
    lender("lent = [tl.empty(4), tl.empty(4)]\nfor it in lent: end.send(it)")
    borrower("held = end.recv(TIMEOUT)")
    assert not lender("any(it.wait_until_released(0) for it in lent)")
    borrower.kill()
    assert lender.raises("end.recv(TIMEOUT)", "tl.ClosedError")
    assert lender("all(it.wait_until_released(TIMEOUT) for it in lent)")


@each_way_to_meet
def test_what_a_killed_lender_sent_stays_whole(sides, meet):
    lender, borrower = sides
    meet(lender, borrower)
    lender("for n in range(1, 5): end.send(tl.tensor(np.full(1 << 17, n)))")
    borrower("held = [end.recv(TIMEOUT)]")
    lender.kill()
    borrower("held += [end.recv(TIMEOUT) for _ in range(3)]")
    assert borrower.raises("end.recv(TIMEOUT)", "tl.ClosedError")
    assert borrower("[np.unique(it).tolist() for it in held]") == [[1], [2], [3], [4]]


def test_torch_tensors_keep_their_kind_on_a_connection_and_in_a_file(sides):
    one, other = sides
    by_listening(one, other)
    make = """
        import torch, tensorlend.torch as tlt
        weights = {"é": torch.arange(6).bfloat16().view(2, 3).t(), "none": torch.ones(0, 2)}
        weights["bias"] = torch.nn.Parameter(torch.ones(2))
        def same(got):
            return [got[n].dtype == it.dtype and got[n].equal(it) for n, it in weights.items()]
    """
    one.begin(make)
    other(make)
    one.result()
    one("_ = end.send(weights), tlt.save(weights, 'model.safetensors', {'step': '9'})")
    received = other("got = end.recv(TIMEOUT); same(got), type(got['bias']).__name__")
    assert received == ([True] * 3, "Parameter")
    loaded = other("got = tlt.load('model.safetensors'); same(got), got.metadata")
    assert loaded == ([True] * 3, {"step": "9"})


def test_the_memory_of_the_first_releases_plug_in_is_shared(sides, tmp_path):
    lender, borrower = sides
    plugin = build_first_plugin(tmp_path)
    for side in sides:
        side(f"backend = tl.load_plugin({plugin!r})")
    by_listening(lender, borrower)
    borrower.begin("held = end.recv(TIMEOUT); held.write(b'seen'); held.synchronize()")
    assert lender("lent = tl.empty(4, 'uint8', f'{backend}:0'); end.send(lent).copies") == ()
    borrower.result()
    assert lender("lent.tobytes(), lent.wait_until_released(0)") == (b"seen", False)
    borrower.kill()
    assert lender("lent.wait_until_released(TIMEOUT)")


def test_queues_and_handles_lend_and_survive_a_kill(releases):
    run(*(program(release, "peer") for release in releases))


def test_a_server_counts_a_killed_client_out_and_its_weights_outlive_it(releases, sides):
    saver, client = sides
    saver("_ = tl.save({'a': np.arange(3), 'b': np.ones(2)}, 'model.safetensors', {'step': '9'})")
    attach = "weights = tl.attach('socket', TIMEOUT, strict=True)"

    def clients():
        command = [sys.executable, "-m", "tensorlend", "inspect", "socket", "--json"]
        return json.loads(run(*command, env=environment(releases[1])).stdout)["server"]["clients"]

    with serving(releases[0], "model.safetensors", "socket"), Interpreter.of(releases[1]) as doomed:
        client(attach)
        doomed(attach)
        assert clients() == 2
        doomed.kill()
        wait_until(lambda: clients() == 1)
        assert client("[*tl.attach('socket', names=['b'], copy_on_write=True)]") == ["b"]
    seen = client("np.asarray(weights['a']).tolist(), weights['a'].frozen, weights.metadata")
    assert seen == ([0, 1, 2], True, {"step": "9"})
    # The other release's server takes over the socket that the kill left.
    with serving(releases[1], "model.safetensors", "socket"):
        assert saver(f"{attach}; sorted(weights)") == ["a", "b"]
