"""What the tests share. It imports neither torch nor NumPy."""

import contextlib
import functools
import multiprocessing
import os
import re
import resource
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import needs

ROOT = Path(__file__).parents[2]
START_METHODS = ["fork", "forkserver", "spawn"]
MIB = 1 << 20
# Seconds. Only a hang takes this long, however busy the machine is.
TIMEOUT = 120


@contextlib.contextmanager
def child(target, *args, context="fork", exitcode=0):
    """Run `target` in a process for as long as the block runs, then check how it ended."""
    if isinstance(context, str):
        context = multiprocessing.get_context(context)
    process = context.Process(target=target, args=args)
    process.start()
    try:
        yield process
        process.join(TIMEOUT)
        assert process.exitcode == exitcode
    finally:
        process.kill()
        process.join()


def run_in_child(target, *args, **options):
    with child(target, *args, **options):
        pass


def run(*command, check=True, timeout=2 * TIMEOUT, **options):
    command = [str(word) for word in command]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert not check or done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done


def build_c_library(library, source, *flags):
    run(os.environ.get("CC", "cc"), "-shared", "-fPIC", *flags, "-o", library, source)
    return str(library)


def python(source, *args):
    """The command that runs `source` in a new interpreter."""
    return [sys.executable, "-c", textwrap.dedent(source), *map(str, args)]


def examples_in(page):
    """The Python blocks of a Markdown page."""
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def with_small_dev_shm(*command, mib=64):
    """`command` in a mount namespace of its own, where /dev/shm is as small as in a container."""
    unshare = ["unshare", "--mount"] + (["--map-root-user"] if os.geteuid() else [])
    script = f'mount -t tmpfs -o size={mib}m tmpfs /dev/shm && exec "$@"'
    prefix = [*unshare, "sh", "-c", script, "sh"]
    if run(*prefix, "true", check=False).returncode:
        needs.skip_for("namespaces")
    return [*prefix, *command]


def in_container(test):
    """Run the test in a new interpreter, with a /dev/shm of 16 MiB and 1,024 descriptors.

    Its arguments must be ones that `repr` can write.
    """

    @functools.wraps(test)
    def wrapper(**arguments):
        source = f"""
            import sys
            sys.path.insert(0, {str(Path(__file__).parent)!r})
            import support, {test.__module__}
            support.limit_descriptors(1024)
            {test.__module__}.{test.__name__}.__wrapped__(**{arguments!r})
        """
        run(*with_small_dev_shm(*python(source), mib=16))

    return wrapper


def dev_shm_bytes():
    usage = os.statvfs("/dev/shm")
    return (usage.f_blocks - usage.f_bfree) * usage.f_frsize


def limit_descriptors(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, count))


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


def mappings():
    return len(Path("/proc/self/maps").read_text().splitlines())


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def wait_until_asleep(pid):
    """Until the process's main thread has stayed in a blocking call for a while."""

    def is_asleep():
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "S"

    for _ in range(5):
        wait_until(is_asleep)
        time.sleep(0.02)
