"""Lends one torch storage by tokens, which is what torch's own IPC does by handles.

Two tokens go together. The first has one use, and holds the memory until the receiver comes, even
if the sender drops the storage. The second is good for as long as the sender keeps the storage, so
that several processes can read the same bytes, as they can with CUDA's handles.
"""

import os
import warnings
from typing import Any

import torch

from .. import _native, _tokens
from .._errors import CopyWarning, TokenError
from .._native import Message, Tensor


class OwnedToken:
    """A token that is revoked when this object is collected."""

    def __init__(self, lent: Tensor, uses: int | None) -> None:
        self.token = _tokens.default.export(Message(tensors=[lent]), uses, None)
        # These outlast the module's globals, which an exit may clear first.
        self._revoke, self._getpid = _tokens.default.revoke, os.getpid
        self._owner: int | None = os.getpid()

    def is_ours(self) -> bool:
        return self._owner == self._getpid()

    def disown(self) -> None:
        self._owner = None

    def __del__(self) -> None:
        # A forked child must not end its parent's token.
        if hasattr(self, "_owner") and self.is_ours():
            self._revoke(self.token, None)


class _Spares:
    """The tokens that stand for a storage's memory, kept on the storage."""

    def __init__(self, address: int) -> None:
        self.address = address
        self.standing: OwnedToken | None = None
        # The standing token of the first process to send the storage, if that is another.
        self.origin: bytes | None = None

    @classmethod
    def of(cls, storage: torch.UntypedStorage) -> "_Spares":
        known: _Spares | None = vars(storage).get("_tensorlend_spares")
        if known is None or known.address != storage.data_ptr():
            known = vars(storage)["_tensorlend_spares"] = cls(storage.data_ptr())
        if known.standing is not None and not known.standing.is_ours():
            known.origin, known.standing = known.origin or known.standing.token, None
        return known


def spare_tokens(storage: torch.UntypedStorage, lent: Tensor) -> tuple[bytes | None, bytes | None]:
    """Give the token that lasts as long as `storage`, whose bytes `lent` is, and its origin's."""
    spares = _Spares.of(storage)
    # An adopted storage, which lacks this mark, would be kept alive by its own token.
    if spares.standing is None and "is_shared" in vars(storage):
        spares.standing = OwnedToken(lent, None)
    return spares.standing.token if spares.standing else None, spares.origin


def _redeem_first(tokens: tuple[bytes | None, ...]) -> Message:
    errors = []
    for token in filter(None, tokens):
        try:
            message = _tokens.default.redeem_message(token)
        except TokenError as error:
            errors.append((str(error), error.fault))
            continue
        if message.copied:
            text = "a tensor could not be lent, so it has arrived as a copy and is not shared"
            warnings.warn(text, CopyWarning, stacklevel=3)
        return message
    text, fault = errors[0]
    if fault == "spent":
        text = "the token is spent: this pickle was loaded before, and its sender has let go of it"
    elif fault == "orphaned":
        text += ". The queues of tensorlend.torch.multiprocessing need no live sender"
    failure = TokenError(text)
    failure.fault = fault
    raise failure


def redeem_tensor(token: bytes) -> Tensor:
    return _redeem_first((token,)).tensors[0]


def redeem_storage(first: bytes, standing: bytes | None, origin: bytes | None = None) -> Any:
    message = _redeem_first((first, standing, origin))
    spares = () if message.copied else (standing, origin)
    return received_storage(message.tensors[0], *spares)


def received_storage(
    lent: Tensor, standing: bytes | None = None, origin: bytes | None = None
) -> Any:
    spares = _Spares.of(storage := storage_over(lent))
    spares.origin = spares.origin or origin or standing
    return storage


def storage_over(lent: Tensor) -> Any:
    """Give a torch storage over a tensor of bytes."""
    whole = _native.to_torch(lent).untyped_storage()
    if whole.nbytes() == lent.nbytes:
        return whole
    return whole[lent.offset : lent.offset + lent.nbytes]
