"""Loading in another dtype, and loading slices."""

import itertools

import numpy as np
import pytest
import torch

import tensorlend as tl
import tensorlend.torch as tlt
from device_support import build_plugin, isolated
from tensorlend import _native

WIDE = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
NARROW = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


def hard_values():
    """Every value of the narrow dtypes, and wide ones at and beside each of their ties."""
    values = {dtype: torch.arange(256).to(torch.uint8).view(dtype) for dtype in NARROW}
    values |= {dtype: torch.arange(1 << 16).to(torch.int16).view(dtype) for dtype in WIDE[:2]}
    steps = [tensor.double().sort().values for tensor in values.values()]
    ties = torch.cat([*steps, *(each[1:] - each.diff() / 2 for each in steps)])
    ties = torch.cat([ties, torch.tensor([464, 65520, 1e39, -1e300, 1e-46], dtype=torch.float64)])
    for dtype in WIDE[2:]:
        exact = ties.to(dtype)
        values[dtype] = torch.cat([exact, exact.nextafter(exact * 2), exact.nextafter(exact / 2)])
    return {str(dtype): tensor for dtype, tensor in values.items()}


def check_rounding(path, values, targets):
    tlt.save(values, path)
    for target in targets:
        for name, got in tlt.load(path, dtype=target).items():
            expected = values[name].to(target)
            is_number = ~expected.double().isnan()
            assert got.dtype == target and torch.equal(~got.double().isnan(), is_number)
            bits = [it.view(torch.uint8).view(len(it), -1)[is_number] for it in (got, expected)]
            assert torch.equal(*bits), (name, target)


def test_the_usual_conversions_round_as_torch_does(tmp_path):
    values = {name: tensor for name, tensor in hard_values().items() if name != "torch.float64"}
    check_rounding(tmp_path / "file", values, WIDE)


@pytest.mark.newest
def test_every_conversion_rounds_as_the_newest_torch_does(tmp_path):
    # Older releases round float64 twice, and overflow float8_e4m3fn to NaN.
    check_rounding(tmp_path / "file", hard_values(), WIDE + NARROW)


@pytest.fixture
def path(tmp_path):
    tlt.save(weights(), tmp_path, max_shard_size=500)
    return tmp_path


def weights():
    return {
        "w": torch.arange(210.0).view(5, 6, 7),
        "ids": torch.arange(9),
        "one": torch.tensor(1.0),
    }


def test_a_slice_means_what_it_does_between_brackets(path):
    parts = [slice(None), slice(1, 4), slice(-3, None), slice(1, 10**30, 2), slice(4, 2), -1]
    others = [(), ..., slice(np.int64(2)), 3, (..., slice(2, 5)), (1, ..., slice(-99, None, 3))]
    for subscripts in [*itertools.product(parts, repeat=3), *others]:
        loaded = tlt.load(path, slices={"w": subscripts})
        assert torch.equal(
            loaded["w"], torch.from_numpy(np.array(weights()["w"].numpy()[subscripts]))
        )
        assert loaded["w"].is_contiguous() and torch.equal(loaded["ids"], weights()["ids"])


def test_a_rank_gets_only_its_converted_part_in_lendable_memory(path):
    calls, slices = [], {"w": (slice(None), slice(3, 6)), "ids": slice(4), "one": ()}
    loaded = tlt.load(
        path, dtype=torch.bfloat16, slices=slices, progress=lambda *it: calls.append(it)
    )
    expected = {
        "w": weights()["w"][:, 3:].bfloat16(),
        "ids": torch.arange(4),
        "one": torch.tensor(1.0).bfloat16(),
    }
    torch.testing.assert_close(dict(loaded), expected, rtol=0, atol=0)
    assert all(
        tlt.is_lent(it) and it.untyped_storage().nbytes() == it.nbytes for it in loaded.values()
    )
    assert calls[-1] == (sum(it.nbytes for it in expected.values()),) * 2


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"dtype": torch.int8}, tl.InvalidError, "not to int8"),
        ({"dtype": "half-ish"}, tl.UnsupportedError, "half-ish"),
        ({"slices": {"typo": slice(1)}}, tl.InvalidError, 'no tensor "typo"'),
        ({"slices": {"w": slice(None, None, -1)}}, tl.InvalidError, "step is -1"),
        ({"slices": {"one": slice(1)}}, tl.InvalidError, '"one" is float32'),
        ({"slices": {"w": [0, 1]}}, tl.UnsupportedError, 'slice "w" by a list'),
        ({"slices": {"w": slice(1.5)}}, tl.UnsupportedError, "by a float"),
        ({"slices": {"w": True}}, tl.UnsupportedError, "by a bool"),
        ({"slices": slice(1)}, tl.UnsupportedError, "by tensor name"),
    ],
)
def test_a_wrong_dtype_or_slice_is_named(path, options, error, text):
    with pytest.raises(error, match=text):
        tlt.load(path, **options)


@pytest.mark.needs("vulkan")
@isolated
def test_a_converted_slice_reaches_a_device(path):
    tl.load_plugin(build_plugin())
    for device in ["vulkan:0", "npu:1"]:
        part = tl.load(path, device, dtype=np.float16, slices={"w": (..., slice(2, 4))})["w"]
        assert (part.device, part.dtype, part.shape) == (device, "float16", (5, 6, 2))
        assert part.tobytes() == weights()["w"][..., 2:4].half().numpy().tobytes()


def test_storages_load_from_given_offsets_of_any_file(tmp_path):
    values, path = torch.arange(12.0).view(3, 4), tmp_path / "raw"
    path.write_bytes(b"odd" + values.numpy().tobytes())
    entries = [("w", torch.float32, (3, 4), path, 3), ("tag", "uint8", (3,), path, 0)]
    options = {"dtype": torch.bfloat16, "slices": {"w": (..., slice(1, 3))}, "entries": entries}
    tensors, _, _ = _native.load(path, None, None, None, False, False, None, **options)
    assert torch.equal(_native.to_torch(tensors["w"]), values[:, 1:3].bfloat16())
    assert _native.to_torch(tensors["tag"]).tolist() == list(b"odd")
