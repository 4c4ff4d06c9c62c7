"""CPython's own tests of queues, pools, pipes, events and processes, on our classes."""

import importlib.util
import os
import re
import sys
from pathlib import Path

import pytest

from support import run

HERE = Path(__file__).parent
METHODS = os.environ.get("TENSORLEND_TEST_START_METHODS", "fork").split(",")


def is_shipped():
    return all(map(importlib.util.find_spec, ["test", "test._test_multiprocessing"]))


# Under spawn each of some hundred children imports torch.
@pytest.mark.timeout(0)
@pytest.mark.newest
@pytest.mark.parametrize("method", METHODS)
def test_cpythons_own_tests_pass(method, tmp_path):
    if not is_shipped():
        pytest.skip("needs CPython's `test` package: use a Python that has it, such as pyenv's")
    # A fork server looks for the modules to preload only on its own path.
    path = [HERE, *(Path(folder).resolve() for folder in sys.path)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    command = [sys.executable, HERE / "cpython_suite.py", method, "--verbose"]
    done = run(*command, cwd=tmp_path, env=environment, timeout=3600 if method == "spawn" else 600)
    ran, skipped = (
        re.findall(r"^Ran (\d+) tests", done.stderr, re.M)[-1],
        done.stderr.count("skipped"),
    )
    assert int(ran) - skipped >= 90, done.stderr
