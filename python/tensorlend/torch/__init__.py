"""tensorlend for PyTorch: tensors in memory that can be lent, and a faster `DataLoader`.

`tensorlend.torch.multiprocessing` takes the place of `torch.multiprocessing`.
"""

from ._devices import bind, record_stream
from ._loader import DataLoader, Installation, install, uninstall
from ._sharing import is_lent, share
from ._tensors import as_tensor, empty, load

__all__ = [
    "DataLoader",
    "Installation",
    "as_tensor",
    "bind",
    "empty",
    "install",
    "is_lent",
    "load",
    "record_stream",
    "share",
    "uninstall",
]
