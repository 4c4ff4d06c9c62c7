"""The process that writes the snapshots of `save_async`. It imports neither torch nor NumPy.

A save is two messages. The first names its claim before the trainer makes that, so that no kill
leaves one behind. The second has the path, the tensors and the metadata, and is answered with
`None` or a pickled error. If the trainer cannot hand a save over, it sends a list of the path and
the reason, for the writer to report in case the trainer is killed. A message of `None` says that
the trainer is exiting, and reports failures itself.
"""

import contextlib
import errno
import os
import pickle
import sys

from . import _checkpoints, _claims, _native
from ._errors import ClosedError, Error, os_error
from ._native import Tensor


def failure_to_write(path: str, error: Exception, claim: _claims.Claim | None) -> Exception:
    """Give an error in the words of a save, with the path that the user knows."""
    if not isinstance(error, OSError):
        return error
    reason = error.strerror or str(error)
    if claim is None or not isinstance(error, Error):
        return os_error(error.errno, f"cannot write {path}: {reason}")
    return os_error(error.errno, reason.replace(f"/{os.path.basename(claim.folder)}", ""))


def report(path: str, error: object) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(f"tensorlend: save_async did not save {path}: {error}", file=sys.stderr, flush=True)


def _sync_folder(path: str) -> None:
    try:
        folder = os.open(os.path.dirname(path), os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        # Some folders cannot be opened, and some file systems sync none.
        if error.errno not in (errno.EACCES, errno.EINVAL):
            raise


def _write(
    path: str, claim: _claims.Claim, tensors: dict[str, Tensor], metadata: dict[str, str]
) -> Exception | None:
    file = os.path.join(claim.folder, os.path.basename(path))
    try:
        # The saver replaces a link, but checks its target and takes over the target's owner and
        # mode. A file system without links has no owners or modes either.
        with contextlib.suppress(OSError):
            os.symlink(path, file)
        _checkpoints.save_file(tensors, file, metadata)
        for other in _claims.pending(path):
            if other.order < claim.order:
                other.void(path)
        os.rename(file, path)
        _sync_folder(path)
    except Exception as error:
        if not claim.is_void():
            return failure_to_write(path, error.with_traceback(None), claim)
    finally:
        claim.remove()
    return None


def main() -> None:
    """Serve the connection whose descriptor is the first argument, until the trainer has gone."""
    descriptor = int(sys.argv[1])
    trainer = _native.open_connection(descriptor)
    os.close(descriptor)
    claim = None
    unreported: tuple[str, object] | None = None
    with contextlib.suppress(ClosedError):
        while (request := trainer.recv()) is not None:
            if isinstance(request, bytes):
                claim = _claims.Claim(os.fsdecode(request))
                continue
            if isinstance(request, list):
                unreported = os.fsdecode(request[0]), os.fsdecode(request[1])
                continue
            assert claim is not None
            error = _write(path := os.fsdecode(request[0]), claim, *request[1:])
            # The answer tells the trainer that the snapshot's memory is free.
            del request
            unreported = (path, error) if error else None
            with contextlib.suppress(ClosedError):
                trainer.send(error and pickle.dumps(error))
        return
    if claim is not None:
        claim.remove()
    if unreported:
        report(*unreported)
