"""tensorlend for PyTorch: tensors in memory that can be lent, and a faster `DataLoader`.

`tensorlend.torch.multiprocessing` takes the place of `torch.multiprocessing`.
"""

from .._checkpoints import save
from ._checkpoints import attach, load
from ._devices import bind, record_stream
from ._loader import DataLoader, install, uninstall
from ._sharing import is_lent, share
from ._tensors import as_tensor, empty

__all__ = [
    "DataLoader",
    "as_tensor",
    "attach",
    "bind",
    "empty",
    "install",
    "is_lent",
    "load",
    "record_stream",
    "save",
    "share",
    "uninstall",
]
