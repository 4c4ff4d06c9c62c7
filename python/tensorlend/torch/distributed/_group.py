"""Carries bytes between the ranks of a process group, whatever its back end."""

from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
import torch.distributed as dist

from ..._errors import PeerError

# A rank's word in `agree`: a flag for failure, a length of two bytes, and the bytes.
_RECORD = 512
# A rank passes one chunk on while it receives the next.
_CHUNK = 16 << 20
# Keeps our messages apart from the program's own, where the back end has tags.
_TAG = 0x746C


def as_tensor(data: bytearray) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


class Group:
    """A process group. Ranks are numbered as in the whole job."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = cast(Any, dist.group.WORLD if group is None else group)
        self.rank = dist.get_rank()
        self.ranks = dist.get_process_group_ranks(self._group)
        kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
        # This is where the back end takes its tensors: on the host if it can.
        self.device = torch.device("cpu")
        if "cpu" not in kinds:
            self.device = torch.device(kinds[0], getattr(torch, kinds[0]).current_device())
        # torch has no public way to read a group's timeout, and not every back end has one.
        options = getattr(self._group._get_backend(self.device), "options", None)
        timeout = getattr(options, "_timeout", dist.default_pg_timeout)
        self.timeout: float = timeout.total_seconds()

    def agree(self, step: Callable[[], bytes]) -> dict[int, bytes]:
        """Have every rank run `step`, and give all their results. If one raises, all do."""
        try:
            result = step()
        except Exception as error:
            # After a timeout the others have waited as long, and waiting for them would double it.
            if not isinstance(error, TimeoutError):
                self._gather(True, f"{type(error).__name__}: {error}".encode(errors="replace"))
            raise
        records = self._gather(False, result)
        for rank, (has_failed, said) in records.items():
            if has_failed:
                reason = said.decode(errors="replace")
                raise PeerError(f"the broadcast failed on rank {rank}, with {reason}")
        return {rank: said for rank, (_, said) in records.items()}

    def _gather(self, has_failed: bool, said: bytes) -> dict[int, tuple[bool, bytes]]:
        said = said[: _RECORD - 3]
        ours = bytearray([has_failed]) + len(said).to_bytes(2, "little") + said
        everyones = bytearray(_RECORD * len(self.ranks))
        rows = as_tensor(everyones).to(self.device)
        record = as_tensor(ours.ljust(_RECORD, b"\0")).to(self.device)
        dist.all_gather(list(rows.split(_RECORD)), record, self._group)
        as_tensor(everyones).copy_(rows)
        records = {}
        for rank, at in zip(self.ranks, range(0, len(everyones), _RECORD), strict=True):
            length = int.from_bytes(everyones[at + 1 : at + 3], "little")
            records[rank] = bool(everyones[at]), bytes(everyones[at + 3 : at + 3 + length])
        return records

    def relay(self, buffers: Iterable[torch.Tensor], chain: list[int]) -> None:
        """Fill each rank's rows of bytes from those of the rank before it in `chain`."""
        at, sending = chain.index(self.rank), None
        for chunk in (chunk for row in buffers if len(row) for chunk in row.split(_CHUNK)):
            if at == 0:
                carried = chunk.to(self.device)
            else:
                is_direct = chunk.device == self.device
                carried = chunk if is_direct else torch.empty_like(chunk, device=self.device)
                dist.recv(carried, chain[at - 1], self._group, _TAG)
                if not is_direct:
                    chunk.copy_(carried)
            if sending is not None:
                sending.wait()
            if at + 1 < len(chain):
                sending = dist.isend(carried, chain[at + 1], self._group, _TAG)
        if sending is not None:
            sending.wait()
