"""Checkpoints of a whole training state."""

import functools
from concurrent.futures import Future
from typing import Any

import torch

from .. import _checkpoints, _claims
from .._background_saves import saves
from .._checkpoints import Checkpoint, Path, Progress
from .._native import Pool
from .._reports import Transfer
from . import _torch_files
from ._checkpoints import as_torch, destination, load_safetensors
from ._snapshots import snapshot
from ._state_decoding import decode
from ._state_encoding import encode
from ._state_format import STRUCTURE_KEY
from ._torch_archive import Archive


def save_state(state: object, path: Path, *, atomic: bool = True) -> list[Transfer]:
    """Write nested containers of tensors and scalars as one safetensors file, with no pickle.

    It takes the `state_dict` of a model, an optimiser or a scheduler, and the state of a random
    number generator. A value of another kind is an `UnsupportedError`, before a byte is written.
    Tensors that share a storage are stored once. Whatever fails or is killed, `path` is the old
    file or the new, whole. `atomic=False` gives that up, for mounts that cannot rename.

        >>> model = torch.nn.Linear(4, 2)
        >>> _ = tlt.save_state({"step": 9, "model": model.state_dict()}, "state.safetensors")
        >>> tlt.load_state("state.safetensors")["step"]
        9
    """
    tensors, metadata = encode(state)
    older = _claims.pending(resolved := _claims.resolve(path), sweeps=True)
    _claims.wait_for(older)

    def overtake(done: int, total: int) -> None:
        # Until all is written this save may fail, and the older ones are then still wanted.
        if done == total:
            for claim in older:
                claim.void(resolved)

    progress = overtake if older else None
    return _checkpoints.save_file(tensors, path, metadata, atomic=atomic, progress=progress)


def save_async(state: object, path: Path) -> Future[None]:
    """Like `save_state`, but return once the state is copied, and let another process write it.

    From then on the save completes even if this process is killed. A further call waits for this
    save to end. The future has any failure to write, and one that nobody asks for is printed.

        >>> future = tlt.save_async({"step": 9, "bias": torch.ones(2)}, "state.safetensors")
        >>> future.result()
        >>> tlt.load_state("state.safetensors")
        {'step': 9, 'bias': tensor([1., 1.])}
    """
    sources, metadata = encode(state)
    return saves.start(_claims.resolve(path), metadata, functools.partial(snapshot, sources))


def load_state(
    path: Path,
    device: torch.device | str | None = None,
    *,
    pool: Pool | None = None,
    strict: bool = False,
    progress: Progress | None = None,
) -> Any:
    """Read a state that `save_state`, `save_async` or `torch.save` wrote, into lendable memory.

    Every tensor goes to `device`, by default the host. It first waits for a `save_async` that is
    still writing `path`. A file that needs code to load is refused, and any other checkpoint gives
    what `load` does. `pool`, `strict` and `progress` are as for `load`.

        >>> torch.save({"epoch": 3, "bias": torch.ones(2)}, "old.pt")
        >>> state = tlt.load_state("old.pt")
        >>> state["epoch"], tlt.is_lent(state["bias"])
        (3, True)
    """
    into = destination(device, pool, strict, progress)
    _claims.wait_to_load(path)
    loaded = load_safetensors(path, into)
    if isinstance(loaded, Checkpoint):
        is_state = STRUCTURE_KEY in loaded.metadata
        return decode(path, loaded, loaded.metadata) if is_state else as_torch(loaded)
    file, listed = loaded[0]
    if listed:
        return _torch_files.load(path, loaded, into)
    with Archive.open(file, into) as archive:
        return archive.load()
