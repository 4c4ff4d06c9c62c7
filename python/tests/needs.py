"""What a test may need of the machine. Without it the test skips, and names the remedy.

Mark the test with `pytest.mark.needs("name", ...)`, or call `require` in pytest's own process.
"""

import functools
import subprocess
import sys

import pytest

OLDEST_TORCH = "needs torch 2.5: run `cargo xtask test` with Python 3.10 or micromamba on the PATH"

_NAMESPACES = (
    "user namespaces: on Ubuntu, run `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`;"
    " in Docker, add `--privileged`"
)
_SANITIZED = """
    program=$(mktemp) && trap 'rm -f "$program"' EXIT
    echo 'int main() { std::string text(99, 0); }' |
        c++ -x c++ -include string -fsanitize=address -o "$program" - && "$program"
"""
_VULKAN = "import tensorlend; assert tensorlend.devices('vulkan')"
_MODELS = (
    "import huggingface_hub as hub; hub.hf_hub_download('openai-community/gpt2', 'config.json')"
)

# For each need, a command that succeeds where it is met, and what to say where it is not.
_NEEDS = {
    "c++": (["sh", "-c", _SANITIZED], "a C++ compiler with AddressSanitizer: install g++"),
    "cmake": (["sh", "-c", "cmake --version && make --version"], "CMake: install cmake and make"),
    "git": (["git", "--version"], "git: install git"),
    "ip": (["sh", "-c", "PATH=$PATH:/usr/sbin:/sbin ip -Version"], "ip: install iproute2"),
    "models": ([sys.executable, "-c", _MODELS], "a network, to download models from their hub"),
    "namespaces": (["unshare", "--map-root-user", "--mount", "--net", "true"], _NAMESPACES),
    "pkg-config": (["pkg-config", "--version"], "pkg-config: install pkg-config"),
    "vulkan": ([sys.executable, "-c", _VULKAN], "a Vulkan driver: install mesa-vulkan-drivers"),
}


@functools.cache
def _is_met(name):
    try:
        return subprocess.run(_NEEDS[name][0], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def skip_for(name):
    pytest.skip(f"needs {_NEEDS[name][1]}")


def require(*names):
    for name in names:
        if not _is_met(name):
            skip_for(name)
