"""What a state's writer and reader agree on. docs/reference/state-format.md specifies it."""

import array
import collections
import itertools
import numbers
from collections.abc import Sequence

import torch

STRUCTURE_KEY = "tensorlend.state"
VERSION_KEY = "tensorlend.state.version"
VERSION = "1"

# The most containers that may surround a value.
MAX_DEPTH = 128
MAX_VALUES = 1 << 22
# Escaping may double the structure, and it must then still fit a safetensors header.
MAX_BYTES = 32 << 20

TOO_DEEP = f"it nests more than {MAX_DEPTH} containers"
TOO_MANY = f"it has more than {MAX_VALUES} values"
TOO_LONG = f"it takes more than {MAX_BYTES} bytes without its tensors"

# A container is at most an object and an array, and a tensor's description is four levels more.
_MAX_BRACKETS = 2 * MAX_DEPTH + 6
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))

# NumPy's kinds of booleans, numbers, strings and times, whose bytes hold no pointer.
NUMPY_KINDS = "biufcSUMm"


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


DTYPES = {name_of(it): it for it in list(vars(torch).values()) if isinstance(it, torch.dtype)}


def broken_limit(structure: str) -> str | None:
    """Say which limit the JSON text is over, at a small part of the cost of parsing it."""
    if len(structure) > MAX_BYTES or len(text := structure.encode()) > MAX_BYTES:
        return TOO_LONG
    # Each value or key has at most two quotes, and splitting at more would take much memory.
    pieces = text.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 4 * MAX_VALUES)
    outside_strings = b"".join(pieces[::2])
    if b'"' in pieces[-1] or sum(map(outside_strings.count, b",[{")) > MAX_VALUES:
        return TOO_MANY
    depths = itertools.accumulate(
        array.array("b", outside_strings.translate(_STEPS, _NOT_BRACKETS))
    )
    return TOO_DEEP if any(map(_MAX_BRACKETS.__lt__, depths)) else None


def is_milestone(container: object, key: object) -> bool:
    """`MultiStepLR` counts whatever numbers it was given, such as half of the epochs."""
    return type(container) is collections.Counter and isinstance(key, numbers.Real)


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Count the elements from a view's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
