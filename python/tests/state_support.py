"""What the tests of training checkpoints share."""

import collections
import json
import math
import struct

import numpy as np
import torch

import tensorlend as tl


def assert_same(ours, theirs):
    """Equal in type, order and every bit."""
    assert type(ours) is type(theirs), (ours, theirs)
    if isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
        assert_same(getattr(ours, "_metadata", None), getattr(theirs, "_metadata", None))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(ours, torch.Tensor):
        assert describe(ours) == describe(theirs)
    elif isinstance(ours, np.ndarray | np.generic | tl.Tensor):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert ours.tobytes() == theirs.tobytes()
    else:
        assert ours == theirs if type(ours) is int else repr(ours) == repr(theirs)


def describe(tensor):
    facts, tensor = (tensor.dtype, tensor.shape, tensor.requires_grad), tensor.detach()
    if tensor.is_sparse:
        return facts, tensor.is_coalesced(), describe(tensor._indices()), describe(tensor._values())
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).reshape(-1)
    return facts, flat.view(torch.uint8).numpy().tobytes()


def shares(first, second):
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def every_kind():
    """One of each value of the format's version 1. The fixture has it, so it must not change."""
    whole, model = torch.arange(6, dtype=torch.int16), collections.OrderedDict(w=torch.ones(2))
    model._metadata = {"": {"version": 1}}
    waves = torch.tensor([1 + 2j], dtype=torch.complex128)
    return {
        "scalars": [None, True, -3, -(2**70), 0.5, -0.0, math.inf, -math.inf, math.nan, 1 - 2j],
        "text": ('é"\\\0[{', b"\0\xff"),
        7: collections.Counter({30: 1, 4.5: 2}),
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda:1")],
        "model": model,
        "parameter": torch.nn.Parameter(torch.tensor(0.25)),
        "whole": whole,
        "view": whole.view(2, 3).t()[1:],
        "waves": [waves.conj(), waves.conj().imag],
        "sparse": torch.sparse_coo_tensor([[2, 0]], [1.0, 2.0], [3], check_invariants=True),
        "numpy": [np.arange(4, dtype="uint32").reshape(2, 2), np.array(["ab"]), np.float32(1.5)],
        "lent": tl.tensor(np.arange(3, dtype="uint8")),
    }


def read_file(path):
    """A safetensors file's header and data."""
    content = path.read_bytes()
    (length,) = struct.unpack_from("<Q", content)
    return json.loads(content[8 : 8 + length]), content[8 + length :]


def write_file(path, header, data):
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path
