"""Checkpoints as torch tensors."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from .. import _checkpoints, _native, _serving
from .._checkpoints import Checkpoint, Path, Progress, Slices
from .._errors import CheckpointFormatError, Error
from .._native import Pool, Tensor
from . import _torch_files
from ._devices import resolve
from ._state_decoding import decode
from ._state_format import STRUCTURE_KEY, VERSION_KEY
from ._torch_archive import Destination


def load(
    path: Path,
    device: torch.device | str | None = None,
    *,
    names: Iterable[str] | None = None,
    dtype: torch.dtype | str | None = None,
    slices: Slices | None = None,
    lenient: bool = False,
    pool: Pool | None = None,
    strict: bool = False,
    progress: Progress | None = None,
) -> Checkpoint[torch.Tensor]:
    """Like `tensorlend.load`, but give torch tensors, which can be written and lent.

    It also reads a dict of tensors that `save_state`, `save_async` or `torch.save` wrote, and the
    shard index of files of `torch.save`.

    >>> _ = tlt.save(torch.nn.Linear(4, 2).state_dict(), "model.safetensors")
    >>> tlt.is_lent(tlt.load("model.safetensors")["weight"])
    True
    """
    into = destination(device, pool, strict, progress)
    # An iterator would be used up by the first attempt.
    names = list(names) if isinstance(names, Iterator) else names
    loaded = load_safetensors(path, into, lenient, names=names, dtype=dtype, slices=slices)
    if not isinstance(loaded, Checkpoint):
        return _torch_files.load(path, loaded, into, names, dtype, slices, lenient)
    if STRUCTURE_KEY not in loaded.metadata:
        return as_torch(loaded)
    state = decode(path, loaded, loaded.metadata)
    tensors = _torch_files.select(path, state, into, names, dtype, slices)
    # The structure describes the file's entries, and would be wrong beside these tensors.
    del loaded.metadata[STRUCTURE_KEY], loaded.metadata[VERSION_KEY]
    return Checkpoint(tensors, metadata=loaded.metadata, transfers=loaded.transfers)


def destination(
    device: torch.device | str | None, pool: Pool | None, strict: bool, progress: Progress | None
) -> Destination:
    """Settle where a load goes, and refuse a device that torch cannot use."""
    device = resolve(device, pool)
    _native.empty_torch(0, torch.uint8, device, pool)
    return Destination(device, pool, strict, progress)


def load_safetensors(
    path: Path, into: Destination, lenient: bool = False, **selection: Any
) -> Checkpoint[Tensor] | _torch_files.Files:
    """Load a safetensors checkpoint. If `torch.save` wrote it, give its files instead."""
    try:
        # The names, dtypes and shapes in a state's file are not always those of its tensors.
        if any(it is not None for it in selection.values()) and _is_state(path, lenient):
            selection = {}
        return _checkpoints.load(
            path,
            into.device,
            lenient=lenient,
            pool=into.pool,
            strict=into.strict,
            progress=into.progress,
            **selection,
        )
    except CheckpointFormatError:
        if files := _native.torch_files(path):
            return files
        raise


def as_torch(loaded: Checkpoint[Tensor]) -> Checkpoint[torch.Tensor]:
    tensors = {name: _native.to_torch(lent) for name, lent in loaded.items()}
    return Checkpoint(tensors, metadata=loaded.metadata, transfers=loaded.transfers)


def _is_state(path: Path, lenient: bool = False) -> bool:
    return STRUCTURE_KEY in _checkpoints.load(path, names=[], lenient=lenient).metadata


def _needs_torch(path: Path) -> bool:
    try:
        return _is_state(path)
    except CheckpointFormatError:
        return bool(_native.torch_files(path))
    except Error:
        # The server reports what is wrong with the path.
        return False


def serve(
    tensors_or_path: Mapping[str, object] | Path,
    socket_path: Path,
    detach: bool = False,
    *,
    device: object = None,
    dtype: Any = None,
    metadata: Mapping[str, str] | None = None,
    strict: bool = False,
    allow_users: Iterable[int] = (),
) -> _serving.Server:
    """Like `tensorlend.serve`, but take every file that `load` does.

    A file of `save_state`, `save_async` or `torch.save` is loaded here and served as tensors, so
    the server cannot read it again on SIGHUP.

        >>> torch.save({"bias": torch.ones(2)}, "weights.pt")
        >>> with tlt.serve("weights.pt", "weights.sock"):
        ...     tlt.attach("weights.sock")["bias"]
        tensor([1., 1.])
    """
    weights = tensors_or_path
    if isinstance(weights, str | os.PathLike) and metadata is None and _needs_torch(weights):
        weights, dtype = load(weights, "cpu", dtype=dtype), None
    return _serving.serve(
        weights,
        socket_path,
        detach,
        device=device,
        dtype=dtype,
        metadata=metadata,
        strict=strict,
        allow_users=allow_users,
    )


def attach(
    socket_path: Path,
    timeout: float | None = None,
    *,
    names: Iterable[str] | None = None,
    alias: bool = False,
    strict: bool = False,
    allow_users: Iterable[int] = (),
) -> Checkpoint[torch.Tensor]:
    """Like `tensorlend.attach`, but give torch tensors.

    Host weights are shared until they are written, page by page, and no other process sees a write.
    A device has no such protection, so weights on one are copied, with a `CopyWarning`. With
    `alias` they are not, and you promise never to write to them.
    """
    lent = _checkpoints.attach(
        socket_path,
        timeout,
        names=names,
        copy_on_write=True,
        strict=strict,
        allow_users=allow_users,
    )
    tensors = {name: _native.to_torch(tensor) for name, tensor in lent.items()}
    unprotected = [] if alias else [name for name, tensor in lent.items() if tensor.frozen]
    if unprotected:
        device = lent[unprotected[0]].device
        text = f"weights on {device} need a copy; pass alias=True if you will not write to them"
        _checkpoints.report_copies(text, strict)
        tensors.update({name: tensors[name].clone() for name in unprotected})
    return Checkpoint(tensors, metadata=lent.metadata)
