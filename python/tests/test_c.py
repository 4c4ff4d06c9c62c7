"""C and C++ programs on the SDK, built outside the checkout and run under AddressSanitizer."""

import contextlib
import functools
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import built
import needs
import tensorlend as tl
from cuda_support import stand_in
from device_support import in_new_interpreter
from support import ROOT, TIMEOUT, run

pytestmark = [pytest.mark.newest, pytest.mark.needs("c++"), pytest.mark.timeout(900)]

PROGRAMS = Path(__file__).parent / "c"
COMPILERS = {".c": "cc -std=c99", ".cpp": "c++ -std=c++17"}
each_language = pytest.mark.parametrize("suffix", COMPILERS)


@pytest.fixture(scope="module")
def sdk(tmp_path_factory):
    """A copy of the SDK, so that it is tested away from where it was made."""
    return shutil.copytree(built.c_sdk(), tmp_path_factory.mktemp("c") / "sdk", symlinks=True)


@pytest.fixture(scope="module")
def build(sdk):
    """Compiles a program with what pkg-config says, and gives its path."""
    needs.require("pkg-config")
    environment = os.environ | {"PKG_CONFIG_PATH": str(sdk / "lib/pkgconfig")}
    found = run("pkg-config", "--cflags", "--libs", "tensorlend", env=environment).stdout

    @functools.cache
    def compiled(source, *flags):
        program = sdk.parent / f"{source.stem}-{compiled.cache_info().misses}"
        strict = "-Wall -Wextra -Wpedantic -Werror -fsanitize=address"
        command = f"{COMPILERS[source.suffix]} {strict}".split()
        run(*command, *flags, source, *shlex.split(found), "-o", program)
        return program

    return compiled


@contextlib.contextmanager
def running(*command):
    """A program that must exit cleanly after the block. The sanitizer's reports fail it."""
    with subprocess.Popen(command) as program:
        try:
            yield
            assert program.wait(TIMEOUT) == 0
        finally:
            program.kill()


@each_language
def test_python_and_a_worker_write_each_others_memory(sdk, build, suffix, tmp_path):
    worker, path = build(sdk / f"examples/worker{suffix}"), tmp_path / "socket"
    x = np.asarray(tl.empty((2, 3), "float32"))
    x[:] = 1
    rest = [None, 2**70, {1: b"\0"}]
    with running(worker, path), tl.connect(path, timeout=TIMEOUT, strict=True) as connection:
        connection.send({"x": x[1], "factor": 2, "rest": rest})
        reply = connection.recv(TIMEOUT)
        total = np.asarray(reply["total"])
        assert x.tolist() == [[1, 1, 1], [2, 2, 2]] and total[0] == 6
        assert reply["x"].ctypes.data == x[1].ctypes.data and reply["rest"] == rest
        total[0] = 100
        connection.send({"x": x, "factor": 0.5})
        connection.recv(TIMEOUT)
    assert total[0] == 104.5


@each_language
def test_a_detector_reads_the_rust_camera(sdk, build, suffix, tmp_path):
    detector, path = build(sdk / f"examples/detector{suffix}"), tmp_path / "socket"
    with subprocess.Popen([built.rust_camera(), path]) as camera:
        try:
            seen = dict(re.findall(r"frame (\d+): square at (\d+)", run(detector, path, 5).stdout))
        finally:
            camera.kill()
    assert len(seen) == 5 and all(int(n) % 1856 == int(left) for n, left in seen.items()), seen


@pytest.mark.needs("cmake")
def test_cmake_finds_the_sdk_and_its_worker_serves_the_example_client(sdk, tmp_path):
    run("cmake", "-S", sdk / "examples", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={sdk}")
    run("cmake", "--build", tmp_path, "--target", "worker_c")
    worker, path = tmp_path / "worker_c", tmp_path / "socket"
    with running(worker, path):
        assert run(sys.executable, sdk / "examples/client.py", path).stdout == "[2. 4. 6.] [12.]\n"


def test_the_sdk_builds_a_plug_in_and_the_benchmarks_link(sdk, build):
    assert tl.__version__ in (sdk / "lib/pkgconfig/tensorlend.pc").read_text()
    for source in ["examples/example_npu.c", ROOT / "crates/testing/bench/src/handoff/links/c.c"]:
        assert build(sdk / source, "-std=gnu11", "-w", "-shared", "-fPIC").is_file()


def newest_dlpack():
    return Path(importlib.util.find_spec("torch").origin).parent / "include/ATen/dlpack.h"


def oldest_dlpack():
    python = os.environ.get("TENSORLEND_TEST_OLDEST_PYTHON") or pytest.skip(needs.OLDEST_TORCH)
    return next(Path(python).parents[1].glob("**/include/ATen/dlpack.h"))


@pytest.mark.parametrize(
    ("header", "order"), [(newest_dlpack, "-DDLPACK_FIRST"), (oldest_dlpack, "-UDLPACK_FIRST")]
)
def test_dlpack_with_a_users_own_header(build, header, order):
    run(build(PROGRAMS / "dlpack_user.cpp", order, f'-DDLPACK_H="{header()}"'))


@contextlib.contextmanager
def relay(program, path, device):
    """Gives a function that sends an object through relay.cpp, and returns the answer's bytes."""

    def ask(obj):
        connection.send(tl.Message(tl.export(obj)))
        return connection.recv(TIMEOUT).payload

    with tl.listen(path) as listener, running(program, path, device):  # noqa: SIM117
        with listener.accept(TIMEOUT) as connection:
            yield ask


def test_tokens_carry_every_type_both_ways(build, tmp_path):
    x = np.asarray(tl.empty((2, 2), "uint8"))
    x.flat = list(b"abcd")
    scalars = {"b": True, "i": -3, "f": 0.25, "é": "ü", "y": b"raw", "n": None, "l": [1, (2,)]}
    with relay(build(PROGRAMS / "relay.cpp"), tmp_path / "socket", "cpu") as ask:
        answer = tl.redeem(ask(scalars | {"x": x.T}))
        assert b"holds no dict, but a tensor" in ask(x)
        assert b"no string, but an int" in ask({1: x})
    expected = "b: 1|i: -3|f: 0.25|é: ü|y: raw|n: none|l: other|x: acbd on cpu"
    assert answer.pop("report").splitlines() == expected.split("|")
    own = answer.pop("own")
    assert own.frozen and own.tobytes() == b"C++"
    assert np.shares_memory(answer.pop("x"), x) and answer == scalars


def relay_on_device(program, path, device, report):
    x = tl.empty(2, "uint8", device)
    x.write(b"py")
    with relay(program, path, device) as ask:
        answer = tl.redeem(ask({"x": x}))
        assert answer["report"] == report
        assert (str(answer["own"].device), answer["own"].tobytes()) == (device, b"C++")


@pytest.mark.parametrize(("device", "remark"), [("cuda:0", ""), ("vulkan:0", " with no address")])
def test_device_memory_crosses_both_ways(build, device, remark, tmp_path):
    # Drivers keep memory until the process ends, which the sanitizer would call a leak.
    environment = {"ASAN_OPTIONS": "detect_leaks=0"} | (stand_in() if device == "cuda:0" else {})
    program, path = str(build(PROGRAMS / "relay.cpp")), str(tmp_path / "socket")
    report = f"x: py on {device}{remark}\n"
    in_new_interpreter(relay_on_device, program, path, device, report, **environment)


def test_the_programs_in_the_docs_print_what_the_docs_say(build, tmp_path):
    page = (ROOT / "docs/reference/c.md").read_text()
    programs = re.findall(r"^```(c|cpp)\n(.*?)^```", page, re.M | re.S)
    assert len(programs) >= 3
    for number, (language, text) in enumerate(programs):
        source = tmp_path / f"snippet{number}.{language}"
        source.write_text(text)
        if "int main" in text:
            expected = re.findall(r"// Prints (.*)", text)
            assert run(build(source), cwd=tmp_path).stdout.splitlines() == expected
        else:
            build(source, "-fsyntax-only", f"-I{newest_dlpack().parent}")
