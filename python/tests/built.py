"""What the tests need cargo to build.

The user that runs the tests may have no right to build. So its caller runs this file with the names
of the functions below, and passes what it prints in TENSORLEND_TEST_BUILT.
"""

import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

from support import ROOT, run

_BUILDS: dict[str, Callable[[], str]] = {}


def _built(build: Callable[[], str]) -> Callable[[], Path]:
    _BUILDS[build.__name__] = build

    @functools.cache
    def path() -> Path:
        ready = json.loads(os.environ.get("TENSORLEND_TEST_BUILT", "{}"))
        return Path(ready.get(build.__name__) or build())

    return path


def _files(selection: str, name: str) -> list[str]:
    # With the crates and features that the Rust tests select, cargo can reuse their build.
    build = f"cargo build --workspace --exclude tensorlend-bench {selection}"
    for feature in ("half", "ndarray", "serde", "tokio"):
        build += f" --features=tensorlend/{feature}"
    output = run(*build.split(), "--message-format=json", cwd=ROOT, timeout=None).stdout
    messages = map(json.loads, output.splitlines())
    made = (it for it in messages if "filenames" in it and it["target"]["name"] == name)
    return list(next(made)["filenames"])


def _example(name: str) -> str:
    return _files(f"--example {name}", name)[0]


@_built
def cuda_stand_in() -> str:
    """The folder of the stand-in for NVIDIA's libraries."""
    return str(run("cargo", "run", "-q", "-p", "cuda-sim", cwd=ROOT, timeout=None).stdout.strip())


@_built
def mock_rocm_module() -> str:
    return _example("with_mock_rocm")


@_built
def rust_peer() -> str:
    return _example("python_peer")


@_built
def rust_inference_server() -> str:
    return _example("inference_server")


@_built
def rust_camera() -> str:
    return _example("camera")


@_built
def c_sdk() -> str:
    """The folder of the C SDK, with the library that the Rust tests use."""
    library = next(it for it in _files("--test abi", "tensorlend_c") if it.endswith(".so"))
    folder = Path(library).with_name("c-sdk")
    run("cargo", "xtask", "c-sdk", "--library", library, "--out", folder, cwd=ROOT, timeout=None)
    return str(folder)


if __name__ == "__main__":
    print(json.dumps({name: _BUILDS[name]() for name in sys.argv[1:] or _BUILDS}))
