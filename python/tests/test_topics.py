"""Topics: cameras and weights, with parties that stop, die and come late."""

import asyncio
import os
import re
import select
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

import built
import tensorlend as tl
import tensorlend.torch as tlt
from cuda_support import stand_in
from device_support import in_new_interpreter
from support import MIB, ROOT, TIMEOUT, child, run, wait_until, wait_until_asleep

FRAME = (1080, 1920, 3)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "topic"


def joined(path):
    subscriber = tl.Subscriber(path)
    wait_until(subscriber.publisher)
    return subscriber


def frame_of(number, pool=None):
    image = tl.empty(FRAME, "uint8", pool=pool)
    np.asarray(image)[::64] = number % 256
    return {"number": number, "image": image}


def number_of(frame):
    assert (np.asarray(frame["image"])[::64] == frame["number"] % 256).all()
    return frame["number"]


def report_one(path, parent):
    subscriber = joined(path)
    parent.recv()
    parent.send((number_of(subscriber.recv(TIMEOUT)), subscriber.missed))


def test_a_camera_never_waits_and_a_stopped_reader_resumes_on_the_newest_frame(path):
    here, there = tl.pipe()
    with tl.Publisher(path) as camera, child(report_one, path, there) as slow:
        fast, pool, sizes = joined(path), tl.Pool(), []
        wait_until(lambda: len(camera.subscribers()) == 2)
        os.kill(slow.pid, signal.SIGSTOP)
        for number in range(90):
            assert camera.publish(frame_of(number, pool)).copies == ()
            assert number_of(fast.recv(TIMEOUT)) == number
            sizes.append(pool.stats()["reserved_bytes"])
        assert fast.missed == 0 and sizes[-1] == sizes[5] < 64 * MIB
        lags = {it.peer.pid: (it.behind, it.missed) for it in camera.subscribers()}
        assert lags == {os.getpid(): (0, 0), slow.pid: (90, 89)}
        os.kill(slow.pid, signal.SIGCONT)
        here.send("go")
        assert here.recv(TIMEOUT) == (89, 89)


def publish_and_wait(path, numbers, parent):
    camera = tl.Publisher(path)
    for number in numbers:
        camera.publish(frame_of(number))
    parent.send("published")
    signal.pause()


def test_a_late_viewer_gets_the_last_frame_and_follows_a_killed_camera(path):
    viewer, frames = None, []
    for numbers in ([1, 2, 3], [4], [5]):
        here, there = tl.pipe()
        with child(publish_and_wait, path, numbers, there, exitcode=-signal.SIGKILL) as camera:
            here.recv(TIMEOUT)
            viewer = viewer or joined(path)
            frames.append(viewer.recv(0 if numbers[0] == 1 else TIMEOUT))
            camera.kill()
    assert [number_of(frame) for frame in frames] == [3, 4, 5] and viewer.missed == 0
    with pytest.raises(TimeoutError):
        viewer.recv(0.05)


def tied_model():
    model = torch.nn.Sequential(torch.nn.Embedding(4096, 512), torch.nn.Linear(512, 4096, False))
    model[1].weight = model[0].weight
    return model


def serve_versions(path, parent):
    with torch.device("meta"):
        model = tied_model()
    weights = joined(path)
    while parent.recv():
        tlt.assign(model, weights.recv(TIMEOUT))
        assert model[1].weight is model[0].weight and tlt.is_lent(model[0].weight)
        parent.send(model[0].weight.unique().tolist())


def test_running_workers_take_new_weights_and_the_old_version_is_freed(path):
    model, pool, pipes = tied_model(), tl.Pool(), [tl.pipe() for _ in range(3)]
    size = model[0].weight.nbytes
    with (
        tl.Publisher(path, pool=pool) as publisher,
        child(serve_versions, path, pipes[0][1], context="spawn"),
        child(serve_versions, path, pipes[1][1], context="spawn"),
        child(serve_versions, path, pipes[2][1], context="spawn"),
    ):
        for version in range(5):
            model[0].weight.data.fill_(version)
            assert [it.nbytes for it in publisher.publish(model.state_dict()).copies] == [size]
            model[0].weight.data.fill_(-1)  # The trainer goes on, and the snapshot stays.
            for here, _ in pipes:
                here.send(True)
                assert here.recv(TIMEOUT) == [version]
            stats = pool.stats()
            assert stats["live_bytes"] + stats["lent_bytes"] == size
        for here, _ in pipes:
            here.send(False)


def test_an_event_loop_follows_restarts_and_a_cancelled_receive_loses_nothing(path):
    async def main():
        subscriber = tl.Subscriber(path)
        for text in ("first", "second"):
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(subscriber.recv_async(), 0.05)
            waiting = asyncio.create_task(subscriber.recv_async())
            with tl.Publisher(path) as publisher:
                publisher.publish(text)
                assert await asyncio.wait_for(waiting, TIMEOUT) == text
        waiting = asyncio.create_task(subscriber.recv_async())
        asyncio.get_running_loop().call_later(0.05, subscriber.close)
        with pytest.raises(tl.ClosedError, match="this subscriber is closed"):
            await asyncio.wait_for(waiting, TIMEOUT)

    asyncio.run(main())


def test_select_and_poll_see_a_message(path):
    with tl.Publisher(path, keep=2) as publisher, joined(path) as subscriber:
        assert not subscriber.poll() and select.select([subscriber], [], [], 0.05)[0] == []
        publisher.publish(tl.Message(b"raw", kind=300))
        assert select.select([subscriber], [], [], TIMEOUT)[0] and subscriber.poll()
        assert subscriber.recv(0).payload == b"raw"


def wait_for_ctrl_c(path, parent):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    subscriber = tl.Subscriber(path)
    with pytest.raises(KeyboardInterrupt):
        parent.send("waiting")
        subscriber.recv()


@pytest.mark.parametrize("name", ["topic", "nobody"])
def test_ctrl_c_ends_a_receive(path, name):
    here, there = tl.pipe()
    with tl.Publisher(path), child(wait_for_ctrl_c, path.with_name(name), there) as waiter:
        here.recv(TIMEOUT)
        wait_until_asleep(waiter.pid)
        os.kill(waiter.pid, signal.SIGINT)


def test_mistakes_are_named(path):
    for keep in (0, -1, 1 << 20):
        with pytest.raises(tl.InvalidError, match="keep"):
            tl.Publisher(path, keep)
    with pytest.raises(TypeError, match="no option"):
        tl.Publisher(path, capacity=3)
    with pytest.raises(TypeError, match='a subscriber has no option "strict"'):
        tl.Subscriber(path, strict=True)
    with pytest.raises(OSError, match="not a socket"):
        tl.Subscriber(path.parent)
    with tl.Publisher(path, strict=True) as publisher:
        with pytest.raises(OSError, match="cannot listen"):
            tl.Publisher(path)
        with pytest.raises(tl.CopyRefusedError):
            publisher.publish(torch.ones(1))
    with pytest.raises(tl.ClosedError, match="this publisher is closed"):
        publisher.publish(1)


@pytest.mark.parametrize("make", [tl.Publisher, tl.Subscriber])
def test_an_end_tells_whether_it_is_closed(path, make):
    with make(path) as end:
        assert not end.closed
    assert end.closed


def read_device(path, device, parent):
    subscriber = joined(path)
    parent.recv()
    frame = subscriber.recv(TIMEOUT)
    parent.send((frame.device, frame.tobytes(), subscriber.missed))
    frame.write(b"seen")
    parent.send("written")


def publish_on_device(path, device):
    here, there = tl.pipe()
    with tl.Publisher(path) as camera, child(read_device, path, device, there, context="spawn"):
        wait_until(camera.subscribers)
        for number in range(50):
            frame = tl.empty(4, "uint8", device)
            frame.write(bytes([number] * 4))
            assert camera.publish(frame).copies == ()
        here.send("go")
        assert here.recv(TIMEOUT) == (device, bytes([49] * 4), 49)
        assert here.recv(TIMEOUT) == "written" and frame.tobytes() == b"seen"


@pytest.mark.newest
@pytest.mark.parametrize("device", ["vulkan:0", "cuda:0"])
def test_device_memory_is_lent(path, device):
    environment = stand_in() if device == "cuda:0" else {}
    in_new_interpreter(publish_on_device, str(path), device, **environment)


@pytest.mark.newest
@pytest.mark.timeout(900)
def test_the_python_detector_reads_the_rust_camera(path):
    with subprocess.Popen([built.rust_camera(), path]) as camera:
        try:
            output = run(sys.executable, ROOT / "python/examples/detector.py", path, 5).stdout
        finally:
            camera.kill()
    found = re.findall(r"frame (\d+): square at (\d+)", output)
    assert len(set(found)) == 5 and all(int(n) % 1856 == int(left) for n, left in found), output


@pytest.mark.newest
def test_the_actors_and_the_learner_solve_their_bandit():
    output = run(sys.executable, ROOT / "python/examples/actor_learner.py").stdout
    rewards = [float(it) for it in re.findall(r"reward (\S+)", output)]
    assert rewards[0] < 0.6 and rewards[-1] > 0.85, output
