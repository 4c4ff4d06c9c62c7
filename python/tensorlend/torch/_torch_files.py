"""Loads the tensors of `torch.save` files and states by name, as `load` does safetensors."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from .. import _native
from .._checkpoints import Checkpoint, Path, Slices
from .._errors import CheckpointFormatError, InvalidError, UnsupportedError
from ._aliases import with_signs
from ._state_entries import NAMED_DTYPES, layout_of
from ._state_format import DTYPES, name_of, reach
from ._torch_archive import Archive, Destination, Entry

# Each file, with the tensors that an index puts in it.
Files = Sequence[tuple[Path, list[str]]]


def load(
    path: Path,
    files: Files,
    into: Destination,
    names: Iterable[str] | None = None,
    dtype: object = None,
    slices: Slices | None = None,
    lenient: bool = False,
) -> Checkpoint[torch.Tensor]:
    """Load the checkpoint at `path`, which is made of `files`."""
    wanted = None if names is None else set(names)
    listed = {name: file for file, in_file in files for name in in_file}
    if wanted is not None and wanted <= listed.keys():
        files = [(file, in_file) for file, in_file in files if not wanted.isdisjoint(in_file)]
    plan = _Plan(into, dtype, slices or {}, wanted is not None)
    found: dict[str, Path] = {}
    archives = []
    for file, in_file in files:
        with Archive.open(file, into) as archive:
            state, records = _survey(archive, plan.is_selective)
        archives.append(archive)
        if absent := [name for name in in_file if name not in state]:
            if not lenient:
                raise InvalidError(
                    f"{file} has no tensor {absent[0]!r}, which its index puts there; correct the "
                    "index, or load with lenient=True to ignore that"
                )
            listed = {name: listed[name] for name in listed.keys() - absent}
        for name, tensor in state.items():
            if (wanted is None or name in wanted) and listed.get(name, file) == file:
                _check_is_dense(file, name, tensor)
                if found.setdefault(name, file) != file:
                    raise CheckpointFormatError(f"{file} has {name!r}, as {found[name]} does")
                plan.add(name, tensor, archive, records)
    if absent := sorted(set(plan.slices if wanted is None else wanted) - found.keys()):
        raise InvalidError(f"{path} has no tensor {absent[0]!r}")
    tensors = plan.carry_out(path)
    for archive in archives:
        archive.check_is_unchanged()
    return Checkpoint({name: tensors[name] for name in found}, transfers=into.transfers)


def select(
    path: Path,
    state: object,
    into: Destination,
    names: Iterable[str] | None,
    dtype: object,
    slices: Slices | None,
) -> dict[str, torch.Tensor]:
    """Give what `load` would of a state that is already in memory."""
    tensors = _by_name(path, state)
    wanted = None if names is None else set(names)
    plan = _Plan(into, dtype, slices or {}, wanted is not None)
    for name, value in tensors.items():
        if wanted is None or name in wanted:
            tensor = _native.to_torch(value) if isinstance(value, _native.Tensor) else value
            _check_is_dense(path, name, tensor)
            plan.add_loaded(name, tensor, path)
    if absent := sorted(set(plan.slices if wanted is None else wanted) - tensors.keys()):
        raise InvalidError(f"{path} has no tensor {absent[0]!r}")
    return plan.carry_out(path)


def _survey(archive: Archive, is_selective: bool) -> tuple[Any, dict[int, str] | None]:
    """Give a file's dict, and if it is only an outline, the records of its storages."""
    records, obstacle = None, archive.obstacle
    if not obstacle:
        try:
            state, records = archive.outline()
        except CheckpointFormatError as error:
            if not isinstance(error.__cause__, RuntimeError):
                raise
            obstacle = "the file has tensors that the meta device cannot describe"
    if obstacle:
        state = archive.load_by_torch(obstacle, is_private=is_selective)
    return _by_name(archive.path, state), records


def _by_name(file: Path, state: object) -> Mapping[Any, Any]:
    if not isinstance(state, Mapping):
        raise CheckpointFormatError(
            f"{file} holds a {type(state).__name__}, not tensors by name; use load_state"
        )
    return state


def _check_is_dense(file: Path, name: object, value: object) -> None:
    if not isinstance(name, str):
        fault = "is not a name"
    elif not (type(value) is torch.Tensor or type(value) is torch.nn.Parameter):
        fault = f"is a {type(value).__name__}"
    elif value.layout is not torch.strided or value.is_quantized or value.is_nested:
        fault = "is not a dense tensor"
    else:
        return
    raise CheckpointFormatError(
        f"{file} holds more than tensors by name: {name!r} {fault}; use load_state"
    )


def _is_readable(dtype: torch.dtype) -> bool:
    """Whether the loader counts elements of this dtype as torch does."""
    return name_of(dtype) in NAMED_DTYPES or dtype is torch.complex128


def _in_memory_order(subscripts: Any, order: list[int]) -> tuple[Any, list[int]]:
    """Give the subscripts for a tensor permuted by `order`, and how to permute the result back."""
    parts = list(subscripts) if isinstance(subscripts, tuple) else [subscripts]
    at = next((at for at, part in enumerate(parts) if part is ...), len(parts))
    before, after = parts[:at], parts[at + 1 :]
    parts = [*before, *[slice(None)] * (len(order) - len(before) - len(after)), *after]
    if len(parts) > len(order) or any(part is ... for part in parts):
        # The loader says what is wrong with them.
        return subscripts, []
    kept = [dim for dim in order if isinstance(parts[dim], slice)]
    return tuple(parts[dim] for dim in order), sorted(range(len(kept)), key=kept.__getitem__)


class _Plan:
    """The reads that give the wanted tensors. Those that shared a storage share one again."""

    def __init__(self, into: Destination, dtype: object, slices: Slices, has_names: bool) -> None:
        self._into, self._dtype, self.slices = into, dtype, slices
        # A load of nothing has the loader judge the dtype.
        _native.load("", None, None, None, False, False, None, dtype=dtype, entries=[])
        self.is_selective = has_names or dtype is not None or bool(slices)
        # Views that need no slicing, by the file, offset and dtype of their storage.
        self._views: dict[tuple[Path, int, torch.dtype], dict[str, torch.Tensor]] = {}
        # Tensors that the loader slices: the name of the entry, a permutation, and the outline.
        self._parts: dict[str, tuple[str, list[int], torch.Tensor]] = {}
        self._entries: list[Entry] = []
        self._subscripts: dict[str, object] = {}
        self._names_of_parts: dict[object, str] = {}
        self._loaded: dict[str, torch.Tensor] = {}
        self._copies: dict[object, torch.Tensor] = {}

    def add_loaded(self, name: str, tensor: torch.Tensor, source: object) -> None:
        storage, tensor = (source, tensor.untyped_storage()._cdata), tensor.detach()
        self._loaded[name] = self._copy(name, tensor, storage) if self.is_selective else tensor

    def add(
        self, name: str, tensor: torch.Tensor, archive: Archive, records: dict[int, str] | None
    ) -> None:
        if records is None and not tensor.is_meta:
            self.add_loaded(name, tensor, archive)
            return
        if (record := (records or {}).get(tensor.untyped_storage()._cdata)) is None:
            raise CheckpointFormatError(f"{archive.path} has no data for {name!r}; use load_state")
        offset, length = archive.records[record]
        start, size = int(tensor.storage_offset()), tensor.element_size()
        if tensor.numel() and (start + reach(tensor.shape, tensor.stride())) * size > length:
            raise CheckpointFormatError(
                f"{archive.path} is malformed: {name!r} exceeds its storage"
            )
        if name in self.slices and _is_readable(tensor.dtype):
            order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
            order = sorted(order) if tensor.is_contiguous() else order
            if (stored := tensor.permute(order)).is_contiguous():
                subscripts, back = _in_memory_order(self.slices[name], order)
                place = tensor.dtype, stored.shape, archive.path, offset + start * size
                entry = self._names_of_parts.setdefault((place, repr(subscripts)), name)
                if entry == name:
                    self._entries.append((name, *place))
                    self._subscripts[name] = subscripts
                self._parts[name] = entry, back, tensor
                return
        self._views.setdefault((archive.path, offset, tensor.dtype), {})[name] = tensor

    def carry_out(self, path: Path) -> dict[str, torch.Tensor]:
        starts = {}
        for (file, offset, dtype), views in self._views.items():
            spans = [(int(it.storage_offset()), it) for it in views.values() if it.numel()]
            start = min((at for at, _ in spans), default=0)
            end = max((at + reach(it.shape, it.stride()) for at, it in spans), default=0)
            layout = (dtype, [end - start])
            raw = (torch.uint8, [(end - start) * dtype.itemsize])
            starts[first := next(iter(views))] = start
            place = file, offset + start * dtype.itemsize
            self._entries.append((first, *(layout if _is_readable(dtype) else raw), *place))
        if not self._entries:
            return self._loaded
        read = self._into.read(path, self._entries, dtype=self._dtype, slices=self._subscripts)
        for name, (entry, back, outline) in self._parts.items():
            part = read[entry].permute(back)
            self._loaded[name] = with_signs(part, outline.is_conj(), outline.is_neg())
        for (*_, dtype), views in self._views.items():
            flat = read[first := next(iter(views))]
            for name, outline in views.items():
                view = flat.new_empty(0, dtype=flat.dtype if _is_readable(dtype) else dtype)
                at = outline.storage_offset() - starts[first] if outline.numel() else 0
                view.set_(flat.untyped_storage(), at, outline.shape, outline.stride())
                view = with_signs(view, outline.is_conj(), outline.is_neg())
                self._loaded[name] = self._copy(name, view, first) if name in self.slices else view
        return self._loaded

    def _copy(self, name: str, tensor: torch.Tensor, storage: object) -> torch.Tensor:
        """Slice and convert a tensor in memory, where its read could not."""
        if name in self.slices:
            tensor = _slice(name, tensor, self.slices[name])
        key = storage, layout_of(tensor)
        if key not in self._copies:
            copy = self._into.empty(tensor.shape, _converted(tensor.dtype, self._dtype))
            self._copies[key] = copy.copy_(tensor)
        return self._copies[key]


def _slice(name: str, tensor: torch.Tensor, subscripts: Any) -> torch.Tensor:
    parts = subscripts if isinstance(subscripts, tuple) else (subscripts,)
    if not all(isinstance(it, slice) or type(it) is int or it is ... for it in parts):
        raise UnsupportedError(f"cannot slice {name!r} by {subscripts!r}")
    try:
        return tensor[parts]
    except (IndexError, ValueError, TypeError) as error:
        raise InvalidError(f"cannot slice {name!r}: {error}") from None


def _converted(stored: torch.dtype, wanted: object) -> torch.dtype:
    """Give the dtype that the loader would give."""
    if wanted is None:
        return stored
    is_plain = stored.is_floating_point and _is_readable(stored) and "e8m0" not in name_of(stored)
    return DTYPES[_native.empty(0, wanted).dtype] if is_plain else stored
