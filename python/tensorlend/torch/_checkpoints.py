"""Checkpoints as torch tensors."""

from collections.abc import Iterable, Iterator

import torch

from .. import _checkpoints, _native
from .._checkpoints import Checkpoint, Path, Progress, Slices
from .._errors import CheckpointFormatError
from .._native import Pool
from . import _torch_files
from ._devices import resolve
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

    It also reads a dict of tensors that `torch.save` wrote, and the shard index of such files.

    >>> _ = tlt.save(torch.nn.Linear(4, 2).state_dict(), "model.safetensors")
    >>> tlt.is_lent(tlt.load("model.safetensors")["weight"])
    True
    """
    device = resolve(device, pool)
    # Refuse a device that torch cannot use before any file is read.
    _native.empty_torch(0, torch.uint8, device, pool)
    # An iterator would be used up by the first attempt.
    names = list(names) if isinstance(names, Iterator) else names
    try:
        loaded = _checkpoints.load(
            path,
            device,
            names=names,
            dtype=dtype,
            slices=slices,
            lenient=lenient,
            pool=pool,
            strict=strict,
            progress=progress,
        )
    except CheckpointFormatError:
        if not (files := _native.torch_files(path)):
            raise
    else:
        tensors = {name: _native.to_torch(lent) for name, lent in loaded.items()}
        return Checkpoint(tensors, metadata=loaded.metadata, transfers=loaded.transfers)
    into = Destination(device, pool, strict, progress)
    return _torch_files.load(path, files, into, names, dtype, slices, lenient)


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
