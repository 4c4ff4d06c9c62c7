"""Turns a training state into a structure in JSON and the tensors that it names."""

import collections
import json
import math
import reprlib
import sys
from typing import Any, NoReturn

import torch

from .._checkpoints import Checkpoint
from .._errors import LimitError, UnsupportedError
from .._native import Tensor
from . import _state_format as spec
from ._devices import can_lend
from ._state_entries import NAMED_DTYPES, Entries, Record, exceeds_storage

# The keys and positions that lead to a value.
Place = tuple[object, ...]

_DICTS: dict[type, str] = {
    dict: "dict",
    Checkpoint: "dict",
    collections.OrderedDict: "OrderedDict",
    collections.Counter: "Counter",
}
_TUPLES: dict[type, str] = {tuple: "tuple", torch.Size: "Size"}


def encode(state: object) -> tuple[dict[str, Any], dict[str, str]]:
    """Give the tensors and the metadata of the state's file. It copies only `bytes` and arrays."""
    encoder = _Encoder()
    root = encoder.encode(state, ())
    encoder.entries.place_torch()
    structure = json.dumps(root, separators=(",", ":"), check_circular=False)
    if fault := spec.broken_limit(structure):
        _over_limit(fault)
    sources = encoder.entries.sources
    for name, source in sources.items():
        if isinstance(source, torch.Tensor) and not can_lend(source.device):
            sources[name] = source.cpu()
    return sources, {"format": "pt", spec.VERSION_KEY: spec.VERSION, spec.STRUCTURE_KEY: structure}


def _over_limit(fault: str) -> NoReturn:
    hint = "does it contain itself?" if fault == spec.TOO_DEEP else "put long lists in tensors"
    raise LimitError(f"cannot save the state: {fault}; {hint}")


def _refuse(place: Place, what: str) -> NoReturn:
    where = "".join(f"[{key!r:.200}]" for key in place)
    raise UnsupportedError(f"cannot save state{where}: {what}")


def _type_name(value: object) -> str:
    kind = type(value)
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


def _name(place: Place) -> str:
    # `str` refuses an integer of thousands of digits.
    parts = (hex(it) if isinstance(it, int) and abs(it) >> 64 else str(it) for it in place)
    return ".".join(parts) or "state"


def _float(number: float) -> object:
    return number if math.isfinite(number) else {"type": "float", "value": repr(number)}


class _Encoder:
    def __init__(self) -> None:
        self.entries = Entries()
        self._values = self._characters = 0
        # A program that has an array has imported NumPy.
        self._numpy = sys.modules.get("numpy")

    def encode(self, value: Any, place: Place) -> object:
        if len(place) > spec.MAX_DEPTH:
            _over_limit(spec.TOO_DEEP)
        kind = type(value)
        if value is None or kind is bool:
            return value
        if kind is int:
            is_short = value.bit_length() < 64
            return value if is_short else {"type": "int", "hex": self._text(f"{value:x}")}
        if kind is float:
            return _float(value)
        if kind is str:
            return self._text(value)
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            return self._torch_tensor(value, place)
        if kind in _DICTS:
            return self._dict(value, place)
        if kind is list or kind in _TUPLES:
            self._count(len(value))
            items = [self.encode(item, (*place, at)) for at, item in enumerate(value)]
            return items if kind is list else {"type": _TUPLES[kind], "items": items}
        return self._rare(value, place)

    def _text(self, text: str) -> str:
        self._characters += len(text)
        if self._characters > spec.MAX_BYTES:
            _over_limit(spec.TOO_LONG)
        return text

    def _count(self, values: int) -> None:
        self._values += values
        if self._values > spec.MAX_VALUES:
            _over_limit(spec.TOO_MANY)

    def _dict(self, value: dict[Any, Any], place: Place) -> Record:
        self._count(2 * len(value))
        items: list[object] = []
        record: Record = {"type": _DICTS[type(value)], "items": items}
        for key, item in value.items():
            if not isinstance(key, str | int) and not spec.is_milestone(value, key):
                what = f"the key {reprlib.repr(key)} is a {_type_name(key)}"
                _refuse(place, f"{what}, and keys must be strings or integers")
            items += self.encode(key, (*place, key)), self.encode(item, (*place, key))
        # A module's `state_dict` keeps the versions of its parts here.
        if type(value) is collections.OrderedDict and "_metadata" in vars(value):
            record["metadata"] = self.encode(vars(value)["_metadata"], (*place, "_metadata"))
        return record

    def _torch_tensor(self, tensor: torch.Tensor, place: Place) -> Record:
        if tensor.is_nested or tensor.is_quantized or tensor.is_meta:
            kind = "nested" if tensor.is_nested else "meta" if tensor.is_meta else "quantized"
            _refuse(place, f"a {kind} tensor is not supported")
        record: Record = {"type": "tensor"}
        if tensor.layout is torch.strided:
            # FSDP leaves such tensors. torch would grow the storage, or read past its end.
            if exceeds_storage(tensor):
                _refuse(place, "the tensor's storage has been freed or shrunk")
            self.entries.add_torch(_name(place), tensor, record)
        elif tensor.layout is torch.sparse_coo:
            # This is the momentum that SGD keeps for a sparse embedding.
            plain = tensor.detach()
            record = {
                "type": "sparse_coo",
                "shape": list(tensor.shape),
                "indices": self._torch_tensor(plain._indices(), (*place, "indices")),
                "values": self._torch_tensor(plain._values(), (*place, "values")),
                "coalesced": tensor.is_coalesced(),
            }
        else:
            _refuse(place, f"a tensor of layout {tensor.layout} is not supported")
        if tensor.requires_grad:
            record["requires_grad"] = True
        if type(tensor) is torch.nn.Parameter:
            record["parameter"] = True
        return record

    def _rare(self, value: Any, place: Place) -> Record:
        kind, numpy = type(value), self._numpy
        if kind is complex:
            return {"type": "complex", "real": _float(value.real), "imag": _float(value.imag)}
        if kind is torch.dtype:
            return {"type": "dtype", "name": spec.name_of(value)}
        if kind is torch.device:
            return {"type": "device", "name": str(value)}
        if kind is bytes:
            empty = torch.empty(0, dtype=torch.uint8, device="cpu")
            raw = torch.frombuffer(bytearray(value), dtype=torch.uint8) if value else empty
            return {"type": "bytes", "entry": self.entries.add(_name(place), raw, value)}
        if kind is Tensor:
            if value.dtype not in NAMED_DTYPES:
                _refuse(place, f"a tensorlend.Tensor of {value.dtype} is not supported")
            return {"type": "lent", "entry": self.entries.add_ours(_name(place), value)}
        if numpy and (kind is numpy.ndarray or isinstance(value, numpy.generic)):
            return self._array(numpy, value, place)
        hint = "; save its state_dict()" if hasattr(value, "state_dict") else ""
        _refuse(place, f"a {_type_name(value)} is not supported{hint}")

    def _array(self, numpy: Any, value: Any, place: Place) -> Record:
        array = numpy.asarray(value)
        dtype = array.dtype
        if dtype.kind not in spec.NUMPY_KINDS or dtype.isbuiltin == 2:
            _refuse(place, f"NumPy data of dtype {dtype} is not supported")
        if value is not array:
            # A history of losses would otherwise put thousands of tensors in the file.
            digits = self._text(array.tobytes().hex())
            return {"type": "numpy_scalar", "dtype": dtype.str, "hex": digits}
        stored = array if array.flags.c_contiguous and array.flags.aligned else array.copy()
        if not (dtype.isnative and dtype.name in NAMED_DTYPES):
            stored = stored.reshape(-1).view(numpy.uint8)
        entry = self.entries.add(_name(place), stored, id(array))
        return {"type": "ndarray", "entry": entry, "dtype": dtype.str, "shape": list(array.shape)}
