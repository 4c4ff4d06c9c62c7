"""Freezing a tensor in place."""

import subprocess

import numpy as np
import pytest
import torch

import built
import tensorlend as tl
import tensorlend.torch as tlt
from support import TIMEOUT, child

VIEWS = {
    "array": np.asarray,
    "slice of an array": lambda tensor: np.asarray(tensor)[1:],
    "buffer of an array": lambda tensor: memoryview(np.asarray(tensor)),
    "dlpack": np.from_dlpack,
    "torch": lambda tensor: tlt.as_tensor(tensor)[1:],
    "tensor": tl.view,
    "message": lambda tensor: tl.Message(b"", [tensor]),
}


def test_a_filled_tensor_is_frozen_where_it_lies():
    tensor = tl.empty(4, "int32")
    np.asarray(tensor)[:] = 7
    address = tl.view(tensor).data_ptr()
    tensor.freeze()
    assert tensor.frozen and tensor.data_ptr() == address
    tensor.freeze()
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(tensor)[0] = 1
    with pytest.raises(tl.Error, match="frozen"):
        tensor.write(b"1234")
    here, there = tl.pipe()
    assert here.send(tensor).copies == ()
    received = there.recv(TIMEOUT)
    assert received.frozen and np.asarray(received).tolist() == [7] * 4


@pytest.mark.parametrize("kind", VIEWS)
def test_a_view_prevents_it_for_as_long_as_it_lives(kind):
    tensor = tl.empty(4)
    view = VIEWS[kind](tensor)
    with pytest.raises(tl.InvalidError, match="views it"):
        tensor.freeze()
    assert not tensor.frozen
    del view
    tensor.freeze()
    assert tensor.frozen


@pytest.mark.parametrize("take", [tl.Tensor.data_ptr, lambda tensor: tensor.__array_interface__])
def test_a_bare_address_prevents_it(take):
    tensor = tl.empty(4)
    take(tensor)
    with pytest.raises(tl.InvalidError, match="views it"):
        tensor.freeze()


def test_a_frozen_tensor_is_the_base_of_its_array():
    tensor = tl.empty(4)
    tensor.freeze()
    assert np.asarray(tensor).base is tensor


def hold(parent):
    tensor = parent.recv(TIMEOUT)
    assert np.asarray(tensor).base is tensor
    with pytest.raises(tl.InvalidError, match="another process allocated it"):
        tensor.freeze()
    parent.send("held")
    parent.recv(TIMEOUT)


def test_another_process_prevents_it_until_it_has_gone():
    here, there = tl.pipe()
    with child(hold, there):
        tensor = tl.empty(4)
        here.send(tensor)
        assert here.recv(TIMEOUT) == "held"
        with pytest.raises(tl.InvalidError, match="another process holds it"):
            tensor.freeze()
        here.send("leave")
    assert tensor.wait_until_released(TIMEOUT)
    tensor.freeze()
    assert tensor.frozen


def test_memory_of_another_library_is_refused():
    with pytest.raises(tl.InvalidError, match="not from a pool"):
        tl.Message(b"", [np.zeros(4)]).tensors[0].freeze()


@pytest.mark.newest
@pytest.mark.timeout(900)
def test_a_rust_server_reads_a_tensor_in_place_once_it_is_frozen(tmp_path):
    server = subprocess.Popen([built.rust_inference_server(), "serve", tmp_path / "socket"])
    try:
        with tl.connect(tmp_path / "socket", timeout=TIMEOUT) as connection:

            def call(x):
                assert connection.send({"id": 2**63, "x": x}).copies == ()
                return connection.recv(TIMEOUT)

            x = tl.empty((2, 4))
            tlt.as_tensor(x).copy_(torch.arange(8.0).view(2, 4))
            assert "no slice view" in call(x)["Refused"]
            assert 'expected a tensor, at ["x"]' in call("text")["Refused"]
            assert x.wait_until_released(TIMEOUT)
            x.freeze()
            reply = call(x)["Scores"]
    finally:
        server.kill()
        server.wait()
    assert reply["id"] == 2**63 and np.asarray(reply["scores"]).tolist() == [[1, 1], [9, 5]]
