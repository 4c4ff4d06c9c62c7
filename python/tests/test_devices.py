"""Devices by name, on the example plug-in and on Vulkan."""

import ctypes
import os
import signal
import time
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest

import tensorlend as tl
from device_support import Npu, filled, isolated
from support import TIMEOUT, child, examples_in, python, run, wait_until

DATA = bytes(range(256)) * 16


def describe_and_echo(end, environment=()):
    os.environ.update(environment)
    while (tensors := end.recv(TIMEOUT)) is not None:
        end.send(([(each.device, each.route, each.tobytes()) for each in tensors], tensors))


def test_importing_and_loading_a_plugin_start_no_driver(plugin):
    source = """
        import os, tensorlend as tl
        assert {"cpu", "vulkan", "npu"} <= set(tl.backends())
        a, b = tl.pipe()
        assert len(os.listdir("/proc/self/task")) == 1, "a driver's thread is running"
        a.send(tl.empty(1)), b.recv()
        maps = open("/proc/self/maps").read()
        assert not any(name in maps for name in ("libvulkan", "libcuda", "libcufile"))
    """
    done = run(*python(source), env=os.environ | {"TENSORLEND_PLUGINS": f"/no/such.so:{plugin}"})
    assert "RuntimeWarning" in done.stderr and "/no/such.so" in done.stderr


@isolated
def test_a_plugin_gives_devices_by_name(plugin):
    with pytest.raises(tl.DeviceError, match="registered back ends are cpu"):
        tl.empty(1, device="npu:0")
    assert tl.load_plugin(plugin) == tl.load_plugin(Path(plugin)) == "npu"
    first, second = tl.devices("npu")
    assert (first.device, first.name, first.routes) == ("npu:0", "Example NPU 0", ["npu-ipc"])
    assert first.uuid != second.uuid
    assert {"cpu", "npu:1"} <= {info.device for info in tl.devices()}
    assert tl.empty((2, 3), device="npu").device == "npu:0"
    with pytest.raises(tl.DeviceError, match="2 device"):
        tl.empty(1, device="npu:2")


@isolated
def test_a_back_end_that_cannot_start_is_left_out_unless_it_is_named(plugin):
    os.environ["EXAMPLE_NPU_VISIBLE"] = "7"
    tl.load_plugin(plugin)
    assert not any(info.device.startswith("npu") for info in tl.devices())
    with pytest.raises(tl.DeviceError, match="may list only 0 and 1"):
        tl.devices("npu")


@pytest.mark.parametrize("path", ["/no/such/plugin.so", __file__, "libm.so.6"])
def test_what_is_no_plugin_is_named(path):
    with pytest.raises(tl.DeviceError, match=path):
        tl.load_plugin(path)


def add_one(end):
    tensor = end.recv(TIMEOUT)
    tensor.write(bytes([tensor.tobytes()[0] + 1]))
    end.send(tensor.route)


@pytest.mark.parametrize(("device", "route"), [("npu:1", "npu-ipc"), ("vulkan:0", "vulkan-ipc")])
@isolated
def test_device_memory_is_shared_with_a_spawned_process(plugin, device, route):
    tl.load_plugin(plugin)
    here, there = tl.pipe(strict=True)
    tensor = filled(b"\x29", device)
    with child(add_one, there, context="spawn"):
        assert here.send(tensor, TIMEOUT).copies == ()
        assert here.recv(TIMEOUT) == route
    assert tensor.tobytes() == b"\x2a"
    assert (device, device, route, []) in map(astuple, here.routes())


def expect_data(tensor):
    assert (tensor.device, tensor.tobytes()) == ("npu:1", DATA)


@isolated
def test_a_device_tensor_can_be_the_argument_of_a_spawned_process(plugin):
    tl.load_plugin(plugin)
    with child(expect_data, filled(DATA, "npu:1"), context="spawn"):
        pass


@isolated
def test_a_tensor_arrives_on_the_same_physical_device(plugin):
    tl.load_plugin(plugin)
    here, there = tl.pipe()
    with child(describe_and_echo, there, {"EXAMPLE_NPU_VISIBLE": "1"}):
        with pytest.raises(tl.DeviceError, match="device map"):
            here.send([filled(DATA, "npu:0")], TIMEOUT)
        assert here.send([filled(DATA, "npu:1"), filled(b"host", "cpu")], TIMEOUT).copies == ()
        seen, back = here.recv(TIMEOUT)
        here.send(None)
    assert seen == [("npu:0", "npu-ipc", DATA), ("cpu", "host-memfd", b"host")]
    assert [each.device for each in back] == ["npu:1", "cpu"]


def connect_and_echo(path):
    describe_and_echo(tl.connect(path, TIMEOUT))


@pytest.mark.parametrize("target", ["npu:1", "cpu"])
@isolated
def test_a_device_map_moves_tensors_and_replies_take_its_inverse(plugin, tmp_path, target):
    tl.load_plugin(plugin)
    listener = tl.listen(tmp_path / "socket", device_map={"npu:0": target})
    with child(connect_and_echo, listener.path), listener.accept(TIMEOUT) as end:
        (copy,) = end.send([filled(DATA, "npu:0")], TIMEOUT).copies
        [(device, _, data)], [back] = end.recv(TIMEOUT)
        end.send(None)
    assert (device, data, copy.nbytes) == (target, DATA, len(DATA))
    assert (back.device, back.tobytes()) == ("npu:0", DATA)


@pytest.mark.parametrize(
    ("options", "environment", "reason"),
    [({"route": "staged-copy"}, {}, "forced"), ({}, {"EXAMPLE_NPU_IPC": "0"}, "no route")],
)
@isolated
def test_a_staged_copy_is_reported_or_refused(plugin, options, environment, reason):
    os.environ.update(environment)
    tl.load_plugin(plugin)
    (here, there), (strict, far) = tl.pipe(**options), tl.pipe(strict=True, **options)
    with child(describe_and_echo, there), child(describe_and_echo, far):
        tensor = filled(DATA, "npu:0")
        (copy,) = here.send([tensor], TIMEOUT).copies
        assert reason in copy.reason
        [(device, _, data)], _ = here.recv(TIMEOUT)
        assert (device, data) == ("npu:0", DATA)
        assert astuple(here.routes()[-1])[:3] == ("npu:0", "npu:0", "staged-copy")
        with pytest.raises(tl.CopyRefusedError, match=reason):
            strict.send([tensor], TIMEOUT)
        here.send(None), strict.send(None)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"route": "pigeon"}, tl.InvalidError, "pigeon"),
        ({"device_map": {"tpu:0": "cpu"}}, tl.DeviceError, "tpu"),
        ({"device_map": {"vulkan:0": "cpu", "vulkan:1": "cpu"}}, tl.InvalidError, "no inverse"),
        ({"device_map": ["cpu"]}, TypeError, "mapping"),
    ],
)
def test_bad_device_options_are_named(options, error, text):
    with pytest.raises(error, match=text):
        tl.pipe(**options)


@pytest.mark.parametrize("device_events", [False, True])
@isolated
def test_a_send_comes_after_the_recorded_stream(plugin, device_events):
    tl.load_plugin(plugin)
    here, there = tl.pipe(device_events=device_events)
    with child(describe_and_echo, there):
        npu, tensor = Npu(plugin), filled(bytes(64), "npu:0")
        tensor.record_stream(stream := npu.stream())
        for value in (1, 2):
            npu.launch(stream, lambda: time.sleep(0.2))
            npu.launch(stream, lambda value=value: ctypes.memset(tensor.data_ptr(), value, 64))
            here.send([tensor], TIMEOUT)
            assert here.recv(TIMEOUT)[0] == [("npu:0", "npu-ipc", bytes([value]) * 64)]
        here.send(None)


@isolated
def test_a_drop_returns_at_once_and_reuse_waits_for_the_stream(plugin):
    tl.load_plugin(plugin)
    npu, pool = Npu(plugin), tl.Pool("npu:0")
    tensor, stream = pool.empty(1024), npu.stream()
    tensor.record_stream(stream)
    address = tensor.data_ptr()
    with npu.blocked(stream):
        del tensor
        assert pool.empty(1024).data_ptr() != address
    wait_until(lambda: pool.stats()["live_storages"] == 0)


def test_what_is_no_stream_is_refused():
    with pytest.raises(tl.UnsupportedError, match="str is not a stream"):
        tl.empty(1).record_stream("fast")
    with pytest.raises(tl.InvalidError, match="-5 is not a stream"):
        tl.empty(1).record_stream(-5)


def send_and_die(end, device):
    end.send(filled(DATA, device), TIMEOUT)
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("device", ["npu:0", "vulkan:0"])
@isolated
def test_device_memory_outlives_its_killed_producer(plugin, device):
    tl.load_plugin(plugin)
    here, there = tl.pipe()
    with child(send_and_die, there, device, exitcode=-signal.SIGKILL):
        tensor = here.recv(TIMEOUT)
    assert tensor.tobytes() == DATA


@pytest.mark.parametrize("device", ["npu:0", "vulkan:0"])
@isolated
def test_arrays_reach_a_device_and_come_back_by_copies(plugin, device):
    tl.load_plugin(plugin)
    array = np.arange(12, dtype=np.float32).reshape(3, 4).T
    tensor = tl.tensor(array, device=device)
    assert np.array_equal(np.asarray(tl.tensor(tensor, device="cpu")), array)
    assert tl.stats()["pools"][device]["live_storages"] == 1
    assert tensor.__dlpack__(dl_device=(1, 0)) is not None
    with pytest.raises(BufferError, match=device):
        tensor.__dlpack__()
    with pytest.raises(tl.UnsupportedError, match=device):
        np.asarray(tensor)


def test_host_memory_cannot_be_adopted():
    with pytest.raises(tl.InvalidError, match="makes a copy"):
        tl.adopt(np.zeros(3))


@pytest.mark.needs("vulkan")
def test_the_example_in_the_manual_runs():
    (example,) = examples_in("docs/reference/python-devices.md")
    assert "vulkan-ipc" in run(*python(example)).stdout
