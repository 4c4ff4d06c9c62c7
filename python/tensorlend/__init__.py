"""Lend tensors between processes on one Linux host, without a copy.

This package needs neither torch nor NumPy. `tensorlend.torch` has what is particular to torch.

    >>> import tensorlend as tl
    >>> here, there = tl.pipe()  # Either end can be an argument of a `Process`.
    >>> frame = tl.empty(4, "uint8")
    >>> here.send({"frame": frame})
    Receipt(copies=())
    >>> there.recv()["frame"].write(b"lent")
    >>> frame.tobytes()
    b'lent'
"""

from . import _logging, _reducers  # noqa: F401
from ._checkpoints import Checkpoint, attach, load, save
from ._devices import devices, load_plugin
from ._errors import (
    BudgetError,
    CheckpointFormatError,
    ClosedError,
    CopyRefusedError,
    CopyWarning,
    DeviceError,
    EndOfFileError,
    Error,
    InvalidError,
    LimitError,
    PeerError,
    TimedOutError,
    TokenError,
    UnsupportedError,
)
from ._native import (
    Connection,
    Listener,
    Message,
    Pool,
    Publisher,
    Subscriber,
    Tensor,
    __version__,
    adopt,
    backends,
    connect,
    default_pool,
    empty,
    listen,
    pipe,
    set_default_pool,
    stats,
    tensor,
    view,
)
from ._reports import Copied, DeviceInfo, Peer, Receipt, RouteReport, SubscriberReport, Transfer
from ._serving import Server, serve
from ._shared_list import SharedList
from ._tokens import export, redeem, revoke

__all__ = [
    "BudgetError",
    "Checkpoint",
    "CheckpointFormatError",
    "ClosedError",
    "Connection",
    "Copied",
    "CopyRefusedError",
    "CopyWarning",
    "DeviceError",
    "DeviceInfo",
    "EndOfFileError",
    "Error",
    "InvalidError",
    "LimitError",
    "Listener",
    "Message",
    "Peer",
    "PeerError",
    "Pool",
    "Publisher",
    "Receipt",
    "RouteReport",
    "Server",
    "SharedList",
    "Subscriber",
    "SubscriberReport",
    "Tensor",
    "TimedOutError",
    "TokenError",
    "Transfer",
    "UnsupportedError",
    "__version__",
    "adopt",
    "attach",
    "backends",
    "connect",
    "default_pool",
    "devices",
    "empty",
    "export",
    "listen",
    "load",
    "load_plugin",
    "pipe",
    "redeem",
    "revoke",
    "save",
    "serve",
    "set_default_pool",
    "stats",
    "tensor",
    "view",
]

# Tracebacks and pickles then use the names that will stay.
for _item in map(globals().get, __all__):
    if isinstance(_item, type) and _item.__module__ != __name__:
        _item.__module__ = __name__
