"""`SharedList`."""

import copy
import multiprocessing
import pickle
from pathlib import Path, PurePath

import numpy as np
import pytest

import tensorlend as tl
import tensorlend.torch as tlt
import tensorlend.torch.multiprocessing as mp
from device_support import isolated
from support import MIB, START_METHODS, TIMEOUT, in_container, python, run


def test_it_reads_as_a_list_does():
    items = [{"id": 1}, "two", (3.0, None), b"", [], 2**80]
    records = tl.SharedList(iter(items))
    assert [*records] == [records[at] for at in range(-6, 0)] == items
    assert records[np.int64(1)] == "two" and records[::-2] == items[::-2] and records[9:] == []
    assert "two" in records and records.index(b"") == 3 and not tl.SharedList()
    records[0]["id"] = 9
    assert records[0] == {"id": 1}
    with pytest.raises(IndexError, match="6"):
        records[6]
    with pytest.raises(TypeError):
        records[0] = 1


def test_a_plain_pickle_has_the_values():
    records = tl.SharedList([PurePath("a"), 2])
    assert [*pickle.loads(pickle.dumps(records))] == [*copy.deepcopy(records)] == [*records]


def test_a_pickle_that_the_second_release_saved_still_loads():
    record = b"ctensorlend._shared_list\n_numpy_value\n(C\x02\x01\x02V|u1\n(I2\nttR."
    saved = b"ctensorlend._shared_list\n_from_pickles\n((C%c%slI00\ntR." % (len(record), record)
    assert [array.tolist() for array in pickle.loads(saved)] == [[1, 2]]


def private_bytes():
    figures = Path("/proc/self/smaps_rollup").read_text()
    return int(figures.partition("Anonymous:")[2].split()[0]) * 1024, int(
        figures.partition("Private_Dirty:")[2].split()[0]
    ) * 1024


class Index:
    """Each worker reads every record, and says how much memory of its own that took."""

    def __init__(self, records):
        self.records = records

    def __len__(self):
        return 2

    def __getitem__(self, _):
        before = private_bytes()
        total = sum(record["id"] for record in self.records)
        growth = max(now - then for now, then in zip(private_bytes(), before, strict=True))
        buffer = getattr(self.records, "_buffer", None)
        return total, growth, buffer and buffer.route


@pytest.mark.parametrize("method", START_METHODS)
@in_container
def test_workers_read_a_large_index_without_copying_it(method):
    def read(records):
        options = {"num_workers": 2, "multiprocessing_context": method}
        return [*tlt.DataLoader(Index(records), None, **options)]

    plain = [
        {"id": number, "file": f"{number}.jpg", "box": [0, number]} for number in range(300_000)
    ]
    for total, growth, route in read(tl.SharedList(plain)):
        assert total == sum(range(300_000)) and growth < 8 * MIB
        assert route == (None if method == "fork" else "host-memfd")
    if method == "fork":
        assert all(growth > 32 * MIB for _, growth, _ in read(plain))


def route_and_last(records):
    return records._buffer.route, records[-1]


@pytest.mark.parametrize("carrier", ["ours", "installed"])
@isolated
def test_a_pool_is_lent_the_buffer(carrier):
    if carrier == "installed":
        tlt.install()
    with (mp if carrier == "ours" else multiprocessing).Pool(1) as pool:
        result = pool.apply_async(route_and_last, (tl.SharedList([1, PurePath("a")]),))
        assert result.get(TIMEOUT) == ("host-memfd", PurePath("a"))


def test_another_rank_gets_the_list_by_a_token():
    record = {"box": np.arange(6.0).reshape(2, 3).T, "score": np.float32(0.5), "tags": {1j}}
    source = """
        import sys, numpy as np, tensorlend as tl
        (record,) = records = tl.redeem(bytes.fromhex(sys.argv[1]))["train"]
        assert type(records) is tl.SharedList and tl.stats()["copies_received"] == 0
        assert record["box"].tolist() == [[0, 3], [1, 4], [2, 5]] and record["box"].flags.writeable
        assert type(record["score"]) is np.float32 and record["tags"] == {1j}
    """
    run(*python(source, tl.export({"train": tl.SharedList([record])}).hex()))


class MakesAFile:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "x")


def test_a_list_from_a_token_runs_no_code_until_it_is_allowed_to(tmp_path):
    records = tl.redeem(tl.export(tl.SharedList([MakesAFile(tmp_path / "made")])))
    for untrusted in (records, pickle.loads(pickle.dumps(records))):
        with pytest.raises(tl.UnsupportedError, match=r"io\.open.*allow_pickle"):
            untrusted[0]
    assert not (tmp_path / "made").exists()
    records.allow_pickle()[0].close()
    assert (tmp_path / "made").exists()


@pytest.mark.parametrize("numbers", [[], [9], [2**64 - 1], [0, 99, 1], [5, 2, 1]])
def test_a_peers_malformed_buffer_is_an_error(numbers):
    buffer = tl.tensor(np.array(numbers, "<u8").view("u1"), frozen=True)
    with pytest.raises(tl.PeerError, match="SharedList"):
        # The object encoding of one tensor, at position 0, whose framework is `SharedList`.
        tl.redeem(tl.export(tl.Message(bytes([12, 0, 6]), [buffer], kind=1)))[0]


def from_a_token(*pickles):
    return tl.redeem(tl.export(tl.SharedList._over(tl._native.pack_records(pickles, None), True)))


@isolated
def test_a_record_can_neither_change_the_readers_functions_nor_overflow_its_stack():
    function = b"ctensorlend._shared_list\n_numpy_value\n"
    sets_its_module = function + b"N}V__module__\nVelsewhere\ns\x86b."
    hashes_deep_tuples = b"(N" + b"\x85" * 1_000_000 + b"\x91."
    records = from_a_token(sets_its_module, hashes_deep_tuples)
    assert records[0].__module__ == "elsewhere"
    with pytest.raises(tl.UnsupportedError, match="tuples"):
        records[1]
    assert tl.redeem(tl.export(tl.SharedList([np.str_("kept")])))[0] == "kept"
