"""GPT-2 and MiniLM, bit for bit against the safetensors package."""

import os
from pathlib import Path

import pytest

import needs
import tensorlend as tl
from cuda_support import stand_in
from device_support import in_new_interpreter

pytestmark = pytest.mark.newest

MODELS = {"gpt2": "openai-community/gpt2", "minilm": "sentence-transformers/all-MiniLM-L6-v2"}


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    from huggingface_hub import hf_hub_download

    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    kept = cache / f"tensorlend/models/{request.param}.safetensors"
    if kept.exists():
        return str(kept)
    needs.require("models")
    return hf_hub_download(MODELS[request.param], "model.safetensors")


def load_and_save(model, device, path, copy):
    from safetensors import safe_open

    loaded = tl.load(model, device=device)
    assert [transfer.path for transfer in loaded.transfers] == [path]
    tl.save(loaded, copy, loaded.metadata)
    with safe_open(model, "numpy") as theirs, safe_open(copy, "numpy") as ours:
        assert sorted(loaded) == sorted(theirs.keys()) == sorted(ours.keys())
        assert loaded.metadata == theirs.metadata() == ours.metadata()
        for name, tensor in loaded.items():
            expected, saved = theirs.get_tensor(name), ours.get_tensor(name)
            assert tensor.device == device
            assert tensor.dtype == expected.dtype.name == saved.dtype.name, name
            assert tensor.shape == expected.shape == saved.shape, name
            assert tensor.tobytes() == expected.tobytes() == saved.tobytes(), name


@pytest.mark.parametrize(
    ("device", "path"),
    [("cpu", "host"), ("vulkan:0", "fallback"), ("cuda:0", "direct"), ("cuda:0", "fallback")],
)
def test_a_real_model_loads_and_saves_bit_for_bit(model, device, path, tmp_path):
    environment = {}
    if device == "cuda:0":
        environment = stand_in() | {"CUDA_SIM_CUFILE": path.replace("fallback", "no-driver")}
    copy = tmp_path / "copy.safetensors"
    try:
        in_new_interpreter(load_and_save, model, device, path, str(copy), **environment)
    finally:
        copy.unlink(missing_ok=True)
