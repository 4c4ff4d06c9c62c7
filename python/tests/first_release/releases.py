"""Processes of the two trees that build.sh builds. The first is the first release."""

import ast
import contextlib
import os
import subprocess
import sys
import textwrap

import pytest

from support import ROOT, TIMEOUT, build_c_library, python

TREES = ROOT / "target/first-release"

both_ways = pytest.mark.parametrize("releases", [("first", "current"), ("current", "first")])

# Runs each line of its input, and answers with the value of the line's last expression.
_INTERPRETER = """
    import ast, sys
    import numpy as np
    import tensorlend as tl

    assert tl.__file__.startswith(sys.argv[1]), tl.__file__
    TIMEOUT = float(sys.argv[2])
    for line in sys.stdin:
        code = ast.parse(ast.literal_eval(line))
        last = code.body.pop().value if isinstance(code.body[-1], ast.Expr) else None
        exec(compile(code, "<check>", "exec"))
        print(repr(last and eval(ast.unparse(last))), flush=True)
"""


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def program(release, name):
    """One of the first release's Rust programs, as built on the crates of `release`."""
    return TREES / release / "target/debug" / name


def environment(release):
    return os.environ | {"PYTHONPATH": str(TREES / release / "python")}


def build_first_plugin(folder):
    crate = TREES / "first/crates/storage-privateuse"
    source = crate / "examples/example_npu.c"
    return build_c_library(folder / "libnpu.so", source, "-pthread", f"-I{crate}/include")


@contextlib.contextmanager
def started(release, *command):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(release), **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def serving(release, checkpoint, socket, *options):
    command = ["-m", "tensorlend", "serve", checkpoint, "--socket", socket, *options]
    with started(release, sys.executable, *command) as server:
        assert server.stdout.readline().startswith("ready")
        yield server


class Interpreter:
    """A Python process with one release's package. Calling it runs code there."""

    def __init__(self, process):
        self._process = process

    @classmethod
    @contextlib.contextmanager
    def of(cls, release):
        with started(release, *python(_INTERPRETER, TREES / release, TIMEOUT)) as process:
            yield cls(process)

    def begin(self, code):
        print(repr(textwrap.dedent(code)), file=self._process.stdin, flush=True)

    def result(self):
        answer = self._process.stdout.readline()
        assert answer, "the process failed; see its standard error"
        return answer

    def __call__(self, code):
        self.begin(code)
        return ast.literal_eval(self.result())

    def raises(self, code, error):
        return self(f"try: {code}; raised = False\nexcept {error}: raised = True\nraised")

    def kill(self):
        self._process.kill()
        self._process.wait()
