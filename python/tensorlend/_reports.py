"""What a transfer did, so that no copy goes unnoticed."""

from typing import NamedTuple


class Copy(NamedTuple):
    """A tensor that a send could not lend."""

    tensor: int
    """Its position among the distinct tensors of the message."""
    nbytes: int
    """The size of the copy."""
    reason: str
    """Why it could not be lent."""


class Route(NamedTuple):
    """How memory on one device reaches the peer."""

    device: str
    """The device here."""
    peer_device: str | None
    """The peer's name for the device where it arrives."""
    name: str | None
    """The best route that both ends can use, if there is one."""
    passed_over: list[tuple[str, str]]
    """The routes that cannot be used, best first, each with the reason."""
