"""A message as rows of bytes that `torch.distributed` can carry, and back."""

import json

import torch

from ... import _native
from ..._native import Message, Tensor


def _landing(device: str, carrier: torch.device) -> str:
    """Where a tensor's bytes leave and arrive: on its own device, if the back end works there."""
    return device if device.partition(":")[0] == carrier.type else "cpu"


def _row(tensor: Tensor, device: str) -> torch.Tensor:
    """Give the tensor's bytes on `device`, which are a copy only if they must be."""
    row = _native.as_bytes(tensor) if tensor.device == device else None
    if row is None:
        return _row(_native.tensor(tensor, device=device), device)
    view: torch.Tensor = _native.to_torch(row)
    return view


def pack(message: Message, carrier: torch.device) -> tuple[bytearray, list[torch.Tensor]]:
    """Give a manifest, and a row for each tensor, tied ones once.

    The manifest is a line of JSON and then the payload, so reading it runs no code.
    """
    tensors, positions = _native.distinct([("", tensor) for tensor in message.tensors])
    layouts = [(it.shape, it.dtype, it.device, it.frozen) for it in tensors]
    head = json.dumps({"kind": message.kind, "layouts": layouts, "positions": positions})
    rows = [_row(it, _landing(it.device, carrier)) for it in tensors]
    return bytearray(f"{head}\n".encode()) + message.payload, rows


class Arrival:
    """Memory that can be lent, with room for the tensors of a manifest."""

    def __init__(self, manifest: bytearray, carrier: torch.device) -> None:
        head, _, self._payload = manifest.partition(b"\n")
        self._head = json.loads(head)
        self._tensors = [
            _native.empty(shape, dtype, _landing(device, carrier))
            for shape, dtype, device, _ in self._head["layouts"]
        ]
        self.rows = [_row(tensor, tensor.device) for tensor in self._tensors]

    def message(self) -> Message:
        """Give the message, once the rows have been filled."""
        self.rows.clear()
        tensors = self._tensors
        for at, (_, _, device, frozen) in enumerate(self._head["layouts"]):
            # Memory that torch has had writable cannot be frozen where it is.
            if frozen or tensors[at].device != device:
                tensors[at] = _native.tensor(tensors[at], device=device, frozen=frozen)
        placed = [tensors[at] for at in self._head["positions"]]
        return Message(self._payload, placed, kind=self._head["kind"])
