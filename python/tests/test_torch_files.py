"""The files of `torch.save`, through `load` and `load_state`."""

import argparse
import io
import json
import os
import pickle
import random
import tarfile
import zipfile

import pytest
import torch

import tensorlend as tl
import tensorlend.torch as tlt
from device_support import isolated
from state_support import assert_same, shares
from support import MIB
from tensorlend.torch._torch_archive import Archive, Destination

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def rezip(path, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as old:
        members = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", compression) as new:
        for name, data in members.items():
            if (data := change(name, data)) is not None:
                new.writestr(name, data)


def torch_reads_its_old_format():
    torch.save({}, stream := io.BytesIO(), _use_new_zipfile_serialization=False)
    try:
        return torch.load(io.BytesIO(stream.getvalue()), weights_only=True) == {}
    except pickle.UnpicklingError:
        return False


@pytest.fixture(
    params=["zip", "rezipped", "compressed", *["old format"] * torch_reads_its_old_format()]
)
def saved(request, tmp_path):
    def save(state, name="model.pt"):
        path = tmp_path / name
        torch.save(state, path, _use_new_zipfile_serialization=request.param != "old format")
        if request.param in ("rezipped", "compressed"):
            rezip(path, compression=zipfile.ZIP_DEFLATED * (request.param == "compressed"))
        return path

    save.is_ours_to_read = request.param in ("zip", "rezipped")
    return save


def weights():
    tied, flat = torch.randn(6, 4), torch.arange(24.0)
    return {
        "embedding": tied,
        "head": tied.detach(),
        "transposed": torch.randn(3, 4, 5).permute(2, 0, 1),
        "front": flat[2:14].view(3, 4),
        "gaps": flat.view(4, 6)[:, ::2],
        "count": torch.tensor(3),
        "empty": torch.empty(0, 2),
        "half": torch.randn(3).bfloat16(),
        "waves": torch.randn(2, dtype=torch.complex128).conj(),
    }


@pytest.mark.parametrize("load", [tlt.load, tlt.load_state])
def test_weights_load_into_lendable_memory_with_their_ties_and_strides(load, saved):
    loaded = load(saved(expected := weights()))
    assert_same(dict(loaded), expected)
    assert all(tlt.is_lent(it) for it in loaded.values() if it.numel())
    assert shares(loaded["embedding"], loaded["head"]) and shares(loaded["front"], loaded["gaps"])
    assert loaded["transposed"].stride() == expected["transposed"].stride()


def test_a_load_says_who_read_the_bytes_and_reports_progress(saved):
    path, pool, seen = saved({"w": torch.ones(MIB)}), tl.Pool(), []
    loaded = tlt.load(path, pool=pool, progress=lambda *it: seen.append(it))
    (transfer,) = loaded.transfers
    assert (transfer.path, transfer.nbytes) == ("host", 4 * MIB)
    assert (transfer.reason is None) == saved.is_ours_to_read
    assert seen[-1] == (4 * MIB, 4 * MIB) and pool.stats()["live_bytes"] == 4 * MIB
    for load in (tlt.load, tlt.load_state):
        with pytest.raises(ZeroDivisionError):
            load(path, progress=lambda *_: 1 / 0)
        with pytest.raises(tl.BudgetError):
            load(path, pool=tl.Pool(budget=2 * MIB))


def test_a_training_state_loads_as_torch_loads_it(saved):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    optimiser = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 2)).sum().backward()
    optimiser.step()
    state = {"model": model.state_dict(keep_vars=True), "optimiser": optimiser.state_dict()}
    path = saved(state | {"epoch": 3, "rest": (None, "x", torch.eye(2).to_sparse())})
    loaded = tlt.load_state(path)
    assert_same(loaded, torch.load(path, weights_only=True))
    assert tlt.is_lent(loaded["optimiser"]["state"][0]["exp_avg"])
    with pytest.raises(tl.CheckpointFormatError, match="'model' is a OrderedDict; use load_state"):
        tlt.load(path)


def test_names_leave_out_what_is_not_a_dense_tensor(saved):
    path = saved({"w": torch.nn.Parameter(torch.ones(2)), "sparse": torch.eye(2).to_sparse(), 3: 4})
    assert_same(dict(tlt.load(path, names=iter(["w"]))), {"w": torch.ones(2)})
    with pytest.raises(tl.CheckpointFormatError, match="'sparse' is not a dense tensor"):
        tlt.load(path)
    with pytest.raises(tl.InvalidError, match="no tensor 'absent'"):
        tlt.load(path, names=["absent"])


def test_dtype_and_slices_apply_as_they_do_to_safetensors(saved):
    path = saved(whole := weights())
    slices = {
        "embedding": slice(2, 4),
        "head": slice(2, 4),
        "transposed": (slice(1, None, 2), ..., -1),
        "front": (slice(None), slice(1, 3)),
        "gaps": 1,
        "waves": slice(1),
    }
    for dtype in (None, torch.float16):
        loaded = tlt.load(path, dtype=dtype, slices=slices)
        parts = {name: it[slices.get(name, ...)] for name, it in whole.items()}
        expected = {k: it.to(dtype) if it.is_floating_point() else it for k, it in parts.items()}
        assert_same(dict(loaded), expected)
        assert shares(loaded["embedding"], loaded["head"])
        assert all(it.untyped_storage().nbytes() == it.nbytes for it in loaded.values())
    converted = tlt.load(path, dtype="bfloat16")
    assert converted["gaps"].dtype is torch.bfloat16
    assert shares(converted["embedding"], converted["head"])
    for options in [
        {"dtype": torch.int8},
        {"slices": {"absent": 0}},
        {"slices": {"gaps": 9}},
        {"slices": {"transposed": (0, 0, 0, 0)}},
    ]:
        with pytest.raises(tl.InvalidError):
            tlt.load(path, **options)


def test_a_conjugate_is_not_taken_for_a_tie(saved):
    waves = torch.tensor([1 + 2j, 3 + 4j])
    whole = {"a": waves, "b": waves.conj()}
    assert_same(dict(tlt.load(saved(whole), names=list(whole))), whole)


def test_a_load_without_torch_names_the_one_that_reads_the_file(saved, tmp_path):
    for path in (saved({"w": torch.ones(1)}), tmp_path):
        with pytest.raises(tl.CheckpointFormatError, match=r"with tensorlend\.torch\.load"):
            tl.load(path)


@pytest.mark.parametrize("load", [tlt.load, tlt.load_state])
def test_a_folder_cloned_without_git_lfs_is_refused_with_that_cause(load, tmp_path):
    pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:24\nsize 5\n"
    (tmp_path / "a.bin").write_text(pointer)
    for _ in ("one file", "an index"):
        with pytest.raises(tl.CheckpointFormatError, match=r"a\.bin.*Git LFS pointer"):
            load(tmp_path)
        (tmp_path / "pytorch_model.bin.index.json").write_text('{"weight_map": {"w": "a.bin"}}')


def test_shards_load_by_their_index_or_their_folder(saved, tmp_path):
    whole, index = weights(), tmp_path / "pytorch_model.bin.index.json"
    shards = {"a.bin": [*whole][:2], "b.bin": [*whole][2:]}
    for file, names in shards.items():
        saved({name: whole[name] for name in names}, file)
    torch.save(argparse.Namespace(), tmp_path / "training_args.bin")
    weight_map = {name: file for file, names in shards.items() for name in names}
    index.write_text(json.dumps({"weight_map": weight_map}), "utf-8-sig")
    for loaded in (tlt.load(index), tlt.load(tmp_path), tlt.load_state(index)):
        assert_same(dict(loaded), whole)
    (tmp_path / "a.bin").unlink()
    assert list(tlt.load(index, names=["half"])) == ["half"]
    with pytest.raises(FileNotFoundError, match=r"a\.bin"):
        tlt.load(index)
    index.write_text(json.dumps({"weight_map": {"absent": "b.bin"}}))
    with pytest.raises(tl.InvalidError, match=r"'absent', which its index.*lenient"):
        tlt.load(index)
    assert list(tlt.load(index, lenient=True)) == shards["b.bin"]
    index.write_text(json.dumps({"weight_map": {"half": "../b.bin"}}))
    with pytest.raises(tl.CheckpointFormatError, match="not a file in its folder"):
        tlt.load(index)


def test_a_folder_gives_safetensors_first_then_the_standard_name_then_its_only_file(tmp_path):
    def value():
        return int(tlt.load(tmp_path)["w"])

    torch.save({"w": torch.tensor(1)}, tmp_path / "last.ckpt")
    assert value() == 1
    torch.save({"w": torch.tensor(2)}, tmp_path / "best.pth")
    with pytest.raises(tl.CheckpointFormatError, match=r"several.*best.pth"):
        value()
    torch.save({"w": torch.tensor(3)}, tmp_path / "pytorch_model.bin")
    assert value() == 3
    tlt.save({"w": torch.tensor(4)}, tmp_path / "model.safetensors")
    assert value() == 4
    os.truncate(tmp_path / "model.safetensors", 100)
    with pytest.raises(tl.CheckpointFormatError, match="truncated"):
        value()


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("load", [tlt.load, tlt.load_state])
def test_a_file_that_needs_code_is_refused(load, saved, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(tl.CheckpointFormatError, match=r"refused.*needs posix.mkdir"):
        load(saved({"w": torch.ones(1), "x": MakesAFolder(tmp_path / "ran")}))
    assert not (tmp_path / "ran").exists()
    with pytest.raises(tl.CheckpointFormatError, match=r"refused.*needs .*Linear"):
        load(saved(torch.nn.Linear(1, 1)))


def test_the_format_before_zip_loads_only_where_torch_finds_that_safe(tmp_path):
    torch.save(
        {"w": torch.ones(1)}, path := tmp_path / "a.bin", _use_new_zipfile_serialization=False
    )
    if torch_reads_its_old_format():
        assert tlt.load(path)["w"].tolist() == [1]
    else:
        with pytest.raises(tl.CheckpointFormatError, match=r"zipfile format.*save it again"):
            tlt.load(path)


def test_what_the_program_has_allowed_is_loaded(saved):
    path = saved({"args": argparse.Namespace(lr=1)})
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert tlt.load_state(path)["args"].lr == 1


def test_the_kinds_from_which_older_releases_of_torch_run_code_are_refused(tmp_path):
    torch.save({}, path := tmp_path / "model.pt")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("model/constants.pkl", b"")
    with pytest.raises(tl.CheckpointFormatError, match="TorchScript"):
        tlt.load_state(path)
    with tarfile.open(path, "w", format=tarfile.GNU_FORMAT, encoding="latin-1") as archive:
        archive.addfile(tarfile.TarInfo("\x80\2"))
    with pytest.raises(tl.CheckpointFormatError, match="tar archive"):
        tlt.load_state(path)


@pytest.mark.parametrize("load", [tlt.load, tlt.load_state])
def test_a_damaged_archive_is_refused_with_its_fault(load, tmp_path):
    path = tmp_path / "model.pt"
    for damage, words in [
        (lambda: os.truncate(path, 700), "truncated"),
        (lambda: rezip(path, lambda name, it: it[:8] if "data/" in name else it), "needs 400"),
        (lambda: rezip(path, lambda name, it: None if "data/" in name else it), "lacks the record"),
        (lambda: rezip(path, lambda name, it: None if ".pkl" in name else it), "without data.pkl"),
    ]:
        torch.save({"w": torch.ones(100)}, path)
        damage()
        with pytest.raises(tl.CheckpointFormatError, match=words):
            load(path)
    # The shape is the last 100 in the pickle.
    torch.save({"w": torch.ones(100)}, path)
    rezip(path, lambda _, it: it.replace(b"Kd\x85", b"Ke\x85"))
    with pytest.raises(tl.CheckpointFormatError):
        load(path)


def test_changed_bytes_give_a_result_or_one_of_our_errors(saved):
    path, chance, refused = (
        saved({"w": torch.ones(2, 3), "v": torch.ones(4)[1:]}),
        random.Random(0),
        0,
    )
    whole = path.read_bytes()
    for case in range(200):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] ^= 1 << chance.randrange(8)
        path.write_bytes(damaged)
        try:
            (tlt.load, tlt.load_state)[case % 2](path)
        except tl.Error:
            refused += 1
    assert refused > 10


def test_a_file_of_the_other_byte_order_is_swapped(tmp_path):
    torch.save({"w": torch.tensor([0x0100], dtype=torch.int16)}, path := tmp_path / "model.pt")
    rezip(path, lambda name, data: b"big" if name.endswith("byteorder") else data)
    assert tlt.load(path)["w"].tolist() == [1]


def test_a_file_saved_on_a_gpu_loads_on_the_host(tmp_path):
    torch.save({"w": torch.ones(2)}, path := tmp_path / "model.pt")
    rezip(path, lambda _, data: data.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:3"))
    assert b"cuda:3" in path.read_bytes()
    assert tlt.load(path)["w"].is_cpu and tlt.load_state(path)["w"].is_cpu


@pytest.mark.parametrize("load", [tlt.load, tlt.load_state])
def test_a_file_that_is_replaced_during_a_load_is_not_mixed_with_the_old(load, tmp_path):
    for name in ("old", "new"):
        torch.save({name: torch.ones(2)}, tmp_path / name)

    def replace(done, _):
        if not done:
            os.replace(tmp_path / "new", tmp_path / "old")

    with pytest.raises(OSError, match="changed while"):
        load(tmp_path / "old", progress=replace)


@pytest.mark.newest
@isolated
def test_files_load_onto_a_vendors_device(plugin, saved):
    from test_privateuse import set_up

    set_up(plugin)
    path = saved({"w": (whole := torch.arange(6.0)), "part": whole[2:]})
    for load in (tlt.load, tlt.load_state):
        loaded = load(path, "acme:1")
        assert str(loaded["part"].device) == "acme:1" and tlt.is_lent(loaded["part"])
        assert loaded["part"].cpu().tolist() == [2, 3, 4, 5]
        with pytest.raises(tl.CopyRefusedError):
            load(path, "acme:1", strict=True)


@pytest.mark.newest
@isolated
def test_aligned_storages_reach_a_gpu_directly(cuda, tmp_path, monkeypatch):
    from torch.utils.serialization import config

    monkeypatch.setattr(config.save, "storage_alignment", 4096)
    torch.save({"w": (weight := torch.randn(MIB))}, path := tmp_path / "model.pt")
    # This build of torch has no tensors on a GPU, so the read is taken before it becomes them.
    monkeypatch.setattr(tl._native, "to_torch", lambda lent: lent)
    into = Destination("cuda:0", None, True, None)
    with Archive.open(path, into) as archive:
        ((offset, length),) = archive.records.values()
    (record,) = into.read(path, [("w", "uint8", [length], path, offset)]).values()
    assert offset % 4096 == 0 and record.tobytes() == weight.numpy().tobytes()
    assert [transfer.path for transfer in into.transfers] == ["direct"]
