"""Checkpoints in the safetensors format: from a disk, to a disk, and from a server."""

import collections
import contextlib
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from types import EllipsisType
from typing import Any, TypeVar

from . import _native, _pytrees
from ._errors import CopyRefusedError, CopyWarning, InvalidError, UnsupportedError, os_error
from ._native import Pool, Tensor
from ._reports import Transfer

Value = TypeVar("Value")
Path = str | os.PathLike[str]
Progress = Callable[[int, int], object]
Subscript = slice | int | EllipsisType
Slices = Mapping[str, Subscript | tuple[Subscript, ...]]


class Checkpoint(dict[str, Value]):
    """A dict of tensors by name, which also knows what came with them."""

    metadata: dict[str, str]
    """The file's `__metadata__`."""
    transfers: list[Transfer]
    """How a load read the bytes: one sum for each path taken."""

    def __init__(
        self,
        tensors: Mapping[str, Value] | Iterable[tuple[str, Value]] = (),
        *,
        metadata: Mapping[str, str] | None = None,
        transfers: Iterable[Transfer] = (),
    ) -> None:
        super().__init__(tensors)
        _register_as_pytree()
        self.metadata = dict(metadata or {})
        self.transfers = list(transfers)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle as a class that `torch.load` trusts, so that loading does not need this package.
        return collections.OrderedDict, (), None, None, iter(self.items())


# Popping is atomic, so that only one thread registers the class.
_unregistered = [Checkpoint]


def _register_as_pytree() -> None:
    """Wait for the first checkpoint, so that importing this package changes no other."""
    with contextlib.suppress(IndexError):
        _pytrees.register(_unregistered.pop())


def load(
    path: Path,
    device: object = None,
    *,
    names: Iterable[str] | None = None,
    dtype: object = None,
    slices: Slices | None = None,
    lenient: bool = False,
    frozen: bool = False,
    pool: Pool | None = None,
    strict: bool = False,
    progress: Progress | None = None,
) -> Checkpoint[Tensor]:
    """Read a safetensors file, a sharded index or a model folder into memory that can be lent.

    `names` picks tensors. `dtype` converts the floating-point ones as they are read. `slices` gives
    the part to load of some tensors, as what would stand between their brackets. `lenient` ignores
    bytes after a file's last tensor, and tensors that an index lists in vain. With `frozen` the
    tensors are read-only in every process. `strict` refuses to reach a device through our host
    buffers. `progress(done, total)` is given counts of bytes, on any thread but one call at a time,
    and ends the load if it raises.

        >>> _ = tl.save({"bias": tl.empty(3)}, "model.safetensors", {"step": "9"})
        >>> weights = tl.load("model.safetensors")
        >>> weights["bias"].shape, weights.metadata
        ((3,), {'step': '9'})
        >>> part = tl.load("model.safetensors", dtype="float16", slices={"bias": slice(1, 3)})
        >>> part["bias"].shape, part["bias"].dtype
        ((2,), 'float16')
    """
    tensors, metadata, transfers = _native.load(
        path,
        device,
        pool,
        _listed(names),
        frozen,
        strict,
        progress,
        dtype=dtype,
        slices=_by_name(slices),
        lenient=lenient,
    )
    return Checkpoint(tensors, metadata=metadata, transfers=transfers)


def save(
    tensors: Mapping[str, object],
    path: Path,
    metadata: Mapping[str, str] | None = None,
    *,
    max_shard_size: int | str | None = None,
    atomic: bool = True,
    strict: bool = False,
    progress: Progress | None = None,
) -> list[Transfer]:
    """Write any library's tensors, on any devices, as a safetensors file, and say by which paths.

    With `max_shard_size`, in bytes or as text such as "5GB", `path` is a folder, and gets the
    Hugging Face Hub's layout. Views and tied weights need no preparing. Whatever fails or is
    killed, `path` is the old checkpoint or the new, whole. `atomic=False` gives that up, for mounts
    that cannot rename. `strict` and `progress` are as for `load`.

        >>> (transfer,) = tl.save({"bias": tl.empty(3)}, "model.safetensors")
        >>> transfer.path, transfer.nbytes
        ('host', 12)
    """
    if not isinstance(tensors, Mapping):
        raise UnsupportedError(f"expected tensors by name, not a {type(tensors).__name__}")
    metadata = dict(metadata or {})
    for text in (*tensors, *metadata, *metadata.values()):
        if not isinstance(text, str):
            raise UnsupportedError(f"names and metadata must be strings, and {text!r} is not one")
    limit = None if max_shard_size is None else _in_bytes(max_shard_size)
    return _native.save(
        list(tensors.items()), path, metadata, strict, progress, max_shard_size=limit, atomic=atomic
    )


def save_file(
    tensors: Mapping[str, object], path: Path, metadata: Mapping[str, str], **options: Any
) -> list[Transfer]:
    """Save for a caller that has no `max_shard_size`, and so must not advise it."""
    try:
        return save(tensors, path, metadata, **options)
    except IsADirectoryError as error:
        reason = str(error.strerror).removesuffix(", or give max_shard_size")
        raise os_error(error.errno, reason) from None


def attach(
    socket_path: Path,
    timeout: float | None = None,
    *,
    names: Iterable[str] | None = None,
    copy_on_write: bool = False,
    strict: bool = False,
    allow_users: Iterable[int] = (),
) -> Checkpoint[Tensor]:
    """Borrow the weights of `tensorlend serve`. They are frozen, and outlive the server.

    With a `timeout` it waits that many seconds for the server to appear and answer; without, a
    missing server is an `OSError` at once. `copy_on_write` makes host tensors writable, and what is
    written private. Weights that have to be copied give a `CopyWarning`, or with `strict` an error.
    The server must be this user's, or that of one in `allow_users`.

        >>> import subprocess, sys
        >>> _ = tl.save({"bias": tl.empty(3)}, "model.safetensors")
        >>> serve = "-m tensorlend serve model.safetensors --socket weights.sock"
        >>> server = subprocess.Popen([sys.executable, *serve.split()])
        >>> tl.attach("weights.sock", timeout=60)["bias"].frozen
        True
        >>> server.terminate()
        >>> _ = server.wait()
    """
    tensors, metadata, copied, reason = _native.attach(
        socket_path, timeout, _listed(names), copy_on_write, {"allow_users": allow_users}
    )
    if copied:
        report_copies(f"{len(copied)} of the tensors could not be lent: {reason}", strict)
    return Checkpoint(tensors, metadata=metadata)


def report_copies(text: str, strict: bool) -> None:
    if strict:
        raise CopyRefusedError(text)
    warnings.warn(text, CopyWarning, stacklevel=3)


def _in_bytes(size: int | str) -> int:
    """As in transformers, "GB" is a power of 1,000 and "GiB" one of 1,024."""
    found = re.fullmatch(r"([\d.]+(?:E\+?\d+)?) *(?:([KMGT])(I?))?B?", str(size).strip().upper())
    with contextlib.suppress(ValueError, OverflowError):
        if found:
            number, prefix, is_binary = found.groups()
            unit = (1024 if is_binary else 1000) ** " KMGT".index(prefix or " ")
            if (nbytes := round(float(number) * unit)) > 0:
                return min(nbytes, sys.maxsize)
    raise InvalidError(f"max_shard_size must be a size such as 10**9 or '5GB', not {size!r}")


def _by_name(slices: Slices | None) -> dict[str, object] | None:
    if slices is None:
        return None
    if not isinstance(slices, Mapping) or not all(isinstance(name, str) for name in slices):
        raise UnsupportedError("expected slices by tensor name, such as {'weight': slice(0, 8)}")
    return dict(slices)


def _listed(names: Iterable[str] | None) -> list[str] | None:
    if isinstance(names, str):
        raise UnsupportedError(f"expected several names, such as [{names!r}], not one string")
    return None if names is None else list(names)
