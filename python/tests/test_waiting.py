"""Blocking calls: threads, signals and event loops."""

import asyncio
import os
import selectors
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tensorlend as tl
from support import MIB, TIMEOUT, child, run_in_child, wait_until_asleep


def blocking_calls(directory):
    here, there = tl.pipe(capacity=1)
    pool = tl.Pool(budget=2 * MIB)
    tensor = pool.empty(2 * MIB, "uint8")
    here.send(tensor)
    there.poll()
    listener = tl.listen(directory / "socket")
    return there, {
        "recv": here.recv,
        "poll": lambda: here.poll(None),
        "send": lambda: here.send(1),
        "accept": listener.accept,
        "connect": lambda: tl.connect(directory / "missing", timeout=10 * TIMEOUT),
        "attach": lambda: tl.attach(directory / "missing", timeout=10 * TIMEOUT),
        "allocate": lambda: pool.empty(MIB, "uint8", timeout=None),
        "release": tensor.wait_until_released,
    }


def block_until_interrupted(name, directory, parent):
    _peer, calls = blocking_calls(directory)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        parent.send("about to block")
        calls[name]()


@pytest.mark.parametrize(
    "name", ["recv", "poll", "send", "accept", "connect", "allocate", "release"]
)
def test_ctrl_c_ends_a_blocking_call(name, tmp_path, pipe):
    here, there = pipe
    with child(block_until_interrupted, name, tmp_path, there) as process:
        here.recv(TIMEOUT)
        wait_until_asleep(process.pid)
        os.kill(process.pid, signal.SIGINT)


def block_and_miss_the_signal(name, directory):
    _peer, calls = blocking_calls(directory)
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupt():
        wait_until_asleep(os.getpid())
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        calls[name]()


@pytest.mark.parametrize("name", ["connect", "attach"])
def test_a_call_that_sleeps_in_steps_notices_a_signal_that_woke_no_step(name, tmp_path):
    """Such a signal lands between two steps. Here it lands on another thread."""
    run_in_child(block_and_miss_the_signal, name, tmp_path)


def receive_through_a_signal(parent):
    signal.signal(signal.SIGUSR1, lambda *_: parent.send("handled"))
    parent.send("about to block")
    assert parent.recv() == "done"


def test_a_call_goes_on_after_a_handler_that_does_not_raise(pipe):
    here, there = pipe
    with child(receive_through_a_signal, there) as process:
        here.recv(TIMEOUT)
        wait_until_asleep(process.pid)
        os.kill(process.pid, signal.SIGUSR1)
        assert here.recv(TIMEOUT) == "handled"
        here.send("done")


def test_other_threads_run_during_a_wait_and_close_ends_it(pipe, tmp_path):
    here, there = pipe
    listener = tl.listen(tmp_path / "socket")
    with ThreadPoolExecutor(2) as threads:
        first = threads.submit(there.recv)
        time.sleep(0.1)
        here.send("from another thread")
        assert first.result(TIMEOUT) == "from another thread"
        waits = [threads.submit(there.recv), threads.submit(listener.accept)]
        time.sleep(0.1)
        there.close()
        listener.close()
        assert [type(wait.exception(TIMEOUT)) for wait in waits] == [tl.ClosedError] * 2
        assert str(waits[0].exception()) == "this end is closed"


def count_slowly(connection):
    for number in range(20):
        connection.send(number)
        time.sleep(0.002)


def test_a_selector_sees_each_message_and_the_end(pipe):
    here, there = pipe
    received = []
    with child(count_slowly, there), selectors.DefaultSelector() as selector:
        selector.register(here, selectors.EVENT_READ)
        with pytest.raises(EOFError):
            while selector.select(TIMEOUT):
                while here.poll():
                    received.append(here.recv(timeout=0))
    assert received == list(range(20))


def test_asyncio_accepts_sends_and_receives_in_one_thread(tmp_path):
    async def produce():
        with tl.connect(tmp_path / "socket", capacity=2) as connection:
            for number in range(50):
                await connection.send_async(number)

    async def main():
        with tl.listen(tmp_path / "socket") as listener:
            producer = asyncio.create_task(produce())
            connection = await listener.accept_async()
        received = await asyncio.gather(*(connection.recv_async() for _ in range(50)))
        await producer
        with pytest.raises(EOFError):
            await connection.recv_async()
        return received

    assert sorted(asyncio.run(asyncio.wait_for(main(), TIMEOUT))) == list(range(50))


def test_a_cancelled_receive_loses_nothing(pipe):
    here, there = pipe

    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(there.recv_async(), 0.05)
        here.send("kept")
        return await there.recv_async()

    assert asyncio.run(main()) == "kept"


def test_close_ends_a_receive_that_is_being_awaited(pipe):
    async def main():
        asyncio.get_running_loop().call_later(0.05, pipe[0].close)
        with pytest.raises(EOFError):
            await asyncio.wait_for(pipe[0].recv_async(), TIMEOUT)

    asyncio.run(main())


def test_close_frees_the_path_while_another_thread_accepts(tmp_path):
    listener = tl.listen(tmp_path / "socket")
    with ThreadPoolExecutor(1) as threads:
        thread = threads.submit(threading.get_native_id).result()
        waiting = threads.submit(listener.accept, TIMEOUT)
        wait_until_asleep(thread)
        listener.close()
        tl.listen(listener.path).close()
        assert isinstance(waiting.exception(), tl.ClosedError)


def test_close_ends_every_accept_that_is_being_awaited(tmp_path):
    async def main():
        listener = tl.listen(tmp_path / "socket")
        waiting = [asyncio.create_task(listener.accept_async()) for _ in range(2)]
        await asyncio.sleep(0)
        listener.close()
        tl.listen(listener.path).close()
        return await asyncio.wait_for(asyncio.gather(*waiting, return_exceptions=True), TIMEOUT)

    assert [type(outcome) for outcome in asyncio.run(main())] == [tl.ClosedError] * 2
