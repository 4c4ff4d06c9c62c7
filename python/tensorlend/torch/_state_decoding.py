"""Rebuilds a training state from a file's structure and tensors. It runs no code from the file."""

import collections
import importlib
import json
import math
import re
import reprlib
from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

import torch

from .. import _native
from .._errors import CheckpointFormatError, Error
from .._native import Tensor
from . import _state_format as spec
from ._aliases import bytes_of, with_signs
from ._state_entries import Record

Field = TypeVar("Field")

_DICTS: dict[str, type[dict[Any, Any]]] = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "Counter": collections.Counter,
}
_NUMPY_DTYPE = re.compile(
    rf"[<>|][{spec.NUMPY_KINDS}][0-9]{{1,9}}(\[[0-9]{{0,9}}[A-Za-z]{{1,2}}\])?"
)
_MAX_RANK = 64
_MAX_VIEW_BYTES = 1 << 60


def decode(path: object, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> Any:
    """Give the state, over the memory of `tensors`. `path` is for messages."""
    if (version := metadata.get(spec.VERSION_KEY)) != spec.VERSION:
        raise CheckpointFormatError(
            f"{path} has a state of version {reprlib.repr(version)}, and this release reads "
            f"version {spec.VERSION}; upgrade tensorlend"
        )
    try:
        structure = metadata[spec.STRUCTURE_KEY]
        if fault := spec.broken_limit(structure):
            raise ValueError(fault)
        return _Decoder(tensors).decode(json.loads(structure, parse_int=_parse_int), 0)
    except Error:
        raise
    # torch and NumPy refuse some descriptions themselves, each with an error of its choice.
    except (ValueError, TypeError, RuntimeError, OverflowError, IndexError, SystemError) as error:
        reason = str(error).partition("\n")[0]
        raise CheckpointFormatError(f"{path} has a malformed state: {reason:.300}") from None


def _parse_int(digits: str) -> int:
    # Converting a long decimal takes quadratic time.
    if len(digits) > 20:
        raise ValueError("it has a decimal integer of over 64 bits")
    return int(digits)


def _wrong(what: str, value: object) -> NoReturn:
    raise ValueError(f"{what} {reprlib.repr(value)}")


def _field(record: Record, name: str, kind: type[Field], default: Field | None = None) -> Field:
    value = record.get(name, default)
    if type(value) is not kind:
        _wrong(f"the field {name!r} must be a {kind.__name__}, and is", value)
    return value


def _sizes(record: Record, name: str) -> list[int]:
    sizes = _field(record, name, list)
    if len(sizes) > _MAX_RANK or not all(type(it) is int and 0 <= it < 1 << 63 for it in sizes):
        _wrong(f"a tensor has the {name}", sizes)
    return sizes


def _dtype(name: str) -> torch.dtype:
    if name not in spec.DTYPES:
        _wrong(f"torch {torch.__version__} lacks the dtype", name)
    return spec.DTYPES[name]


def _float(node: object) -> float:
    if type(node) is dict and node.get("value") in ("inf", "-inf", "nan"):
        return float(node["value"])
    if type(node) is not float:
        _wrong("it has a float that is", node)
    return node


def _view(whole: torch.Tensor, view: Record) -> torch.Tensor:
    dtype, offset = _dtype(_field(view, "dtype", str)), _field(view, "offset", int)
    shape, strides = _sizes(view, "shape"), _sizes(view, "strides")
    if spec.name_of(dtype).startswith("q") or len(shape) != len(strides) or offset < 0:
        _wrong("a tensor has the view", view)
    # A view that is empty, or repeats its elements, has a size that its entry does not bound.
    if math.prod(filter(None, shape)) * dtype.itemsize >= _MAX_VIEW_BYTES:
        _wrong("a tensor has the shape", shape)
    if (offset + spec.reach(shape, strides)) * dtype.itemsize > whole.nbytes:
        _wrong(f"an entry of {whole.nbytes} bytes is too short for the view", view)
    tensor = torch.empty(0, dtype=dtype, device=whole.device)
    tensor.set_(whole.untyped_storage(), offset, shape, strides)
    is_conj = _field(view, "conj", bool, False) and dtype.is_complex
    return with_signs(tensor, is_conj, _field(view, "neg", bool, False))


def _with_flags(tensor: torch.Tensor, record: Record) -> torch.Tensor:
    requires_grad = _field(record, "requires_grad", bool, False)
    if _field(record, "parameter", bool, False):
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


class _Decoder:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        # An entry is copied at most once, however often the structure names it.
        self._on_host: dict[str, torch.Tensor] = {}
        self._bytes: dict[str, bytes] = {}

    def decode(self, node: Any, depth: int) -> Any:
        if depth > spec.MAX_DEPTH:
            raise ValueError(spec.TOO_DEEP)
        if type(node) is list:
            return [self.decode(item, depth + 1) for item in node]
        if type(node) is not dict:
            return node
        match kind := _field(node, "type", str):
            case "tensor":
                return _with_flags(self._dense(node), node)
            case "dict" | "OrderedDict" | "Counter":
                return self._dict(_DICTS[kind](), node, depth)
            case "tuple":
                return tuple(self.decode(_field(node, "items", list), depth))
            case "Size":
                return torch.Size(_field(node, "items", list))
            case "int":
                return int(_field(node, "hex", str), 16)
            case "float":
                return _float(node)
            case "complex":
                return complex(_float(node.get("real")), _float(node.get("imag")))
            case "dtype":
                return _dtype(_field(node, "name", str))
            case "device":
                return torch.device(_field(node, "name", str))
            case "bytes":
                if (name := self._name(node)) not in self._bytes:
                    self._bytes[name] = self._tensors[name].tobytes()
                return self._bytes[name]
            case "lent":
                return self._tensors[self._name(node)]
            case "ndarray" | "numpy_scalar":
                return self._numpy(kind, node)
            case "sparse_coo":
                return _with_flags(self._sparse(node), node)
        _wrong("it has a value of the unknown type", kind)

    def _dict(self, result: Any, record: Record, depth: int) -> Any:
        items = self.decode(_field(record, "items", list), depth)
        if len(items) % 2:
            raise ValueError("a dict has a key without a value")
        for key, value in zip(items[::2], items[1::2], strict=True):
            if not (isinstance(key, str | int) or spec.is_milestone(result, key)) or key in result:
                _wrong("a dict has the repeated or unsuitable key", key)
            result[key] = value
        if "metadata" in record and type(result) is collections.OrderedDict:
            vars(result)["_metadata"] = self.decode(record["metadata"], depth + 1)
        return result

    def _name(self, record: Record) -> str:
        if (name := _field(record, "entry", str)) not in self._tensors:
            _wrong("the file lacks the tensor", name)
        return name

    def _dense(self, record: Record) -> torch.Tensor:
        whole: torch.Tensor = _native.to_torch(self._tensors[self._name(record)])
        return _view(whole, _field(record, "view", dict)) if "view" in record else whole

    def _sparse(self, record: Record) -> torch.Tensor:
        indices, values = (self._dense(_field(record, it, dict)) for it in ("indices", "values"))
        # Checking the indices visits each, and a stride of zero could make them countless.
        if indices.dtype != torch.int64 or indices.nbytes > indices.untyped_storage().nbytes():
            _wrong("a sparse tensor has the indices", record["indices"])
        shape, is_coalesced = _sizes(record, "shape"), _field(record, "coalesced", bool)
        return torch.sparse_coo_tensor(
            indices, values, shape, check_invariants=True, is_coalesced=is_coalesced
        )

    def _numpy(self, kind: str, record: Record) -> Any:
        numpy = importlib.import_module("numpy")
        if not _NUMPY_DTYPE.fullmatch(dtype := _field(record, "dtype", str)):
            _wrong("it has NumPy data of the dtype", dtype)
        if kind == "numpy_scalar":
            raw = bytes.fromhex(_field(record, "hex", str))
            return numpy.frombuffer(raw, dtype).reshape(())[()]
        if (name := self._name(record)) not in self._on_host:
            lent = self._tensors[name]
            lent = lent if lent.device == "cpu" else _native.tensor(lent, device="cpu")
            self._on_host[name] = bytes_of(_native.to_torch(lent).untyped_storage())
        flat = numpy.frombuffer(self._on_host[name].numpy(), dtype)
        return flat.reshape(_sizes(record, "shape"))
