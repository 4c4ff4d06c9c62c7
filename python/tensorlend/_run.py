"""`python -m tensorlend run`."""

import argparse
import errno
import os
import shutil
import signal
import sys
from collections.abc import Sequence
from pathlib import Path


def run(arguments: Sequence[str]) -> int:
    """Become the command in `arguments`. Return a shell's status for one that cannot be run."""
    parser = argparse.ArgumentParser(
        prog="python -m tensorlend run",
        usage="%(prog)s [-h] -- COMMAND ...",
        description="Run a command with tensorlend.torch.install() in force in every Python "
        "process that imports torch.",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a program and its arguments")
    command = parser.parse_args(arguments).command
    command = command[1:] if command[:1] == ["--"] else command
    if not command or not command[0]:
        parser.error("no command was given")
    folders = [str(Path(__file__).with_name("_site")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    # Python ignores these, which the command would inherit.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        # `execvp` reports a closed folder on the path, which `su` often leaves there, as a refusal.
        is_missing = os.sep not in command[0] and not shutil.which(command[0], os.F_OK)
        code = errno.ENOENT if is_missing else error.errno or errno.EIO
        print(f"tensorlend: cannot run {command[0]}: {os.strerror(code)}", file=sys.stderr)
        return 127 if code == errno.ENOENT else 126
