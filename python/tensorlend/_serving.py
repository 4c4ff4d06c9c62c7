"""Serving weights from this process, or from a background process that outlives it."""

import atexit
import contextlib
import os
import pathlib
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from . import _devices, _native
from ._checkpoints import Path
from ._errors import ClosedError, PeerError, UnsupportedError
from ._native import Tensor

# What to serve and how, in values that a connection takes.
Request = dict[str, Any]


class Server:
    """What `serve` gives. It serves until it is closed or its process ends, referred to or not."""

    path: pathlib.Path
    """The absolute path of the socket."""
    pid: int
    """The process that serves."""

    _starter: int

    @property
    def closed(self) -> bool:
        """Whether `close` has been called, or the background process has ended."""
        return self not in _open

    def close(self) -> None:
        """Stop serving, and remove the socket. Clients keep what they have.

        In a forked child this leaves the parent's server running.
        """
        stop = _open.pop(self, None)
        if stop is not None and self._starter == os.getpid():
            stop()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"in process {self.pid}"
        return f"<tensorlend.Server at {str(self.path)!r}, {state}>"


# The servers that are running, each with the function that stops it.
_open: dict[Server, Callable[[], object]] = {}


@atexit.register
def _remove_sockets() -> None:
    for server in list(_open):
        if server.pid == os.getpid():
            server.close()


def serve(
    tensors_or_path: Mapping[str, object] | Path,
    socket_path: Path,
    detach: bool = False,
    *,
    device: object = None,
    dtype: object = None,
    metadata: Mapping[str, str] | None = None,
    strict: bool = False,
    allow_users: Iterable[int] = (),
) -> Server:
    """Lend one write-sealed copy of some weights to every process that calls `attach`.

    The weights are a checkpoint's path, or any library's tensors by name. Tensors are copied, tied
    ones once, so the caller may then change or drop its own. They stay on their devices unless
    `device` names another. Their `metadata` defaults to that of a `Checkpoint`. `dtype` converts a
    file's floating-point tensors.

    With `detach`, a background process has the copy, and serves it until `close` or SIGTERM.
    `tensorlend ps` lists that process. `strict` refuses a client that would need a copy, and
    `allow_users` admits other users.

        >>> with tl.serve({"bias": np.ones(3)}, "weights.sock"):
        ...     tl.attach("weights.sock")["bias"]  # In this process or any other.
        <tensorlend.Tensor float64 [3] on cpu, frozen>
    """
    request, sources = _describe(tensors_or_path, device, dtype, metadata)
    request["socket"] = _absolute(socket_path)
    request["options"] = {"strict": strict, "allow_users": list(allow_users)}
    server = Server()
    server.path, server._starter = pathlib.Path(os.fsdecode(request["socket"])), os.getpid()
    if detach:
        process = _start_in_background(request, sources)
        server.pid, _open[server] = process.pid, lambda: _end(process)
        threading.Thread(target=_reap, args=(process, server), daemon=True).start()
    else:
        server.pid, _open[server] = os.getpid(), start(request, sources, is_dedicated=False).close
    return server


def _absolute(path: Path) -> bytes:
    """Unlike `abspath`, keep each `..`, which may follow a symbolic link."""
    name = os.fsencode(path)
    return name if os.path.isabs(name) else os.path.join(os.getcwdb(), name)


def _describe(
    weights: Mapping[str, object] | Path,
    device: object,
    dtype: object,
    metadata: Mapping[str, str] | None,
) -> tuple[Request, list[Tensor]]:
    target = None if device is None else _native.Pool(device).device
    if isinstance(weights, str | os.PathLike):
        if metadata is not None:
            raise UnsupportedError("metadata is for tensors; a file is served with its own")
        name = None if dtype is None else _native.empty(0, dtype).dtype
        return {"path": _absolute(weights), "device": target, "dtype": name}, []
    if dtype is not None:
        raise UnsupportedError("dtype is for a file; convert tensors before serving them")
    if not isinstance(weights, Mapping):
        kind = type(weights).__name__
        raise UnsupportedError(
            f"expected a path, or tensors by name as in a state dict, not {kind}"
        )
    metadata = dict(getattr(weights, "metadata", {}) if metadata is None else metadata)
    for text in (*weights, *metadata, *metadata.values()):
        if not isinstance(text, str):
            raise UnsupportedError(f"names and metadata must be strings, and {text!r} is not one")
    sources, positions = _native.distinct(list(weights.items()))
    places = [(target or source.device, source.dtype, source.shape) for source in sources]
    names = dict(zip(weights, positions, strict=True))
    return {"places": places, "names": names, "metadata": metadata}, sources


def start(request: Request, sources: Iterable[Tensor], is_dedicated: bool) -> _native.Serving:
    # Listening comes before the load, so that a taken path fails at once and early clients wait.
    serving = _native.Serving(os.fsdecode(request["socket"]), is_dedicated, request["options"])
    try:
        if "path" in request:
            serving.load(os.fsdecode(request["path"]), request["device"], request["dtype"])
        else:
            serving.copy(request["places"], sources, request["names"], request["metadata"])
    except BaseException:
        serving.close()
        raise
    return serving


def _start_in_background(request: Request, sources: list[Tensor]) -> "subprocess.Popen[bytes]":
    """Start `_detached.py`, and wait until it serves.

    That process makes the sealed copy, so that it owns the memory. A private tensor is copied on
    its way there, and the small capacity lets only a few such copies exist at a time.
    """
    here, there = _native.pipe(capacity=1, pool=_native.Pool(name="connection"))
    plugins = [args[0] for call, args in _devices._setup if call is _devices.load_plugin]
    search = {"PYTHONPATH": map(os.path.abspath, sys.path), "TENSORLEND_PLUGINS": plugins}
    with here:
        with there:
            process = subprocess.Popen(
                [sys.executable, "-m", "tensorlend._detached"],
                stdin=there._pass()[0],
                # Whoever reads the caller's output to its end must not wait for the server.
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=os.environ | {name: os.pathsep.join(paths) for name, paths in search.items()},
                start_new_session=True,
            )
        try:
            _hand_over(here, [request, *sources], process)
        except BaseException:
            here.close()
            _end(process)
            raise
    return process


def _hand_over(
    connection: _native.Connection, items: list[object], process: "subprocess.Popen[bytes]"
) -> None:
    # A process that has hung up may have said why first.
    with contextlib.suppress(ClosedError):
        for item in items:
            connection.send(item)
    try:
        failure = connection.recv()
    except ClosedError:
        text = f"the background server ended with status {process.wait()} before it was ready"
        raise PeerError(text) from None
    if failure is not None:
        raise pickle.loads(failure)


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.terminate()
    process.send_signal(signal.SIGCONT)
    process.wait()


def _reap(process: "subprocess.Popen[bytes]", server: Server) -> None:
    """Wait for the server's end, so that it leaves no zombie if it is stopped from outside."""
    process.wait()
    _open.pop(server, None)
