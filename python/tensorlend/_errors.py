"""The package's exceptions. Each is also the built-in one that a caller would expect."""

import functools
from typing import Any


class Error(Exception):
    """The base of the package's own errors."""


class TimedOutError(Error, TimeoutError):
    """A call's timeout passed. A send that raises this has sent nothing."""


class ClosedError(Error, EOFError, BrokenPipeError):
    """This end is closed, or the peer is gone and everything that it sent has been received."""


class UnsupportedError(Error, TypeError, ValueError):
    """An object, dtype or layout that the call cannot take."""


class InvalidError(Error, ValueError):
    """An argument that cannot work."""


class DeviceError(UnsupportedError, RuntimeError):
    """A device that does not exist, cannot be used here, or has failed."""


class LimitError(Error):
    """A limit was reached. The message names it, and the remedy."""


class BudgetError(LimitError, MemoryError):
    """An allocation would take a pool over its budget."""


class CopyRefusedError(Error):
    """A strict connection or call would have had to copy a tensor."""


class PeerError(Error):
    """The peer is not admitted, has another version, refused a request, or sent malformed data."""


class TokenError(Error, LookupError, ValueError):
    """A token cannot be redeemed, and `fault` says why."""

    fault: str = ""
    """One of spent, expired, revoked, forgotten, forged, damaged, orphaned and undelivered.

    A later release may add others. It is empty in an error that was rebuilt from its text, as a
    DataLoader rebuilds a worker's.
    """


class CheckpointFormatError(Error, ValueError):
    """A file is not a whole, valid checkpoint."""


class EndOfFileError(Error, EOFError):
    """A load would cross the end of the file."""


class CopyWarning(UserWarning):
    """Memory was copied: it could not be lent, or it is frozen and a library might write to it."""


def os_error(errno: int | None, text: str) -> OSError:
    """Make an `Error` that is also the `OSError` for `errno`, such as `FileNotFoundError`."""
    if errno is None:
        return _own(OSError)(text)
    builtin: type = type(OSError(errno, text))
    return _own(builtin)(errno, text)


@functools.cache
def _own(builtin: type[OSError]) -> type[OSError]:
    def reduce(error: OSError) -> tuple[Any, ...]:
        return os_error, (error.errno, error.strerror or str(error))

    return type(builtin.__name__, (Error, builtin), {"__reduce__": reduce})
