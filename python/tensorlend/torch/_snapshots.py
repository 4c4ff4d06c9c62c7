"""Copies a state's tensors into host memory that `save_async` can lend to its writer."""

import contextlib
import threading
from collections.abc import Mapping

import torch

from .. import _native
from .._native import Pool, Tensor


def snapshot(sources: Mapping[str, object], pool: Pool) -> dict[str, Tensor]:
    copies, views = {}, {}
    for name, source in sources.items():
        if not isinstance(source, torch.Tensor):
            continue
        if source.is_cpu and not source.is_contiguous():
            views[name] = source
        elif not source.is_cpu and _native.find(source) is None:
            # Only torch reaches its own memory on every device.
            copies[name] = _copy_by_torch(source, pool)
    copies |= _gather(views, pool)
    rest = {name: source for name, source in sources.items() if name not in copies}
    return copies | dict(zip(rest, _native.snapshot(list(rest.values()), pool), strict=True))


def _copy_by_torch(source: torch.Tensor, pool: Pool) -> Tensor:
    copy = pool.empty(source.shape, source.dtype)
    _native.to_torch(copy).copy_(source.detach())
    return copy


def _gather(views: Mapping[str, torch.Tensor], pool: Pool) -> dict[str, Tensor]:
    """Have torch copy `views`, which it does faster than `_native`. Give none if it cannot."""
    copies: dict[str, Tensor] = {}

    def copy_all() -> None:
        # The caller's own copy meets any error again.
        with contextlib.suppress(Exception):
            copies.update({name: _copy_by_torch(view, pool) for name, view in views.items()})

    if not views:
        return {}
    # After a fork, OpenMP waits for ever for the old thread's team. A new thread gets a new team.
    thread = threading.Thread(target=copy_all, name="tensorlend-copy")
    try:
        thread.start()
    except RuntimeError:
        # Python refuses new threads while it exits.
        return {}
    thread.join()
    return copies
