"""What `tensorlend.gds` exports."""

import os
import sys
from collections.abc import Hashable
from typing import Any

from . import _native
from ._errors import DeviceError, InvalidError, UnsupportedError, os_error
from ._native import Tensor
from ._reports import Transfer

_registered: dict[Hashable, tuple[Any, _native.RegisteredBuffer]] = {}


def is_available() -> bool:
    """Whether cuFile works here. Asking starts its driver, and CUDA's."""
    return _native.is_gds_available()


def gds_register_buffer(s: object) -> None:
    """Register a storage that many transfers will use. It is kept until it is deregistered."""
    view = _view_of(s)
    if _key_of(view) in _registered:
        raise InvalidError("the storage is already registered")
    _registered[_key_of(view)] = view, _native.RegisteredBuffer(view)


def gds_deregister_buffer(s: object) -> None:
    """Undo `gds_register_buffer`."""
    key = _key_of(_view_of(s))
    if key not in _registered:
        # Sharing moves a torch storage, and with it the view that was registered.
        moved = (old for old, (view, _) in list(_registered.items()) if _key_of(view) == key)
        key = next(moved, None)
    if _registered.pop(key, None) is None:
        raise InvalidError("the storage is not registered")


class GdsFile:
    """A file that storages are loaded from and saved to.

    `flags` are those of `os.open`. `strict` refuses a transfer through our host buffers.
    """

    filename: str | os.PathLike[str]
    """As it was given."""
    flags: int
    """As they were given."""
    last_transfer: Transfer | None
    """The path that the latest load or save took."""

    def __init__(self, filename: str | os.PathLike[str], flags: int, *, strict: bool = False):
        self.filename = filename
        self.flags = flags
        self.last_transfer = None
        try:
            # The direct path gets a descriptor of its own, where the file system has one.
            fd = os.open(filename, flags & ~os.O_DIRECT, 0o666)
        except OSError as error:
            raise os_error(error.errno, f"cannot open {filename}: {error.strerror}") from None
        try:
            self._file: _native.GdsFile | None = _native.GdsFile(fd, filename, strict)
        finally:
            os.close(fd)

    def register_handle(self) -> None:
        """Register the file with cuFile again. The constructor has done so once."""
        self._open().register_handle()

    def deregister_handle(self) -> None:
        """Deregister the file, which then takes no transfer."""
        self._open().deregister_handle()

    def load_storage(self, storage: object, offset: int = 0) -> int:
        """Fill the whole storage from `offset` in the file, and return its size.

        This comes after the work on the storage's streams. A file that is too short is an error.
        """
        return self._note(self._open().load(_view_of(storage), _checked(offset)))

    def save_storage(self, storage: object, offset: int = 0) -> int:
        """Write the whole storage at `offset`, after its streams' work, and return its size."""
        return self._note(self._open().save(_view_of(storage), _checked(offset)))

    def close(self) -> None:
        """Deregister and close the file, as dropping it does."""
        self._file = None

    def __enter__(self) -> "GdsFile":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> _native.GdsFile:
        if self._file is None:
            raise InvalidError(f"{self.filename} has been closed")
        return self._file

    def _note(self, transfer: Transfer) -> int:
        self.last_transfer = transfer
        return transfer.nbytes


def _checked(offset: int) -> int:
    if not 0 <= offset < 1 << 63:
        raise InvalidError(f"{offset} is not an offset in a file")
    return offset


def _view_of(storage: Any) -> Any:
    if isinstance(storage, Tensor):
        return storage
    torch: Any = sys.modules.get("torch")
    if torch and isinstance(storage, torch.TypedStorage):
        storage = storage._untyped_storage
    if not (torch and isinstance(storage, torch.UntypedStorage)):
        raise UnsupportedError(
            f"expected a torch storage or a tensorlend.Tensor, not a {type(storage).__name__}"
        )
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _key_of(view: Any) -> Hashable:
    try:
        return str(view.device), view.data_ptr(), view.nbytes
    except DeviceError:  # Its device has no addresses.
        return id(view)
