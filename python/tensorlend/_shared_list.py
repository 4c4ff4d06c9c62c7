"""`SharedList`."""

import io
import operator
import pickle
import pickletools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar, overload

from . import _native
from ._errors import UnsupportedError
from ._native import Pool, Tensor
from ._passing import Reduced, is_spawning

Record = TypeVar("Record", covariant=True)


# Hashing a tuple recurses with no limit, so a peer's deeply nested one would overflow the stack.
_MOST_TUPLES = 10_000
_REMEDY = "if you trust its sender, read from `allow_pickle()` of it"


class SharedList(Sequence[Record]):
    """A read-only sequence in one lent buffer, so that all processes have one copy of its records.

    A list's records are copied into each worker that reads them, since a read writes their
    reference counts. Here each record is a pickle, and every read gives a new object.

        >>> records = tl.SharedList({"id": number} for number in range(1000))
        >>> len(records), records[-1]
        (1000, {'id': 999})
        >>> tl.redeem(tl.export(records))[3]  # In this process or any other.
        {'id': 3}
    """

    __slots__ = ("_allows_pickle", "_buffer", "_positions")

    def __init__(self, iterable: Iterable[Record] = (), *, pool: Pool | None = None) -> None:
        self._open(_native.pack_records(map(_dumps, iterable), pool), True)

    def _open(self, buffer: Tensor, allows_pickle: bool) -> None:
        self._buffer, self._allows_pickle = buffer, allows_pickle
        self._positions = range(_native.count_records(buffer))

    @staticmethod
    def _over(buffer: Tensor, allows_pickle: bool) -> "SharedList[Any]":
        made: SharedList[Any] = object.__new__(SharedList)
        made._open(buffer, allows_pickle)
        return made

    def allow_pickle(self) -> "SharedList[Record]":
        """Give the same list, with records of any class readable. Reading them can run any code.

        A list that came by a token or a connection otherwise reads only built-in types and NumPy's.
        """
        return self._over(self._buffer, True)

    def __len__(self) -> int:
        return len(self._positions)

    @overload
    def __getitem__(self, index: int) -> Record: ...
    @overload
    def __getitem__(self, index: slice) -> list[Record]: ...
    def __getitem__(self, index: int | slice) -> Record | list[Record]:
        if isinstance(index, slice):
            return list(map(self._read, self._positions[index]))
        if not -len(self) <= (position := operator.index(index)) < len(self):
            raise IndexError(f"index {position} is not in a SharedList of {len(self)} records")
        return self._read(self._positions[position])

    def __iter__(self) -> Iterator[Record]:
        return map(self._read, self._positions)

    def _read(self, position: int) -> Record:
        data = _native.read_record(self._buffer, position)
        record: Record = pickle.loads(data) if self._allows_pickle else _DataReader(data).load()
        return record

    def __repr__(self) -> str:
        return f"<tensorlend.SharedList of {len(self)} records in {self._buffer.nbytes} bytes>"

    def __reduce__(self) -> Reduced:
        if is_spawning():
            return reduce_by_lending(self)
        records = [_native.read_record(self._buffer, position) for position in self._positions]
        return _from_pickles, (records, self._allows_pickle)


_native.set_list_class(SharedList)


def reduce_by_lending(records: SharedList[Any]) -> Reduced:
    """Reduce for a pickler that can lend a `Tensor`."""
    return SharedList._over, (records._buffer, records._allows_pickle)


# Saved pickles name this function, so its module, name and arguments must stay.
def _from_pickles(records: list[bytes], allows_pickle: bool) -> SharedList[Any]:
    return SharedList._over(_native.pack_records(records, None), allows_pickle)


class _Writer(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        """Write NumPy's values as plain bytes, since its own pickles are not safe to read."""
        numpy = sys.modules.get("numpy")
        is_array = numpy is not None and type(obj) is numpy.ndarray
        if numpy is None or not (is_array or isinstance(obj, numpy.generic)):
            return NotImplemented
        if obj.dtype.kind not in "biufcSUMm" or obj.itemsize == 0 or obj.dtype.isbuiltin == 2:
            return NotImplemented
        return _numpy_value, (obj.tobytes(), obj.dtype.str, obj.shape if is_array else None)


# Records name this function, so its module, name and arguments must stay.
def _numpy_value(data: bytes, dtype: str, shape: tuple[int, ...] | None) -> Any:
    import numpy

    flat = numpy.frombuffer(data, dtype)
    return flat[0] if shape is None else flat.reshape(shape).copy()


def _dumps(record: object) -> bytes:
    _Writer(stream := io.BytesIO(), 5).dump(record)
    return stream.getvalue()


class _DataReader(pickle.Unpickler):
    """Reads a pickle that needs no code but what makes plain data."""

    _ALLOWED = frozenset(
        [("builtins", name) for name in ("complex", "range", "slice")]
        + [("collections", "OrderedDict"), (__name__, _numpy_value.__name__)]
    )

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        if len(data) > _MOST_TUPLES:
            tuples = sum(code.name.startswith("TUPLE") for code, _, _ in pickletools.genops(data))
            if tuples > _MOST_TUPLES:
                raise UnsupportedError(f"the record has over {_MOST_TUPLES} tuples; {_REMEDY}")

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in self._ALLOWED:
            raise UnsupportedError(
                f"the record needs {module}.{name}, and a list from a token or a connection runs "
                f"no code; {_REMEDY}"
            )
        found = super().find_class(module, name)
        # A pickle can set attributes of what it is given, so it gets an object of its own.
        return lambda *args: found(*args)
