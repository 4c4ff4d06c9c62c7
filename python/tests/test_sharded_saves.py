"""Saving in the hub's layout. The Rust tests kill such a save at each of its steps."""

import json

import pytest
import torch

import tensorlend as tl
import tensorlend.torch as tlt

INDEX = "model.safetensors.index.json"


def weights():
    return {name: torch.full((128,), float(at)) for at, name in enumerate("dcba")}


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(
    ("size", "shards"), [(512, 4), ("1KB", 4), ("1 KiB", 2), ("1.6kb", 2), (1e3, 4), (10**30, 1)]
)
def test_the_size_of_a_shard_is_bytes_or_text(tmp_path, size, shards):
    tlt.save(weights(), tmp_path / "new", {"step": "9"}, max_shard_size=size)
    assert len(list(tmp_path.glob("new/*.safetensors"))) == shards
    loaded = tlt.load(tmp_path / "new")
    torch.testing.assert_close(dict(loaded), weights())
    assert loaded.metadata == {"format": "pt", "step": "9"}


@pytest.mark.parametrize("size", [0, -1, "5 bananas", "1.2.3GB", "1e999", True])
def test_a_wrong_size_is_refused(tmp_path, size):
    with pytest.raises(tl.InvalidError, match="max_shard_size"):
        tlt.save(weights(), tmp_path, max_shard_size=size)
    assert not names_in(tmp_path)


def test_the_options_that_errors_name_exist(tmp_path):
    tlt.save(weights(), tmp_path, max_shard_size=1024, atomic=False)
    with pytest.raises(OSError, match="give max_shard_size"):
        tlt.save(weights(), tmp_path / INDEX)
    index = json.loads((tmp_path / INDEX).read_text())
    index["weight_map"]["tied"] = index["weight_map"]["a"]
    (tmp_path / INDEX).write_text(json.dumps(index))
    with pytest.raises(tl.InvalidError, match="lenient=True"):
        tlt.load(tmp_path)
    torch.testing.assert_close(dict(tlt.load(tmp_path, lenient=True)), weights())


@pytest.mark.newest
def test_transformers_loads_a_folder_that_we_have_replaced(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=2, n_embd=16, n_head=2, n_positions=8, vocab_size=64)
    GPT2LMHeadModel(config).save_pretrained(tmp_path, max_shard_size="8KB")
    others = [name for name in names_in(tmp_path) if not name.startswith("model")]

    def assert_loads(model):
        loaded, report = GPT2LMHeadModel.from_pretrained(tmp_path, output_loading_info=True)
        assert not report["missing_keys"] and not report["unexpected_keys"]
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)

    for size in ["8KB", "8KB", "1GB", "20KB"]:
        model = GPT2LMHeadModel(config)
        tlt.save(model.state_dict(), tmp_path, max_shard_size=size)
        assert_loads(model)
        files = ["model.safetensors"]
        if size != "1GB":
            files = [INDEX, *json.loads((tmp_path / INDEX).read_text())["weight_map"].values()]
        assert names_in(tmp_path) == sorted({*files, *others})

    # A save that is killed after its switch leaves an index of shards under hidden names.
    index = json.loads((tmp_path / INDEX).read_text())
    for shard in set(index["weight_map"].values()):
        (tmp_path / shard).rename(tmp_path / f".tensorlend-0-{shard}")
    index["weight_map"] = {key: f".tensorlend-0-{it}" for key, it in index["weight_map"].items()}
    (tmp_path / INDEX).write_text(json.dumps(index))
    assert_loads(model)
