"""Orders the saves to one path, across processes that may be stopped or killed at any step.

A save that will finish in the background first makes a *claim*: a hidden folder beside the path,
numbered after the others. Its writer fills a file in there, and renames that to the path. A newer
save *voids* the older claims by renaming them, so their writers' renames fail. Nobody takes a lock,
so a writer that is stopped holds up no other.
"""

import contextlib
import hashlib
import os
import re
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

_NAME = re.compile(
    r"\.tensorlend-(?P<target>\w+)-(?P<number>[0-9]+)-(?P<writer>\w+-(?P<pid>[0-9]+))-\w+"
    r"\.(?P<stage>saving|void)"
)
# The claim of a writer that this process cannot see is abandoned after this many seconds.
_STALE_AFTER = 24 * 60 * 60


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]


def _pid_space() -> str:
    """Name the boot and the PID namespace, within which a process id has its meaning."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return _digest(boot + os.readlink("/proc/self/ns/pid"))
    except OSError:
        return "unknown"


def _look_up(pid: int) -> tuple[str, str]:
    """Give a process's state, and a name that a later process with its id will not have."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
        return fields[0], f"{_pid_space()}_{fields[19]}-{pid}"
    except (OSError, IndexError):
        return "X", f"unknown-{pid}"


class Claim:
    """The place of one unfinished save among those to its path."""

    def __init__(self, folder: str) -> None:
        match = _NAME.fullmatch(os.path.basename(folder))
        assert match is not None
        self.folder = folder
        self.target, self.order = match["target"], (int(match["number"]), folder)
        self.is_pending = match["stage"] == "saving"
        self._writer, self._pid = match["writer"], int(match["pid"])
        self._void = folder.rpartition(".")[0] + ".void"

    def _state_of_writer(self) -> str | None:
        if self._writer.partition("_")[0] != _pid_space():
            return None
        state, writer = _look_up(self._pid)
        return state if writer == self._writer else "X"

    def is_being_written(self) -> bool:
        """Whether the save is unfinished, and its writer is known to be at work."""
        return self._state_of_writer() not in (None, *"TtXZ") and os.path.lexists(self.folder)

    def is_abandoned(self) -> bool:
        if (state := self._state_of_writer()) is not None:
            return state in "XZ"
        with contextlib.suppress(OSError):
            return time.time() - os.lstat(self.folder).st_mtime > _STALE_AFTER
        return False

    def void(self, path: str) -> None:
        """Make sure that from now on this save cannot replace the file at `path`."""
        with contextlib.suppress(FileNotFoundError):
            os.rename(self.folder, self._void)
        # The writer's rename may have looked up the folder already.
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(self._void, os.path.basename(path)))

    def is_void(self) -> bool:
        return os.path.lexists(self._void)

    def remove(self) -> None:
        for folder in (self.folder, self._void):
            shutil.rmtree(folder, ignore_errors=True)


def _in(folder: str) -> list[Claim]:
    try:
        names = os.listdir(folder)
    except OSError:
        # Whoever goes on to use the path reports what is wrong with it.
        return []
    return [Claim(os.path.join(folder, name)) for name in filter(_NAME.fullmatch, names)]


def resolve(path: str | os.PathLike[str]) -> str:
    """Give a form of the path that survives a change of directory, or of a link to its folder."""
    folder, name = os.path.split(os.fsdecode(path))
    return os.path.join(os.path.realpath(folder), name)


def pending(path: str, *, sweeps: bool = False) -> list[Claim]:
    """List the claims to `path`. `sweeps` removes what killed writers have left in its folder."""
    found, target = [], _digest(os.path.basename(path))
    for claim in _in(os.path.dirname(path)):
        if claim.is_abandoned():
            if sweeps:
                claim.remove()
        elif claim.is_pending and claim.target == target:
            found.append(claim)
    return found


def wait_for(claims: Iterable[Claim]) -> None:
    """Return once each of the saves has ended, or has a writer that cannot be waited for."""
    for claim in claims:
        while claim.is_being_written():
            time.sleep(0.01)


def wait_to_load(path: str | os.PathLike[str]) -> None:
    """Wait for the saves to `path`, or into it if it is a folder, and to the targets of links."""
    wait_for(pending(resolve(path)))
    wait_for(claim for claim in _in(os.fsdecode(path)) if claim.is_pending)
    links = [os.fsdecode(path)] if os.path.islink(path) else []
    with contextlib.suppress(OSError), os.scandir(os.fsdecode(path)) as entries:
        links += [entry.path for entry in entries if entry.is_symlink()]
    # The links of a Hugging Face snapshot all lead to one folder, which is listed once.
    targets = [os.path.split(os.path.realpath(link)) for link in links]
    wanted = {(folder, _digest(name)) for folder, name in targets}
    for folder in {folder for folder, _ in targets}:
        wait_for(it for it in _in(folder) if it.is_pending and (folder, it.target) in wanted)


def next_for(path: str, writer_pid: int) -> Claim:
    """Name a claim that is newer than all the unfinished ones. It counts once its folder exists."""
    number = 1 + max((claim.order[0] for claim in pending(path, sweeps=True)), default=0)
    parent, name = os.path.split(path)
    parts = _digest(name), str(number), _look_up(writer_pid)[1], os.urandom(4).hex()
    return Claim(os.path.join(parent, f".tensorlend-{'-'.join(parts)}.saving"))
