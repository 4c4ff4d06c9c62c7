"""What a call did or found. A record may gain fields, so none is a tuple."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Copied:
    """A tensor that a send could not lend."""

    tensor: int
    """Its position among the distinct tensors of the message."""
    nbytes: int
    """The size of the copy."""
    reason: str
    """Why it could not be lent."""


@dataclass(frozen=True, kw_only=True)
class Receipt:
    """What a send did, so that no copy goes unnoticed."""

    copies: tuple[Copied, ...]
    """Empty if every tensor was lent."""


@dataclass(frozen=True, kw_only=True)
class Peer:
    """The process at the other end of a connection, as the kernel tells it."""

    pid: int | None
    """Its id, or `None` if it is in a PID namespace that this process cannot see."""
    user: int
    """Its user's id."""


@dataclass(frozen=True, kw_only=True)
class SubscriberReport:
    """One subscriber, as its publisher sees it."""

    peer: Peer | None
    """Its process, where the kernel tells."""
    behind: int
    """How many objects have been published since the last that it received."""
    missed: int
    """How many of this publisher's objects were superseded before it received them."""


@dataclass(frozen=True, kw_only=True)
class RouteReport:
    """How memory on one device reaches the peer."""

    device: str
    """The device here."""
    peer_device: str | None
    """The peer's name for the device where it arrives."""
    route: str | None
    """The best route that both ends can use, if there is one."""
    passed_over: list[tuple[str, str]]
    """The routes that cannot be used, best first, each with the reason."""


@dataclass(frozen=True, kw_only=True)
class Transfer:
    """Bytes that went between a file and memory in one way."""

    path: str
    """`host`, `direct`, `compatibility`, `unknown` or `fallback`."""
    nbytes: int
    """How many."""
    reason: str | None
    """Why they took no better path."""


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    """A device of this process."""

    device: str
    """What `device` arguments take, such as `"cuda:0"`. Another process may number it otherwise."""
    name: str
    """The product's name."""
    uuid: str
    """Its identity in every process."""
    memory: int
    """The bytes that this process may use."""
    routes: list[str]
    """The routes that could lend its memory without a copy, best first."""
    passed_over: list[tuple[str, str]]
    """The routes that do not work here, each with the reason."""
