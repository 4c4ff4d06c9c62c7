"""The broadcast: one rank of each host, its leader, gets the bytes and lends them by a token."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist

from ... import _tokens
from ..._errors import InvalidError, PeerError, TokenError
from . import _cargo
from ._group import Group, as_tensor


def broadcast(obj: object, src: int = 0, group: dist.ProcessGroup | None = None) -> Any:
    """Give every rank of `group` the object of rank `src`, with one copy of its tensors on a host.

    Every rank of the group must call this. On `src`, `obj` is whatever `Connection.send` takes;
    elsewhere it is ignored. `src` is a rank of the whole job, as in `torch.distributed.broadcast`.

    The ranks of a host get the same memory, so each sees the others' writes. `src` gets it too, and
    should drop `obj` if that was in private memory. If a rank fails, the others raise `PeerError`;
    if it dies, they raise within the group's timeout.
    """
    # A rank outside the group takes no part, as in torch's collectives.
    if dist.get_rank(group) < 0:
        return obj
    # In torch 2.5, gloo's own threads may not write to a tensor that was made in inference mode.
    with torch.inference_mode(False), contextlib.ExitStack() as tokens:
        return _Broadcast(Group(group), src, tokens).run(obj)


class _Broadcast:
    """One rank's part. Whatever can fail on one rank alone is a step that all of them agree on."""

    def __init__(self, group: Group, src: int, tokens: contextlib.ExitStack) -> None:
        self._group, self._src, self._tokens = group, src, tokens
        self._token = b""
        self._manifest = bytearray()
        self._rows: list[torch.Tensor] = []
        self._arrival: _cargo.Arrival | None = None
        self._result: Any = None

    def run(self, obj: object) -> Any:
        group = self._group
        leaders = self._elect(obj)
        chain = sorted(set(leaders.values()), key=self._precedence)
        if len(chain) > 1:
            self._carry(chain)
        token = group.agree(self._offer)[leaders[group.rank]]
        # No token is revoked before every rank has redeemed its own.
        group.agree(lambda: self._redeem(token))
        return self._result

    def _precedence(self, rank: int) -> tuple[bool, int]:
        return rank != self._src, rank

    def _export(self, obj: object) -> bytes:
        token = _tokens.export(obj, uses=None, ttl=None)
        self._tokens.callback(_tokens.revoke, token)
        return token

    def _elect(self, obj: object) -> dict[int, int]:
        """Give each rank's leader, which is the first rank whose token it can redeem.

        Host names would not do: containers may share one and be apart, or differ and be together.
        """
        greetings = self._group.agree(lambda: self._greet(obj))
        sources = {int(said.partition(b" ")[0]) for said in greetings.values()}
        if len(sources) > 1:
            raise InvalidError(f"the ranks disagree on src, and name {sorted(sources)}")
        choices = self._group.agree(lambda: b"%d" % self._first_in_reach(greetings))
        chosen = {rank: int(said) for rank, said in choices.items()}
        # A rank whose choice follows another, which is out of its own reach, leads itself.
        return {rank: it if chosen[it] == it else rank for rank, it in chosen.items()}

    def _greet(self, obj: object) -> bytes:
        if self._src not in self._group.ranks:
            raise InvalidError(f"src is {self._src!r}, which is no rank of the group")
        if self._group.rank == self._src:
            self._token = self._export(obj)
        return b"%d %b" % (self._src, self._export(None))

    def _first_in_reach(self, greetings: dict[int, bytes]) -> int:
        ranks = sorted(greetings, key=self._precedence)
        for rank in ranks[: ranks.index(self._group.rank)]:
            with contextlib.suppress(TokenError, PeerError, PermissionError):
                _tokens.redeem(greetings[rank].partition(b" ")[2], self._group.timeout)
                return rank
        return self._group.rank

    def _carry(self, chain: list[int]) -> None:
        """Pass the message from leader to leader, so that each host gets it once."""
        group = self._group
        length = int(group.agree(self._pack)[self._src])
        if group.rank in chain:
            self._manifest = self._manifest or bytearray(length)
            group.relay([as_tensor(self._manifest)], chain)
        group.agree(self._make_room)
        if group.rank in chain:
            group.relay(self._rows, chain)
        self._rows = []

    def _pack(self) -> bytes:
        if self._token:
            message = _tokens.default.redeem_message(self._token)
            self._manifest, self._rows = _cargo.pack(message, self._group.device)
        return b"%d" % len(self._manifest)

    def _make_room(self) -> bytes:
        if self._manifest and not self._token:
            self._arrival = _cargo.Arrival(self._manifest, self._group.device)
            self._rows = self._arrival.rows
        return b""

    def _offer(self) -> bytes:
        return self._token if self._arrival is None else self._export(self._arrival.message())

    def _redeem(self, token: bytes) -> bytes:
        self._result = _tokens.redeem(token, self._group.timeout)
        return b""
