"""Decides which tensors a state's file has, so that what shares a storage is stored once."""

from typing import Any

import torch

from .._native import Tensor
from ._state_format import name_of, reach

Record = dict[str, Any]

# The dtypes that safetensors has, by the names that torch, NumPy and this package share.
NAMED_DTYPES = {
    *("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "float8_e8m0fnu"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"),
}
_LONGEST_NAME = 256


def span_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Give the first byte of the tensor in its storage, and the one after its last."""
    start = int(tensor.storage_offset())
    size = tensor.element_size()
    return start * size, (start + reach(tensor.shape, tensor.stride())) * size


def exceeds_storage(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 0 and span_of(tensor)[1] > tensor.untyped_storage().nbytes()


def _is_storable(tensor: torch.Tensor) -> bool:
    return name_of(tensor.dtype) in NAMED_DTYPES and not (tensor.is_conj() or tensor.is_neg())


def layout_of(tensor: torch.Tensor) -> tuple[object, ...]:
    """Give all that decides which values a view finds in its storage."""
    signs = tensor.is_conj(), tensor.is_neg()
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), signs


def _view(tensor: torch.Tensor, start: int) -> Record:
    """Describe the tensor as a view of its storage's bytes from `start` on."""
    view: Record = {
        "dtype": name_of(tensor.dtype),
        "shape": list(tensor.shape),
        "strides": list(tensor.stride()),
        "offset": tensor.storage_offset() - start // tensor.element_size(),
    }
    signs = {"conj": tensor.is_conj(), "neg": tensor.is_neg()}
    return view | {sign: True for sign, is_set in signs.items() if is_set}


class Entries:
    """The tensors of the file, by name. Each is a view of the state's own memory."""

    def __init__(self) -> None:
        self.sources: dict[str, Any] = {}
        self._uses = {"__metadata__": 1}
        self._by_identity: dict[object, str] = {}
        self._by_storage: dict[object, list[tuple[str, torch.Tensor, Record]]] = {}

    def add(self, name: str, source: object, identity: object = None) -> str:
        """Store `source` unless something with its `identity` is stored, and give its name."""
        if identity in self._by_identity:
            return self._by_identity[identity]
        wanted = name = name[:_LONGEST_NAME].encode(errors="backslashreplace").decode()
        while name in self._uses:
            self._uses[wanted] += 1
            name = f"{wanted}#{self._uses[wanted]}"
        self.sources[name], self._uses[name] = source, 1
        if identity is not None:
            self._by_identity[identity] = name
        return name

    def add_ours(self, name: str, tensor: Tensor) -> str:
        layout = tensor.dtype, tensor.shape, tensor.strides
        return self.add(name, tensor, (tensor.device, tensor.data_ptr(), layout))

    def add_torch(self, name: str, tensor: torch.Tensor, record: Record) -> None:
        """Have `place_torch` say in `record` where the tensor is."""
        storage = tensor.untyped_storage()._cdata if tensor.numel() else object()
        self._by_storage.setdefault(storage, []).append((name, tensor, record))

    def place_torch(self) -> None:
        for sharers in self._by_storage.values():
            self._place(sharers)

    def _place(self, sharers: list[tuple[str, torch.Tensor, Record]]) -> None:
        name, first, _ = sharers[0]
        is_one_view = all(layout_of(tensor) == layout_of(first) for _, tensor, _ in sharers[1:])
        # A view with gaps is stored without them, and one without keeps its strides.
        has_gaps = first.numel() < reach(first.shape, first.stride())
        if is_one_view and _is_storable(first) and (first.is_contiguous() or has_gaps):
            entry = self.add(name, first)
            for *_, record in sharers:
                record["entry"] = entry
            return
        spans = [span_of(tensor) for _, tensor, _ in sharers]
        start, end = min(start for start, _ in spans), max(end for _, end in spans)
        start -= start % max(tensor.element_size() for _, tensor, _ in sharers)
        for (own_name, whole, _), span in zip(sharers, spans, strict=True):
            if span == (start, end) and whole.is_contiguous() and _is_storable(whole):
                entry, layout = self.add(own_name, whole), layout_of(whole)
                break
        else:
            raw = torch.empty(0, dtype=torch.uint8, device=first.device)
            if end > start:
                raw.set_(first.untyped_storage(), start, (end - start,), (1,))
            entry, layout = self.add(f"{name}#storage", raw), ()
        for _, tensor, record in sharers:
            record["entry"] = entry
            if layout_of(tensor) != layout:
                record["view"] = _view(tensor, start)
