"""`export`, `redeem` and `revoke`. The protocol's own cases are tested in Rust."""

import contextlib
import os
import pickle
import signal
import subprocess
import threading

import numpy as np
import pytest
import torch

import tensorlend as tl
import tensorlend.torch as tlt
from device_support import filled, isolated
from support import (
    TIMEOUT,
    child,
    limit_descriptors,
    open_descriptors,
    python,
    run,
    run_in_child,
    wait_until,
)

EXPORT_AND_WAIT = """
    import sys, tensorlend as tl
    tensor = tl.empty(4, "uint8")
    tensor.write(b"kept")
    print(tl.export(tensor, uses=int(sys.argv[1]), ttl=None).hex(), flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def exporter():
    """A program that is no relative of a redeemer's, and a token of two uses."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(python(EXPORT_AND_WAIT, 2), **pipes) as program:
        try:
            yield program, bytes.fromhex(program.stdout.readline())
        finally:
            program.kill()


def fault_of(token):
    with pytest.raises(tl.TokenError) as caught:
        tl.redeem(token)
    assert caught.value.fault in str(caught.value)
    return pickle.loads(pickle.dumps(caught.value)).fault


def test_a_token_error_that_a_loader_rebuilt_from_its_text_has_a_fault_to_read():
    assert tl.TokenError("Caught TokenError in DataLoader worker process 0").fault == ""


def redeem_when_back(token):
    """A use that a failed call had reserved comes back once the exporter has seen that."""
    redeemed = []

    def attempt():
        with contextlib.suppress(tl.TokenError):
            redeemed.append(tl.redeem(token, TIMEOUT))
        return redeemed

    wait_until(attempt)
    return redeemed[0]


def test_another_program_gets_the_same_memory_and_types():
    weight, array = torch.nn.Parameter(tlt.empty(2, 3).zero_()), np.asarray(tl.empty(4, "int32"))
    many = [tlt.empty(1) for _ in range(2000)]
    token = tl.export({"weight": weight, "array": array[1:], "many": many, "step": 7})
    assert type(token) is bytes and len(token) <= 256
    source = """
        import sys, torch, tensorlend as tl
        got = tl.redeem(bytearray.fromhex(sys.argv[1]))
        assert type(got["weight"]) is torch.nn.Parameter and got["step"] == 7
        got["weight"].data[1] = got["array"][:] = got["many"][-1][0] = 5
    """
    run(*python(source, token.hex()))
    assert (weight.sum().item(), array[1:].tolist(), many[-1].item()) == (15, [5] * 3, 5)
    assert fault_of(token) == "spent"


def test_private_memory_is_copied_at_the_export_unless_that_is_strict():
    private, copies = torch.ones(3), tl.stats()["copies"]
    token = tl.export([private, private], uses=2)
    private.zero_()
    first, second = tl.redeem(token), tl.redeem(token)
    assert first[0].tolist() == [1, 1, 1] and first[1].data_ptr() == second[0].data_ptr()
    assert tl.stats()["copies"] == copies + 1
    with pytest.raises(tl.CopyRefusedError, match="private"):
        tl.export(private, strict=True)


def test_each_bad_token_says_what_is_wrong(exporter):
    program, orphaned = exporter
    kept = tl.redeem(orphaned)
    program.kill()
    program.wait()
    revoked, expired, good = tl.export(1), tl.export(1, ttl=0), tl.export(1)
    assert tl.revoke(revoked)
    bad = [orphaned, revoked, expired, good[:-1], b"", pickle.dumps(os.getpid)]
    assert [*map(fault_of, bad)] == ["orphaned", "revoked", "expired", *["damaged"] * 3]
    assert tl.redeem(memoryview(good)) == 1
    assert tl.redeem(tl.export(kept)).tobytes() == b"kept"


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: tl.export(1, uses=0), tl.InvalidError, "uses"),
        (lambda: tl.export(1, uses=-1), tl.InvalidError, "uses"),
        (lambda: tl.export(1, ttl=-1), tl.InvalidError, "ttl"),
        (lambda: tl.export(1, ttl=float("nan")), tl.InvalidError, "ttl"),
        (lambda: tl.export(1, folder="/absent"), OSError, "/absent"),
        (lambda: tl.export(print), tl.UnsupportedError, "builtin_function"),
        (lambda: tl.redeem(tl.export(1, ttl=0).hex()), tl.UnsupportedError, "bytes"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_a_stopped_exporter_costs_a_timeout_or_an_interrupt_and_no_use(exporter, request):
    program, token = exporter
    # A job in the background starts with this signal ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    program.send_signal(signal.SIGSTOP)
    os.waitpid(program.pid, os.WUNTRACED)
    with pytest.raises(TimeoutError):
        tl.redeem(token, timeout=0.1)
    interrupt = threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        interrupt.start()
        tl.redeem(token)
    program.send_signal(signal.SIGCONT)
    assert [redeem_when_back(token).tobytes() for _ in range(2)] == [b"kept"] * 2
    assert fault_of(token) == "spent"


def test_an_exporter_that_holds_the_gil_still_serves():
    source = """
        import ctypes, tensorlend as tl
        print(tl.export("served").hex(), flush=True)
        ctypes.PyDLL(None).pause()
    """
    with subprocess.Popen(python(source), stdout=subprocess.PIPE, text=True) as program:
        try:
            assert tl.redeem(bytes.fromhex(program.stdout.readline()), TIMEOUT) == "served"
        finally:
            program.kill()


@isolated
def test_a_hundred_thousand_tokens_fit_under_a_low_descriptor_limit():
    before = open_descriptors()
    limit_descriptors(max(256, before + 64))
    tokens = [tl.export(torch.full((4,), number), ttl=None) for number in range(100_000)]
    assert open_descriptors() < before + 32

    def redeem_some():
        assert [tl.redeem(token)[3].item() for token in tokens[::101]] == [*range(0, 100_000, 101)]

    run_in_child(redeem_some)


def test_a_folder_from_the_environment_has_the_socket_until_the_exit(tmp_path):
    source = """
        import os, sys, tensorlend as tl
        token = tl.export("here")
        assert os.fsencode(sys.argv[1]) in token and len(os.listdir(sys.argv[1])) == 1
    """
    run(*python(source, tmp_path), env=os.environ | {"TENSORLEND_TOKEN_DIR": str(tmp_path)})
    assert not list(tmp_path.iterdir())


def double_on_device(end, plugin):
    tl.load_plugin(plugin)
    tensor = tl.redeem(end.recv(TIMEOUT), TIMEOUT)
    tensor.write(bytes(2 * byte for byte in tensor.tobytes()))
    end.send((tensor.device, tensor.route))


@isolated
def test_a_devices_memory_is_lent(plugin):
    here, there = tl.pipe()
    with child(double_on_device, there, plugin):
        tl.load_plugin(plugin)
        tensor = filled(b"\1\2", "npu:1")
        here.send(tl.export(tensor))
        device, route = here.recv(TIMEOUT)
    assert (device, tensor.tobytes()) == ("npu:1", b"\2\4") and route is not None


def test_the_package_needs_no_other_to_redeem(exporter):
    source = """
        import sys, tensorlend as tl
        assert tl.redeem(bytes.fromhex(sys.argv[1])).tobytes() == b"kept"
        assert not {"torch", "numpy"} & sys.modules.keys()
    """
    run(*python(source, exporter[1].hex()))


@pytest.mark.parametrize("failure", ["RuntimeError", "KeyboardInterrupt"])
def test_a_redeem_that_fails_while_it_imports_torch_takes_no_use(failure, tmp_path):
    (tmp_path / "torch.py").write_text(f"raise {failure}")
    token = tl.export(tlt.empty(1).fill_(3))
    source = "import sys, tensorlend as tl; tl.redeem(bytes.fromhex(sys.argv[1]))"
    assert failure in run(*python(source, token.hex()), cwd=tmp_path, check=False).stderr
    assert redeem_when_back(token) == 3
