"""The first release's programs on the current crates, and beside what is newer than they are."""

import sys

import pytest
from releases import Interpreter, both_ways, build_first_plugin, environment, program, serving
from releases import in_empty_folder as in_empty_folder

from support import run


@pytest.fixture
def sides():
    with Interpreter.of("first") as first, Interpreter.of("current") as current:
        yield first, current


def test_the_examples_of_the_readme_and_for_tokio_run():
    run(program("current", "readme"))
    assert run(program("current", "tokio")).stdout.startswith("received 20 frames")


@both_ways
def test_the_tutorial_saves_in_one_release_and_goes_on_in_the_other(releases):
    one, other = (program(release, "tutorial") for release in releases)
    run(one, "save")
    assert "by the host path" in run(other, "load", "cpu").stdout
    with serving(releases[0], "model.safetensors", "model.sock"):
        assert run(other, "attach").stdout.endswith(", 0 copied\n")


@both_ways
def test_the_rust_end_answers_the_other_releases_python(releases):
    with Interpreter.of(releases[0]) as side:
        reply = side(f"""
            import subprocess
            with tl.listen('socket') as listener:
                peer = subprocess.Popen([{str(program(releases[1], "python_peer"))!r}, 'socket'])
                with listener.accept(TIMEOUT) as end:
                    end.send(dict(factor=2.0, x=np.arange(3, dtype='float32')))
                    x = end.recv(TIMEOUT)['x']
            x.tolist(), peer.wait(TIMEOUT)
        """)
    assert reply == ([0, 2, 4], 0)


def test_the_first_releases_plug_in_passes_the_current_conformance_suite(tmp_path):
    command = ["conformance", "--device", "npu:0", "--plugin", build_first_plugin(tmp_path)]
    run(sys.executable, "-m", "tensorlend", *command, env=environment("current"))


@pytest.mark.parametrize("detach", [False, True])
def test_the_first_release_attaches_to_tensors_that_python_serves(sides, detach):
    first, current = sides
    current(f"tied = np.arange(3); server = tl.serve(dict(a=tied, b=tied), 'socket', {detach})")
    try:
        first("weights = tl.attach('socket', strict=True)")
    finally:
        current("server.close()")
    assert first("[np.asarray(it).tolist() for it in weights.values()]") == [[0, 1, 2]] * 2


def test_the_first_release_loads_a_sharded_save(sides):
    first, current = sides
    current("_ = tl.save(dict(a=np.arange(3), b=np.arange(2)), 'model', max_shard_size=24)")
    loaded = first("{name: np.asarray(it).tolist() for name, it in tl.load('model').items()}")
    assert loaded == {"a": [0, 1, 2], "b": [0, 1]}


def test_the_first_release_gets_a_shared_list_as_its_buffer(sides):
    first, current = sides
    current("listener = tl.listen('socket')")
    first("end = tl.connect('socket')")
    current("end = listener.accept(TIMEOUT); _ = end.send(tl.SharedList(['record']))")
    assert b"record" in first("end.recv(TIMEOUT).tobytes()")


def test_the_first_release_is_told_why_a_topic_refuses_it(sides):
    first, current = sides
    current("publisher = tl.Publisher('topic'); _ = publisher.publish(1)")
    assert b"only subscribers" in first("end = tl.connect('topic'); end.recv(TIMEOUT).payload")
    assert first.raises("end.recv(TIMEOUT)", "tl.ClosedError")
    assert current("tl.Subscriber('topic').recv(TIMEOUT)") == 1
