"""The trainer's side of `save_async`: its writer process, its futures, and its exit."""

import atexit
import contextlib
import multiprocessing.util
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent import futures
from typing import Any

from . import _claims, _native, _writer
from ._errors import ClosedError, Error, TimedOutError
from ._native import Pool, Tensor

# Seconds for which a snapshot's memory is kept for the next. Fresh pages cost several copies.
_WARM_FOR = 30 * 60
# What a terminal or a scheduler sends to a whole job. The writer ends by itself once it is done.
_BLOCKED = [signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM]
_BLOCKED += [signal.SIGUSR1, signal.SIGUSR2]
# The writer must run this copy of the package, and nothing from the current directory.
_BOOT = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[2]]; "
    "import tensorlend._writer as writer; writer.main()"
)


class _Process:
    """A writer, and the connection to it."""

    def __init__(self) -> None:
        self.connection, there = _native.pipe()
        descriptor = there._pass()[0]
        packages = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
        unwanted = ("PYTHONPATH", "PYTHONINSPECT", "TENSORLEND_PLUGINS")
        # A new process inherits the mask, so no signal can come before it is ready for one.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-S", "-c", _BOOT, str(descriptor), packages],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[descriptor],
                env={name: value for name, value in os.environ.items() if name not in unwanted},
                start_new_session=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            there.close()

    def call(self, method: Callable[..., Any], *args: object) -> Any:
        """Send or receive, for as long as the writer lives."""
        with contextlib.suppress(ClosedError):
            # If it dies before it has opened its end, a process forked meanwhile hides the hang-up.
            while (is_alive := self.process.poll() is None) or self.connection.poll():
                with contextlib.suppress(TimedOutError):
                    return method(*args, 1.0)
                if not is_alive:
                    break
        status = self.process.wait()
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        raise Error(f"the writer process {how}")

    def entrust(self, path: str, error: Exception) -> bool:
        """Have the writer print a failure if this process is killed, and say whether it will."""
        try:
            self.call(self.connection.send, [os.fsencode(path), os.fsencode(str(error))])
        except Exception:
            return False
        return self.process.poll() is None

    def close(self) -> None:
        with contextlib.suppress(ClosedError):
            self.connection.send(None)
        self.connection.close()
        self.process.wait()


class _Future(futures.Future[None]):
    """A future whose failure is printed if nobody asks for it."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path, self._unseen = path, list[BaseException]()
        self.set_running_or_notify_cancel()

    def finish(self, error: BaseException | None, is_reported: bool) -> None:
        if error is None:
            self.set_result(None)
        else:
            if not is_reported:
                self._unseen.append(error)
            self.set_exception(error)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._unseen.clear()
        return error

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def report(self) -> None:
        with contextlib.suppress(IndexError):
            _writer.report(self._path, self._unseen.pop())

    __del__ = report


class _Saves:
    """The background saves of one process, of which one is under way at a time."""

    def __init__(self) -> None:
        # It is re-entrant because programs save from signal handlers.
        self._starting = threading.RLock()
        self._using_writer = threading.Lock()
        self._writer: _Process | None = None
        self._pool: Pool | None = None
        self._latest: weakref.ref[_Future] | None = None
        self._threads = weakref.WeakSet[threading.Thread]()
        self._is_exiting = False

    def start(
        self, path: str, metadata: dict[str, str], snapshot: Callable[[Pool], dict[str, Tensor]]
    ) -> futures.Future[None]:
        """Take a snapshot once the last save has ended, and return once it is sent."""
        with self._starting:
            self._wait_for_latest()
            if self._pool is None:
                self._pool = Pool(idle_timeout=_WARM_FOR, name="save_async")
                # A child of `multiprocessing` skips `atexit`.
                multiprocessing.util.Finalize(None, self.finish, exitpriority=0)
            future, is_sent = _Future(path), threading.Event()
            arguments = path, snapshot(self._pool), metadata, future, is_sent
            # On a thread of its own, no signal handler can interrupt the hand-over half way.
            thread = threading.Thread(None, self._save, "tensorlend-save", arguments, daemon=True)
            if not self._is_exiting:
                # Python may refuse new threads before it has told us of its exit.
                with contextlib.suppress(RuntimeError):
                    thread.start()
                    self._threads.add(thread)
            self._latest = weakref.ref(future)
            if thread.ident is None:
                thread.run()
            is_sent.wait()
        if self._is_exiting:
            self.finish()
        return future

    def _wait_for_latest(self) -> None:
        if latest := self._latest and self._latest():
            futures.wait([latest])
            latest.report()

    def _save(
        self,
        path: str,
        tensors: dict[str, Tensor],
        metadata: dict[str, str],
        future: _Future,
        is_sent: threading.Event,
    ) -> None:
        claim, is_reported = None, False
        with self._using_writer:
            try:
                if self._writer is None or self._writer.process.poll() is not None:
                    self._writer = _Process()
                writer = self._writer
                claim = _claims.next_for(path, writer.process.pid)
                writer.call(writer.connection.send, os.fsencode(claim.folder))
                os.mkdir(claim.folder)
                writer.call(writer.connection.send, (os.fsencode(path), tensors, metadata))
                tensors.clear()
                is_sent.set()
                answer = writer.call(writer.connection.recv)
                error = answer and pickle.loads(answer)
            except Exception as failure:
                # A traceback would keep the future, which reports when it is dropped.
                error = _writer.failure_to_write(path, failure.with_traceback(None), claim)
                if claim is not None:
                    claim.remove()
                # Without a writer, nobody else would tell of the failure after a kill.
                if is_reported := not (self._writer and self._writer.entrust(path, error)):
                    _writer.report(path, error)
            finally:
                tensors.clear()
                is_sent.set()
        future.finish(error, is_reported)

    def finish(self) -> None:
        """Wait for the last save and its callbacks, report a failure, and end the writer."""
        self._is_exiting = True
        for thread in set(self._threads) - {threading.current_thread()}:
            thread.join()
        self._wait_for_latest()
        with self._using_writer:
            if self._writer is not None:
                self._writer.close()
                self._writer = None

    def reset_in_child(self) -> None:
        """Leave the parent's writer, and the reports of its failures, to the parent."""
        if self._writer is not None:
            self._writer.process.returncode = 0
        if latest := self._latest and self._latest():
            latest._unseen.clear()
        vars(self).update(vars(_Saves()))


saves = _Saves()
atexit.register(saves.finish)
os.register_at_fork(after_in_child=saves.reset_in_child)
