"""tensorlend for PyTorch: tensors in memory that can be lent, and a faster `DataLoader`.

`tensorlend.torch.multiprocessing` takes the place of `torch.multiprocessing`.
"""

# Importing torch may run `install`, which must not find one of our modules half imported.
import torch as _torch  # noqa: F401

from .._checkpoints import save
from ._assign import assign
from ._checkpoints import attach, load, serve
from ._devices import record_stream
from ._install import install, uninstall
from ._loader import DataLoader
from ._shared_bytes import shared_bytes
from ._sharing import is_lent, share
from ._state import load_state, save_async, save_state
from ._tensors import as_tensor, empty
from ._transformers import attach_model
from ._vendors import bind

__all__ = [
    "DataLoader",
    "as_tensor",
    "assign",
    "attach",
    "attach_model",
    "bind",
    "empty",
    "install",
    "is_lent",
    "load",
    "load_state",
    "record_stream",
    "save",
    "save_async",
    "save_state",
    "serve",
    "share",
    "shared_bytes",
    "uninstall",
]
