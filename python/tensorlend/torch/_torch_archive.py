"""One file of `torch.save`. torch's `weights_only` loader reads its structure, and we the bytes."""

import contextlib
import dataclasses
import inspect
import os
import pickle
import re
import sys
import tarfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import torch
from torch import _weights_only_unpickler

from .. import _native
from .._checkpoints import Path, Progress
from .._errors import CheckpointFormatError, CopyRefusedError, Error, os_error
from .._native import Pool
from .._reports import Transfer
from ._aliases import bytes_of

# A tensor's name, dtype and shape, its file, and the offset of its bytes there.
Entry = tuple[str, object, Sequence[int], Path, int]


@dataclasses.dataclass
class Destination:
    """Where the bytes of a load go, and how they have gone so far."""

    device: torch.device | str | None
    pool: Pool | None
    strict: bool
    progress: Progress | None
    transfers: list[Transfer] = dataclasses.field(default_factory=list)
    # The last failure of ours or of `progress`, which must not be blamed on the file.
    failure: BaseException | None = None

    def read(self, path: Path, entries: list[Entry], **options: Any) -> dict[str, torch.Tensor]:
        where = path, self.device, self.pool, None, False, self.strict, self.progress
        try:
            tensors, _, transfers = _native.load(*where, entries=entries, **options)
        except Exception as error:
            self.failure = error
            raise
        for transfer in transfers:
            self.count(transfer)
        return {name: _native.to_torch(lent) for name, lent in tensors.items()}

    def count(self, transfer: Transfer) -> None:
        for at, earlier in enumerate(self.transfers):
            if earlier.path == transfer.path:
                nbytes = earlier.nbytes + transfer.nbytes
                self.transfers[at] = dataclasses.replace(earlier, nbytes=nbytes)
                return
        self.transfers.append(transfer)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        tensor: torch.Tensor = _native.empty_torch(shape, dtype, self.device, self.pool)
        return tensor


class _Reader:
    """torch's reader of an archive, but with storages that `provide` gives for its records."""

    def __init__(self, reader: Any, provide: Callable[[str], torch.Tensor]) -> None:
        self._reader, self._provide = reader, provide

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)

    def get_storage_from_record(self, name: str, nbytes: int, _: object) -> torch.Tensor:
        if (record := self._provide(name)).nbytes < nbytes:
            raise ValueError(f"its record {name} has {record.nbytes} bytes and needs {nbytes}")
        return record


class Archive:
    """An open file. It must not change until `check_is_unchanged`."""

    def __init__(self, path: Path, file: BinaryIO, into: Destination) -> None:
        self.path, self._file, self._into = path, file, into
        self._stamp = _stamp(os.fstat(file.fileno()))
        # The offset and the length of each storage's bytes.
        self.records: dict[str, tuple[int, int]] = {}
        self._reader: Any
        with self._blaming_the_file():
            # Why only torch can read the storages, if that is so.
            self.obstacle = self._survey()

    @classmethod
    @contextlib.contextmanager
    def open(cls, path: Path, into: Destination) -> Iterator["Archive"]:
        with contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context(open(path, "rb"))
            except OSError as error:
                raise os_error(error.errno, f"cannot read {path}: {error.strerror}") from None
            yield cls(path, file, into)

    def _survey(self) -> str | None:
        is_zip = self._file.read(4) == b"PK\3\4"
        self._file.seek(0)
        # Older releases of torch run code from these two kinds, even under `weights_only`.
        if not is_zip:
            if tarfile.is_tarfile(self._file):
                raise pickle.UnpicklingError("it is a tar archive")
            return "the file has the format of torch before 1.6"
        try:
            with zipfile.ZipFile(self._file) as archive:
                members = {it.filename.partition("/")[2]: it for it in archive.infolist()}
        except zipfile.BadZipFile:
            raise ValueError("its zip directory is missing or damaged; is it truncated?") from None
        if "data.pkl" not in members:
            raise ValueError("it is a zip archive without data.pkl")
        self._file.seek(0)
        self._reader = torch._C.PyTorchFileReader(self._file)
        if self._reader.has_record("constants.pkl"):
            raise pickle.UnpicklingError("it is a TorchScript archive")
        order = self._reader.get_record("byteorder") if "byteorder" in members else b"little"
        if order != sys.byteorder.encode():
            return "the file has another byte order"
        storages = {name: it for name, it in members.items() if re.fullmatch("data/.+", name)}
        if any(it.compress_type != zipfile.ZIP_STORED for it in storages.values()):
            return "the file is compressed"
        for name, member in storages.items():
            self.records[name] = self._reader.get_record_offset(name), member.file_size
        # Records that overlap could ask for any amount of memory.
        if sum(length for _, length in self.records.values()) > self._stamp[1]:
            raise ValueError("its records are larger than the file")
        return None

    @contextlib.contextmanager
    def _blaming_the_file(self) -> Iterator[None]:
        try:
            yield
        except pickle.UnpicklingError as error:
            raise CheckpointFormatError(f"{self.path} is refused: {_refusal(error)}") from None
        # A damaged pickle makes torch raise nearly anything.
        except Exception as error:
            if isinstance(error, Error | MemoryError) or error is self._into.failure:
                raise
            reason = str(error).partition("\n")[0] or type(error).__name__
            text = f"{self.path} is not a whole file of torch.save: {reason:.300}"
            raise CheckpointFormatError(text) from error

    def _unpickle(self, provide: Callable[[str], torch.Tensor]) -> Any:
        def provide_known(name: str) -> torch.Tensor:
            if name not in self.records:
                raise ValueError(f"it lacks the record {name}")
            return provide(name)

        # `torch.load` is this call on a reader of its own, which would read the storages too.
        load: Callable[..., Any] = torch.serialization._load
        # Newer releases check sparse tensors only when they are told this.
        options = {"weights_only": True} if "weights_only" in _LOAD_PARAMETERS else {}
        reader = _Reader(self._reader, provide_known)
        with self._blaming_the_file():
            return load(reader, _stay, _weights_only_unpickler, encoding="utf-8", **options)

    def outline(self) -> tuple[Any, dict[int, str]]:
        """Give the state on the meta device, and the record of each storage by torch's handle."""
        self._metas = {
            name: torch.empty(length, dtype=torch.uint8, device="meta")
            for name, (_, length) in self.records.items()
        }
        handles = {meta.untyped_storage()._cdata: name for name, meta in self._metas.items()}
        return self._unpickle(self._metas.__getitem__), handles

    def load(self) -> Any:
        """Give the state, with every storage at the destination."""
        if self.obstacle:
            return self.load_by_torch(self.obstacle)
        loaded: dict[str, torch.Tensor] = {}

        # Most files that need code are refused before their first storage.
        def provide(name: str) -> torch.Tensor:
            if not loaded:
                records = self.records.items()
                entries: list[Entry] = [
                    (it, "uint8", [n], self.path, at) for it, (at, n) in records
                ]
                loaded.update(self._into.read(self.path, entries))
            return loaded[name]

        state = self._unpickle(provide)
        self.check_is_unchanged()
        return state

    def load_by_torch(self, reason: str, *, is_private: bool = False) -> Any:
        """Have torch read the storages, to the destination or else to private host memory."""
        into, nbytes = self._into, 0
        is_host = into.empty([0], torch.uint8).is_cpu
        if into.strict and not is_host:
            raise CopyRefusedError(f"strict mode refuses the fallback for {self.path}: {reason}")

        def place(storage: torch.UntypedStorage, _: str) -> torch.UntypedStorage:
            nonlocal nbytes
            nbytes += storage.nbytes()
            if is_private:
                return storage
            lent = into.empty([storage.nbytes()], torch.uint8)
            # In the old format torch reads into the storage that this returns.
            if not getattr(storage, "_torch_load_uninitialized", False):
                lent.copy_(bytes_of(storage))
            return lent.untyped_storage()

        self._file.seek(0)
        with self._blaming_the_file():
            state = torch.load(self._file, place, weights_only=True, mmap=False)  # type: ignore[arg-type]
        into.count(Transfer(path="host" if is_host else "fallback", nbytes=nbytes, reason=reason))
        if into.progress:
            into.progress(nbytes, nbytes)
        return state

    def check_is_unchanged(self) -> None:
        """Fail unless the bytes, which are read by path, belong to the structure."""
        with contextlib.suppress(OSError):
            if _stamp(os.stat(self.path)) == self._stamp:
                return
        raise os_error(None, f"cannot read {self.path}: it changed while it was loading")


_LOAD_PARAMETERS = inspect.signature(torch.serialization._load).parameters


def _refusal(error: pickle.UnpicklingError) -> str:
    """Shorten torch's reason, which comes in the middle of a page of advice."""
    if needed := re.search(r"GLOBAL (\S+)", str(error)):
        return (
            f"it needs {needed[1]:.200}, which torch's weights_only loader does not allow; if you "
            "trust the file, allow that with torch.serialization.add_safe_globals"
        )
    reason = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
    return (
        f"torch cannot safely load it ({reason.partition('. ')[0]:.300}); if you trust the file, "
        "load it with torch and save it again"
    )


def _stay(storage: torch.UntypedStorage, _: str) -> torch.UntypedStorage:
    return storage


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
