"""How much of a model is in memory that other processes can have too."""

from itertools import chain

import torch

from .. import _native
from .._errors import UnsupportedError
from ._devices import can_lend
from ._sharing import _dense_parts


def shared_bytes(model: torch.nn.Module) -> int:
    """Count the bytes of a model's parameters and buffers that are not this process's own copy.

    Lent memory counts, and so does a mapped file, less any page that a write has made private.
    Tied weights count once. The count does not say whether another process has the memory now.

        >>> model = torch.nn.Linear(4, 2)
        >>> tlt.shared_bytes(model), tlt.shared_bytes(tlt.share(model))
        (0, 40)
    """
    if not isinstance(model, torch.nn.Module):
        raise UnsupportedError(f"expected a module, not a {type(model).__name__}")
    on_host, on_devices = [], {}
    for tensor in chain(model.parameters(), model.buffers()):
        for part in _dense_parts(tensor.data):
            if part.is_cpu:
                on_host.append((part.data_ptr(), _span(part)))
            elif can_lend(part.device) and _native.find(part) is not None:
                on_devices[part.device, part.data_ptr(), part.nbytes] = _span(part)
    return _native.count_shared(on_host) + sum(on_devices.values())


def _span(tensor: torch.Tensor) -> int:
    """Count the bytes from the tensor's first element to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = sum((extent - 1) * stride for extent, stride in steps)
    return (last + 1) * tensor.element_size() if tensor.numel() else 0
