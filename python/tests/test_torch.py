"""torch tensors over connections, and `tensorlend.torch`."""

import copy
import io
import json
import os
import struct
import subprocess
import sys

import numpy as np
import pytest
import torch

import needs
import tensorlend as tl
import tensorlend.torch as tlt
from support import MIB, TIMEOUT, python, run_in_child

# Those that torch and safetensors share, with safetensors' names.
SAFETENSORS_NAMES = {
    **{"bool": "BOOL", "uint8": "U8", "int8": "I8", "uint16": "U16", "int16": "I16"},
    **{"uint32": "U32", "int32": "I32", "uint64": "U64", "int64": "I64", "float16": "F16"},
    **{"bfloat16": "BF16", "float32": "F32", "float64": "F64", "complex64": "C64"},
    **{"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "float8_e8m0fnu": "F8_E8M0"},
    **{"float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2fnuz": "F8_E5M2FNUZ"},
    "float4_e2m1fn_x2": "F4",
}
DTYPES = {
    getattr(torch, name): st for name, st in SAFETENSORS_NAMES.items() if hasattr(torch, name)
}


def patterned(dtype):
    values = torch.arange(24 * dtype.itemsize, dtype=torch.uint8).reshape(3, -1)
    return (values % 2 if dtype is torch.bool else values).view(dtype)


def assert_same_bits(received, expected):
    assert (received.dtype, received.shape) == (expected.dtype, expected.shape)
    assert torch.equal(received.view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.parametrize("dtype", [*DTYPES, torch.complex128], ids=str)
def test_every_dtype_is_copied_and_lent_bit_for_bit(pipe, dtype):
    here, there = pipe
    private, lent = patterned(dtype), tlt.empty(3, 8, dtype=dtype)
    assert len(here.send([private, lent[1:]]).copies) == 1
    copied, shared = there.recv()
    lent.view(torch.uint8).copy_(private.view(torch.uint8))
    assert_same_bits(copied, private)
    assert_same_bits(shared, private[1:])


@pytest.mark.newest
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_goes_through_dlpack(dtype):
    assert_same_bits(torch.from_dlpack(tl.tensor(patterned(dtype))), patterned(dtype))


def test_a_checkpoint_of_every_dtype_loads_into_lent_memory(tmp_path):
    header, data = {}, b""
    for dtype, name in DTYPES.items():
        raw = patterned(dtype).view(torch.uint8).numpy().tobytes()
        offsets = [len(data), len(data := data + raw)]
        header[name] = {"dtype": name, "shape": [3, 8 << (name == "F4")], "data_offsets": offsets}
    text = json.dumps(header).encode()
    path = tmp_path / "all.safetensors"
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    loaded = tlt.load(path)
    for dtype, name in DTYPES.items():
        assert_same_bits(loaded[name], patterned(dtype))
        assert tlt.is_lent(loaded[name])
    assert tl.load(path, device="cpu", frozen=True)["BF16"].frozen

    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(tl.CheckpointFormatError, match=path.name):
        tlt.load(path)
    with pytest.raises(FileNotFoundError, match="missing"):
        tl.load(tmp_path / "missing")


def test_empty_takes_torchs_arguments():
    assert tlt.empty(2, 3).shape == tlt.empty((2, 3)).shape == tlt.empty([2, 3]).shape == (2, 3)
    assert (tlt.empty(()).dim(), tlt.empty(0, 2).shape) == (0, (0, 2))
    pool = tl.Pool()
    tensor = tlt.empty(4, device=torch.device("cpu"), requires_grad=True, pool=pool)
    assert tensor.dtype is torch.float32 and tensor.requires_grad and tensor.is_leaf
    assert tensor.is_shared() and pool.stats()["live_storages"] == 1
    del tensor
    assert pool.stats()["live_storages"] == 0


def test_views_and_autograd_flags_survive(pipe):
    here, there = pipe
    base = tlt.empty(4, 6).normal_()
    frozen_parameter = torch.nn.Parameter(torch.ones(2), requires_grad=False)
    others = [torch.nn.Parameter(torch.ones(2)), frozen_parameter, torch.ones(2).requires_grad_()]
    here.send([base[1:, ::2].t(), *others])
    view, *received = there.recv()
    assert (view.stride(), view.storage_offset()) == ((2, 6), 6)
    assert torch.equal(view, base[1:, ::2].t())
    flags = [[(type(t), t.requires_grad) for t in tensors] for tensors in (received, others)]
    assert flags[0] == flags[1]


def test_lazy_conjugation_and_negation_are_applied(pipe):
    here, there = pipe
    lent = tlt.share(torch.tensor([1 + 2j]))
    here.send([lent.conj(), lent.conj().imag])
    assert [tensor.item() for tensor in there.recv()] == [1 - 2j, -2]


def test_a_small_slice_of_a_large_private_tensor_copies_only_itself():
    pool = tl.Pool()
    here, there = tl.pipe(pool=pool)
    large = torch.arange(16 * MIB, dtype=torch.float32)
    (copy,) = here.send(large[100:104]).copies
    received = there.recv()
    assert copy.nbytes == received.untyped_storage().nbytes() == 16
    assert received.tolist() == [100, 101, 102, 103] and pool.stats()["reserved_bytes"] < 16 * MIB
    assert not tlt.is_lent(large)


class Subclass(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: torch.ones(2, device="meta"), "meta"),
        (lambda: torch.ones(2, dtype=torch.complex32), "complex32"),
        (lambda: torch.eye(2).to_sparse(), "sparse_coo"),
        (lambda: torch.nested.nested_tensor([torch.ones(1)]), "nested"),
        (lambda: torch.ones(2, requires_grad=True) * 2, "non-leaf"),
        (lambda: torch.ones(2).as_subclass(Subclass), "Subclass"),
        (lambda: torch.nn.Linear(1, 1), "Linear"),
    ],
)
def test_an_unsupported_tensor_is_named_and_the_connection_goes_on(pipe, make, named):
    here, there = pipe
    with pytest.raises(tl.UnsupportedError, match=named):
        here.send(make())
    here.send(torch.ones(1))
    assert there.recv().tolist() == [1]


def test_frozen_memory_reaches_torch_as_a_reported_copy_or_a_named_alias():
    frozen = tl.tensor(torch.ones(3), frozen=True)
    for convert in (tlt.as_tensor, torch.from_dlpack):
        with pytest.warns(tl.CopyWarning):
            convert(frozen).zero_()
    alias = tlt.as_tensor(frozen, alias=True)
    assert alias.data_ptr() == frozen.data_ptr() and alias.tolist() == [1, 1, 1]


def add_one_to_everything(connection):
    with torch.no_grad():
        for tensor in connection.recv().values():
            tensor += 1


def test_a_shared_module_keeps_its_parameters_and_is_lent(pipe):
    here, there = pipe
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)
    )
    model[2].weight = model[0].weight
    before, parameters = copy.deepcopy(model.state_dict()), list(model.parameters())
    assert tlt.share(model) is model
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    address = model[0].weight.data_ptr()
    assert tlt.share(model.share_memory())[2].weight.data_ptr() == address
    assert here.send(dict(model.named_parameters()) | dict(model.named_buffers())).copies == ()
    run_in_child(add_one_to_everything, there)
    assert all(torch.equal(after, before[name] + 1) for name, after in model.state_dict().items())
    model(torch.ones(2, 4)).sum().backward()


def test_sharing_a_view_moves_its_base_and_leaves_no_array_dangling():
    base = torch.ones(MIB)
    array, view = base.numpy(), base[2:4]
    tlt.share(view).fill_(5)
    assert tlt.is_lent(base) and base[:5].tolist() == [1, 1, 5, 5, 1]
    assert array.sum() == MIB


def test_lent_tensors_can_be_saved_and_copied():
    tensor, stream = tlt.empty(4).fill_(2), io.BytesIO()
    torch.save(tensor, stream)
    stream.seek(0)
    for other in (torch.load(stream, weights_only=True), copy.deepcopy(tensor)):
        assert torch.equal(other, tensor) and not other.is_shared() and not tlt.is_lent(other)


def double_in_another_interpreter(tmp_path, command):
    tensor = tlt.empty(4, dtype=torch.bfloat16).fill_(3)
    with tl.listen(tmp_path / "socket") as listener, subprocess.Popen(command) as peer:
        connection = listener.accept(TIMEOUT)
        connection.send([tensor, np.ones(2)])
        reply = connection.recv(TIMEOUT)
    assert peer.returncode == 0 and tensor.tolist() == [6] * 4
    return reply


def test_the_peer_may_have_neither_torch_nor_numpy(tmp_path):
    source = """
        import sys
        sys.modules.update(torch=None, numpy=None)
        import tensorlend as tl
        connection = tl.connect(sys.argv[1])
        tensor, array = connection.recv()
        tensor.write(bytes.fromhex("c040") * 4)
        connection.send([type(tensor).__name__, tensor.dtype, type(array).__name__])
    """
    reply = double_in_another_interpreter(tmp_path, python(source, tmp_path / "socket"))
    assert reply == ["Tensor", "bfloat16", "Tensor"]


@pytest.mark.newest
def test_the_peer_may_have_another_release_of_torch(tmp_path):
    other = os.environ.get("TENSORLEND_TEST_OLDEST_PYTHON")
    if other in (None, sys.executable):
        pytest.skip(needs.OLDEST_TORCH)
    source = """
        import sys, torch, tensorlend as tl
        connection = tl.connect(sys.argv[1])
        connection.recv()[0].mul_(2)
        connection.send([str(torch.__version__), torch.ones(2).to(torch.float8_e5m2)])
    """
    command = [other, *python(source, tmp_path / "socket")[1:]]
    version, ones = double_in_another_interpreter(tmp_path, command)
    assert version != torch.__version__
    assert ones.dtype is torch.float8_e5m2 and ones.float().tolist() == [1, 1]
