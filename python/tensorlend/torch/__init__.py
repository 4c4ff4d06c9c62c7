"""tensorlend for PyTorch: tensors in memory that can be lent, and a faster `DataLoader`.

`tensorlend.torch.multiprocessing` takes the place of `torch.multiprocessing`.
"""

from ._loader import DataLoader, Installation, install, uninstall
from ._sharing import is_lent, share
from ._tensors import as_tensor, empty, load

__all__ = [
    "DataLoader",
    "Installation",
    "as_tensor",
    "empty",
    "install",
    "is_lent",
    "load",
    "share",
    "uninstall",
]
