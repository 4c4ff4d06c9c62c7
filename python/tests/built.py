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


def _example(name: str) -> str:
    # With the crates and features that the Rust tests select, cargo can reuse their build.
    build = f"cargo build --workspace --exclude tensorlend-bench --example {name}"
    for feature in ("half", "ndarray", "serde", "tokio"):
        build += f" --features=tensorlend/{feature}"
    output = run(*build.split(), "--message-format=json", cwd=ROOT, timeout=None).stdout
    messages = map(json.loads, output.splitlines())
    made = (it for it in messages if "filenames" in it and it["target"]["name"] == name)
    return str(next(made)["filenames"][0])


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


if __name__ == "__main__":
    print(json.dumps({name: _BUILDS[name]() for name in sys.argv[1:] or _BUILDS}))
