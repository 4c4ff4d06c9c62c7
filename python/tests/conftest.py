import multiprocessing
import os

import pytest

import needs
import tensorlend as tl

# OpenMP's threads do not survive fork, which most of these tests use.
os.environ["OMP_NUM_THREADS"] = "1"
# Importing torch takes seconds, so the fork server does it once for all of its children.
multiprocessing.set_forkserver_preload(["pytest", "tensorlend.torch"])
pytest.register_assert_rewrite("support")


def pytest_runtest_setup(item):
    if item.get_closest_marker("root") and os.geteuid() != 0:
        pytest.skip("needs root")
    for marker in item.iter_markers("needs"):
        needs.require(*marker.args)
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else []
    if any(isinstance(value, str) and value == "vulkan:0" for value in parameters):
        needs.require("vulkan")


@pytest.fixture
def pipe():
    here, there = tl.pipe()
    with here, there:
        yield here, there


@pytest.fixture
def plugin():
    """The path of the example plug-in."""
    from device_support import build_plugin

    return build_plugin()


@pytest.fixture
def cuda(monkeypatch):
    """Has the processes that the test starts use the stand-in for CUDA and cuFile."""
    from cuda_support import stand_in

    for name, value in stand_in().items():
        monkeypatch.setenv(name, value)
