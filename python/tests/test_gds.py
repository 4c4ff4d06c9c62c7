"""`tensorlend.gds`, on host memory and on the stand-in for cuFile."""

import os
from pathlib import Path

import pytest
import torch

import tensorlend as tl
import tensorlend.torch as tlt
from cuda_support import Driver, ForeignBytes
from device_support import filled, isolated, serving
from tensorlend import gds

DATA = bytes(range(256)) * 64
CREATE = os.O_CREAT | os.O_RDWR


@pytest.fixture
def path(tmp_path):
    return tmp_path / "raw.bin"


def is_open(path):
    return any(each.resolve() == path.resolve() for each in Path("/proc/self/fd").iterdir())


@pytest.mark.parametrize("empty", [torch.empty, tlt.empty])
@isolated
def test_torchs_recipe_works_unchanged(path, empty):
    sources = [empty(1024).normal_(), empty(0), empty(7).normal_()]
    targets = [empty(len(each)) for each in sources]
    file = gds.GdsFile(str(path), CREATE)
    gds.gds_register_buffer(sources[0].untyped_storage())
    for number, tensor in enumerate(sources):
        assert file.save_storage(tensor.untyped_storage(), offset=4096 * number) == tensor.nbytes
    gds.gds_deregister_buffer(sources[0].untyped_storage())
    for number, tensor in enumerate(targets):
        file.load_storage(tensor.untyped_storage(), offset=4096 * number)
    assert all(map(torch.equal, sources, targets))
    assert file.last_transfer == tl.Transfer(path="host", nbytes=28, reason=None)
    assert path.read_bytes()[:4096] == sources[0].numpy().tobytes()
    assert is_open(path)
    del file
    assert not is_open(path)


@pytest.mark.needs("vulkan")
@isolated
def test_a_buffer_is_deregistered_after_it_has_moved_or_without_an_address():
    tensor, opaque = torch.zeros(1024), filled(DATA, "vulkan:0")
    storage = tensor.untyped_storage()
    gds.gds_register_buffer(storage)
    gds.gds_register_buffer(opaque)
    tlt.share(tensor)
    for each in storage, opaque:
        gds.gds_deregister_buffer(each)
        with pytest.raises(tl.InvalidError, match="not registered"):
            gds.gds_deregister_buffer(each)


@isolated
def test_misuse_is_named(path):
    with pytest.raises(FileNotFoundError, match=path.name):
        gds.GdsFile(path, os.O_RDONLY)
    path.write_bytes(DATA)
    file, tensor = gds.GdsFile(path, os.O_RDONLY), filled(DATA, "cpu")
    part = tl.view(tlt.as_tensor(tensor)[1:])
    for call, error, text in [
        (lambda: file.load_storage(tensor, 1), EOFError, path.name),
        (lambda: file.load_storage(tensor, -1), tl.InvalidError, "-1"),
        (lambda: file.load_storage(part), tl.InvalidError, "whole of its storage"),
        (lambda: file.load_storage(tl.tensor(tensor, frozen=True)), tl.InvalidError, "frozen"),
        (lambda: file.load_storage(torch.zeros(1)), tl.UnsupportedError, "not a Tensor"),
        (lambda: file.save_storage(tensor), OSError, path.name),
        (lambda: gds.gds_deregister_buffer(tensor), tl.InvalidError, "not registered"),
        (lambda: [gds.gds_register_buffer(tensor) for _ in "12"], tl.InvalidError, "already"),
        (file.register_handle, tl.InvalidError, "already"),
        (lambda: (file.deregister_handle(), file.load_storage(tensor)), tl.InvalidError, "not reg"),
    ]:
        with pytest.raises(error, match=text):
            call()
    file.register_handle()
    assert file.load_storage(tensor) == len(DATA)
    file.close()
    with pytest.raises(tl.InvalidError, match="closed"):
        file.load_storage(tensor)


@pytest.mark.parametrize(
    ("mode", "taken"),
    [("direct", "direct"), ("compat", "compatibility"), ("no-driver", "fallback")],
)
@isolated
def test_a_transfer_comes_after_the_stream_and_tells_its_path(cuda, path, mode, taken):
    os.environ["CUDA_SIM_CUFILE"] = mode
    assert gds.is_available() == (taken != "fallback")
    driver, source, target = Driver(), filled(DATA, "cuda:0"), filled(DATA, "cuda:0")
    gds.gds_register_buffer(source)
    source.record_stream(stream := driver.stream())
    driver.fill_slowly(source.data_ptr(), len(DATA), 9, stream)
    with gds.GdsFile(path, CREATE) as file:
        file.save_storage(source, 4096)
        file.load_storage(target, 4096)
        assert (file.last_transfer.path, file.last_transfer.nbytes) == (taken, len(DATA))
    gds.gds_deregister_buffer(source)
    assert target.tobytes() == path.read_bytes()[4096:] == b"\x09" * len(DATA)
    if taken == "fallback":
        with pytest.raises(tl.CopyRefusedError):
            gds.GdsFile(path, os.O_RDONLY, strict=True).load_storage(target)


@isolated
def test_checkpoints_take_the_direct_path_and_are_served_from_the_gpu(cuda, tmp_path):
    path = tmp_path / "model.safetensors"
    foreign = ForeignBytes(Driver(), 4096).fill_slowly(5)
    (saved,) = tl.save({"weight": filled(DATA, "cuda:0"), "foreign": foreign}, path, strict=True)
    loaded = tl.load(path, "cuda:1", strict=True)
    assert [saved.path, loaded.transfers[0].path] == ["direct", "direct"]
    assert (loaded["weight"].tobytes(), loaded["foreign"].tobytes()) == (DATA, b"\5" * 4096)
    with serving(path, "--device=cuda:0") as (socket, _):
        weight = tl.attach(socket, strict=True)["weight"]
    assert (weight.route, weight.frozen, weight.tobytes()) == ("cuda-vmm", True, DATA)
