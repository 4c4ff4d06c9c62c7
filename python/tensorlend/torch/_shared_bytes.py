"""How much of a model is in memory that other processes can have too."""

from itertools import chain

import torch

from .. import _native
from .._errors import UnsupportedError
from ._devices import can_lend
from ._sharing import _dense_parts
from ._state_format import reach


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
            span = reach(part.shape, part.stride()) * part.element_size()
            if part.is_cpu:
                on_host.append((part.data_ptr(), span))
            elif can_lend(part.device) and _native.find(part) is not None:
                on_devices[part.device, part.data_ptr(), part.nbytes] = span
    return _native.count_shared(on_host) + sum(on_devices.values())
