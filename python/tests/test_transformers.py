"""Served weights in transformers models, against `from_pretrained`."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

import tensorlend as tl
import tensorlend.torch as tlt

pytestmark = pytest.mark.newest

MODELS = {
    "distilbert/distilgpt2": "AutoModelForCausalLM",
    "sentence-transformers/all-MiniLM-L6-v2": "AutoModel",
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
}
IDS = torch.tensor([[101, 7, 2023, 42]])


def has_transformers():
    return "transformers" in sys.modules


@pytest.fixture(scope="module")
def in_worker():
    """Calls functions in one other process, because importing transformers takes long."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as worker:
        assert not worker.submit(has_transformers).result(), "tensorlend.torch imported it"
        yield lambda *call: worker.submit(*call).result()


@torch.no_grad()
def output(model):
    decoder = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    return model(IDS, **decoder)[0]


def ties(model):
    names = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    return sorted(names.values())


def assert_same_and_shared(model, expected):
    assert type(model) is type(expected) and ties(model) == ties(expected)
    # The file's tensors are less aligned than ours, which can change the order of a sum.
    torch.testing.assert_close(output(model), output(expected), rtol=1e-5, atol=1e-4)
    assert all(map(torch.equal, model.parameters(), expected.parameters()))
    assert tlt.shared_bytes(model) >= sum(it.nbytes for it in model.parameters())


def check_real_model(name, auto_class, socket):
    import transformers
    from huggingface_hub import hf_hub_download

    auto_class = getattr(transformers, auto_class)
    expected = auto_class.from_pretrained(name)
    with tl.serve(hf_hub_download(name, "model.safetensors"), socket):
        attached, weights = tlt.attach_model(socket, name, strict=True), tlt.attach(socket)
    assert_same_and_shared(attached, expected)
    # The manual says that `from_pretrained` maps the file.
    assert tlt.shared_bytes(expected) >= sum(it.nbytes for it in expected.parameters())
    if expected.can_generate():
        assert torch.equal(*(it.generate(IDS, max_new_tokens=3) for it in (attached, expected)))

    with torch.device("meta"):
        model = auto_class.from_config(expected.config).eval()
    if "MiniLM" in name:
        with pytest.raises(tl.InvalidError, match=r"still on meta: embeddings\.token_type_ids"):
            tlt.assign(model, weights)
        assert all(it.is_meta for it in model.parameters())
        model = auto_class.from_config(expected.config).eval()
    tlt.assign(model, weights)
    assert_same_and_shared(model, expected)


@pytest.mark.needs("models")
@pytest.mark.parametrize("name", MODELS)
def test_a_real_model_gives_the_outputs_of_from_pretrained_or_names_a_gap(
    name, in_worker, tmp_path
):
    in_worker(check_real_model, name, MODELS[name], tmp_path / "socket")


def check_small_models(folder):
    import transformers

    socket, sizes = Path(folder, "socket"), {"hidden_size": 16, "intermediate_size": 16}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    source = transformers.LlamaForCausalLM(config)
    source.generation_config.max_new_tokens = 7
    source.save_pretrained(folder)

    # The rotary frequencies are not saved, and the configuration names another dtype.
    with tl.serve(folder, socket, dtype="bfloat16"):
        model = tlt.attach_model(socket, Path(folder), strict=True)
        base = tlt.attach_model(socket, config, transformers.AutoModel, strict=True)
        assert_same_and_shared(model, type(source).from_pretrained(folder, dtype="bfloat16"))
        assert model.generation_config.max_new_tokens == 7 and not model.training
        above, name = os.path.split(folder)
        nested = tlt.attach_model(socket, above, subfolder=name)
        assert type(nested) is type(source) and nested.generation_config.max_new_tokens == 7
        assert type(base) is transformers.LlamaModel
        with pytest.warns(tl.CopyWarning, match="converted"):
            tlt.attach_model(socket, folder, dtype=torch.float32)
        with pytest.raises(tl.InvalidError, match="pass a model_class"):
            tlt.attach_model(socket, transformers.LlamaConfig())
        assert tlt.assign(base, tlt.attach(socket)) == ["lm_head.weight"]
    tlt.assign(model, base.state_dict() | {"lm_head.weight": model.lm_head.weight})
    assert model.model.norm.weight.data_ptr() == base.norm.weight.data_ptr()

    weights = source.state_dict() | {"lm_head.weight": torch.ones(3)}
    del weights["model.norm.weight"]
    text = r"lm_head.weight of shape \[32000, 16\], model.norm.weight"
    with tl.serve(weights, socket), pytest.raises(tl.InvalidError, match=text):
        tlt.attach_model(socket, folder)


def test_attach_model_follows_the_servers_dtype_and_reports_copies_and_gaps(in_worker, tmp_path):
    in_worker(check_small_models, str(tmp_path))
