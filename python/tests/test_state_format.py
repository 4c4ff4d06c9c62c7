"""The format of a state: its fixture, its limits, and its decoder under bad input."""

import json
import os
import random
from pathlib import Path

import pytest
import torch

import tensorlend as tl
import tensorlend.torch as tlt
from state_support import assert_same, every_kind, read_file, write_file
from tensorlend.torch import _state_decoding, _state_encoding
from tensorlend.torch import _state_format as spec

FIXTURE = Path(__file__).with_name("state-v1.json")


def test_the_stored_state_of_version_1_loads_and_is_still_what_is_written(tmp_path):
    tlt.save_state(every_kind(), tmp_path / "new")
    header, data = read_file(tmp_path / "new")
    if os.environ.get("TENSORLEND_TEST_RECORD") and not FIXTURE.exists():
        FIXTURE.write_text(json.dumps({"header": header, "data": data.hex()}, indent=1) + "\n")
    stored = json.loads(FIXTURE.read_text())
    old = write_file(tmp_path / "old", stored["header"], bytes.fromhex(stored["data"]))
    assert_same(tlt.load_state(old), every_kind())
    assert {"header": header, "data": data.hex()} == stored


def load_structure(tmp_path, structure, version="1"):
    metadata = {spec.STRUCTURE_KEY: structure, spec.VERSION_KEY: version}
    tlt.save({"w": torch.ones(4)}, tmp_path / "state", metadata)
    return tlt.load_state(tmp_path / "state")


def test_a_later_version_is_refused_by_its_number(tmp_path):
    with pytest.raises(tl.CheckpointFormatError, match=r"version '2'.*upgrade"):
        load_structure(tmp_path, "whatever it has become", "2")


def view(**changes):
    layout = {"dtype": "float32", "shape": [2], "strides": [1], "offset": 0} | changes
    return {"type": "tensor", "entry": "w", "view": layout}


@pytest.mark.parametrize(
    ("structure", "words"),
    [
        ({"type": "pickle"}, "unknown type 'pickle'"),
        ({"type": "tensor", "entry": "absent"}, "lacks the tensor 'absent'"),
        ({"type": "tensor"}, "'entry' must be a str"),
        (view(offset=3), "too short"),
        (view(strides=[1 << 62]), "too short"),
        (view(shape=[0, 1 << 62], strides=[1, 1]), "has the shape"),
        (view(strides=[-1]), "has the strides"),
        (view(dtype="qint8"), "has the view"),
        (view(dtype="load"), "lacks the dtype"),
        ({"type": "ndarray", "entry": "w", "dtype": "|O8", "shape": [2]}, "of the dtype"),
        ({"type": "numpy_scalar", "dtype": "<U1", "hex": "ffffffff"}, ""),
        ({"type": "dict", "items": ["a", 1, "a", 2]}, "repeated"),
        ({"type": "dict", "items": ["a"]}, "without a value"),
        (10**30, "over 64 bits"),
    ],
)
def test_a_malformed_structure_is_refused_with_its_fault(structure, words, tmp_path):
    with pytest.raises(tl.CheckpointFormatError, match=f"state has a malformed state: .*{words}"):
        load_structure(tmp_path, json.dumps(structure))


def nested(depth, inner):
    for _ in range(depth):
        inner = {"in": inner}
    return inner


def test_the_deepest_state_comes_back_and_a_deeper_one_is_refused(tmp_path):
    state = nested(spec.MAX_DEPTH, torch.ones(2, 2).to_sparse())
    tlt.save_state(state, tmp_path / "state")
    assert_same(tlt.load_state(tmp_path / "state"), state)
    with pytest.raises(tl.LimitError, match="more than 128 containers"):
        tlt.save_state([state], tmp_path / "state")
    with pytest.raises(tl.CheckpointFormatError, match="more than 128 containers"):
        load_structure(tmp_path, "[" * 129 + "0" + "]" * 129)


def test_a_state_over_a_limit_is_not_saved(tmp_path):
    (loop := []).append(loop)
    for state, words in [
        (loop, "contain itself"),
        ([0] * (spec.MAX_VALUES + 1), "4194304 values"),
        ([[[0] * spec.MAX_VALUES] * 9], "4194304 values"),
        (["x" * (1 << 20)] * 9999, "33554432 bytes"),
        (["\0" * (6 << 20)], "33554432 bytes"),
        ([1 << (1 << 23)] * 9999, "33554432 bytes"),
    ]:
        with pytest.raises(tl.LimitError, match=words):
            tlt.save_state(state, tmp_path / "state")
    assert not os.listdir(tmp_path)


def test_a_structure_over_a_limit_is_refused_before_it_is_parsed(monkeypatch):
    monkeypatch.setattr(_state_decoding, "json", None)
    for structure, words in [
        ("[" * 1_000_000, "128 containers"),
        ('["\\\\",' + '{"a":' * 999, "128 containers"),
        ("[" + "0," * spec.MAX_VALUES + "0]", "4194304 values"),
        ('"' + "x" * spec.MAX_BYTES + '"', "33554432 bytes"),
    ]:
        metadata = {spec.STRUCTURE_KEY: structure, spec.VERSION_KEY: "1"}
        with pytest.raises(tl.CheckpointFormatError, match=words):
            _state_decoding.decode("file", {}, metadata)


def test_brackets_in_text_count_toward_no_limit(tmp_path):
    tlt.save_state(state := ["\\", '"' + "[" * 999], tmp_path / "state")
    assert tlt.load_state(tmp_path / "state") == state


def places(node):
    """Each container in the parsed JSON, with each of its keys."""
    if isinstance(node, list | dict):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from places(node[key])


NUMBERS = [0, 1, -1, 2, 3, 7, 64, 2**31, 2**32, 2**62, 2**63 - 1, 2**63, -(2**63), 0.5, 1e308]
WORDS = [*spec.DTYPES, "<U0", "|S999999999", "<M8[0ns]", "<m8[xx]", "|b9", "<f3", "<c32", "meta"]
FIELDS = ["conj", "neg", "requires_grad", "parameter", "view", "metadata", "entry", "type"]


def mutate(text, chance):
    """Change the text's characters, or more often a few values of the JSON."""
    if chance.random() < 0.1:
        at, to = sorted(chance.randrange(len(text)) for _ in range(2))
        return text[:at] + chance.choice(['"', "\\", "[", "}", "", "NaN", text[to:]]) + text[to:]
    root = [json.loads(text)]
    for _ in range(chance.randint(1, 3)):
        container, key = chance.choice(everywhere := list(places(root)))
        values = [holder[at] for holder, at in everywhere]
        alike = [it for it in [*values, *NUMBERS, *WORDS] if type(it) is type(container[key])]
        value = chance.choice(chance.choice([alike, alike, alike, values, NUMBERS, [True, [], {}]]))
        if isinstance(container, dict) and chance.random() < 0.2:
            key = chance.choice(FIELDS)
        container[key] = json.loads(json.dumps(value))
        if container is not root and chance.random() < 0.1:
            del container[key]
    return json.dumps(root[0])


@pytest.mark.filterwarnings("ignore")
def test_a_mutated_structure_gives_a_state_or_a_format_error(tmp_path):
    """`TENSORLEND_TEST_FUZZ_CASES` makes the run longer."""
    tlt.save_state(every_kind(), tmp_path / "state")
    file, accepted = tl.load(tmp_path / "state"), 0
    whole = file.metadata[spec.STRUCTURE_KEY]
    seeds = [whole, *map(json.dumps, json.loads(whole)["items"][1::2])]
    cases = int(os.environ.get("TENSORLEND_TEST_FUZZ_CASES", "5000"))
    for case in range(cases):
        structure = mutate(seeds[case % len(seeds)], random.Random(case))
        try:
            state = _state_decoding.decode(
                "", file, file.metadata | {spec.STRUCTURE_KEY: structure}
            )
            # What was accepted lies within its memory, and can be saved again.
            for source in _state_encoding.encode(state)[0].values():
                tl.tensor(source)
            accepted += 1
        except tl.CheckpointFormatError:
            continue
        except Exception as error:
            raise AssertionError(f"case {case}: {structure}") from error
    assert cases // 10 < accepted < cases * 9 // 10
