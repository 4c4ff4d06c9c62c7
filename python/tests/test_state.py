"""`save_state` and `load_state`, and the same states through `save_async`."""

import argparse
import collections
import os
import random
import re

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

import tensorlend as tl
import tensorlend.torch as tlt
from device_support import isolated
from state_support import assert_same, every_kind, read_file, shares
from support import examples_in, python, run, run_in_child


def save_and_wait(state, path):
    assert tlt.save_async(state, path).result() is None


@pytest.fixture(params=["save_state", "save_async"])
def round_trip(request, tmp_path):
    def through_a_file(state):
        if request.param == "save_state":
            tlt.save_state(state, through_a_file.path)
        else:
            run_in_child(save_and_wait, state, through_a_file.path)
        loaded = tlt.load_state(through_a_file.path)
        assert_same(loaded, state)
        assert os.listdir(tmp_path) == ["state"]
        return loaded

    through_a_file.path = tmp_path / "state"
    return through_a_file


def test_every_kind_of_value_comes_back(round_trip):
    loaded = round_trip(every_kind())
    assert tlt.is_lent(loaded["model"]["w"]) and tlt.is_lent(loaded["view"])


@pytest.mark.parametrize("state", [None, 3, {}, [b"", ()], torch.ones(2)], ids=repr)
def test_a_state_need_not_be_a_dict_of_tensors(round_trip, state):
    round_trip(state)


def test_keys_that_would_give_one_name_stay_apart(round_trip):
    keys = ["a.b", 0, "0", "0#2", "__metadata__", "", "\udc80", "x" * 999, "x" * 998, 1 << 20000]
    state = {key: torch.tensor(at) for at, key in enumerate(keys)}
    round_trip(state | {"a": {"b": torch.tensor(-1)}})


def test_every_dtype_and_odd_shape_comes_back(round_trip):
    names = "bool uint16 uint64 int64 bfloat16 float8_e5m2 complex32 complex64 complex128"
    raw = torch.ones(32, dtype=torch.uint8)
    tensors = [raw.clone().view(getattr(torch, name)) for name in names.split()]
    tensors += [torch.empty(0, 3), torch.empty(0, dtype=torch.complex128), torch.ones(4)[4:]]
    with torch.inference_mode():
        tensors += [torch.ones(2)]
    loss = (torch.ones(2, requires_grad=True) * 2).sum()
    arrays = [np.arange(6.0).reshape(2, 3).T, np.arange(3)[::-1], np.arange(3).astype(">i4")]
    arrays += [np.array(1j), np.empty((0, 2)), np.empty(0, "S2"), np.frombuffer(b"ab", "u1")]
    arrays += [np.array(["2024-01-01"], "M8[ns]"), np.bool_(True), np.str_("x"), np.str_("")]
    round_trip([tensors, loss, arrays])


def test_tensors_that_share_a_storage_are_stored_once_and_share_it_again(round_trip):
    tied, flat, unnamed = torch.randn(16, 16), torch.randn(100), torch.arange(1000.0)
    state = {
        "tied": [tied, tied.detach(), tied.t()],
        "flat": [flat[10:30].view(4, 5), flat, flat.view(torch.uint8)[3:9], flat[::7]],
        "overlap": [unnamed.view(torch.uint8)[401:420], unnamed[104:120], unnamed[110:130]],
    }
    loaded = round_trip(state)
    assert len(read_file(round_trip.path)[1]) == 4 * (256 + 100 + 30)
    for name, tensors in loaded.items():
        assert all(shares(tensors[0], other) for other in tensors)
        assert [it.stride() for it in tensors] == [it.stride() for it in state[name]]
    loaded["flat"][1].zero_()
    assert not loaded["flat"][0].any() and not shares(loaded["tied"][0], loaded["flat"][0])


def test_a_lone_view_keeps_its_strides_unless_it_has_gaps(round_trip):
    image = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    state = [image, torch.ones(1).expand(999), torch.randn(999, 9)[:, 1], torch.randn(999)[5:7]]
    loaded = round_trip(state)
    assert [it.stride() for it in loaded] == [image.stride(), (0,), (1,), (1,)]
    assert len(read_file(round_trip.path)[1]) == 4 * (120 + 1 + 999 + 2)


def test_a_tensor_of_several_pieces_comes_back_whole(round_trip):
    round_trip([torch.arange(9_000_001, dtype=torch.int32), np.arange(5)])


def optimisers():
    for kind in vars(torch.optim).values():
        if isinstance(kind, type) and torch.optim.Optimizer in kind.__mro__[1:]:
            is_sparse = kind in (torch.optim.SGD, torch.optim.SparseAdam)
            table = torch.nn.Embedding(5, 3, sparse=is_sparse)
            options = {"momentum": 0.9} if kind is torch.optim.SGD else {}
            optimiser = kind(table.parameters(), lr=0.1, **options)

            def closure(table=table, optimiser=optimiser):
                optimiser.zero_grad()
                (loss := table(torch.tensor([1, 1, 3])).square().sum()).backward()
                return loss

            optimiser.step(closure), optimiser.step(closure)
            yield optimiser


def schedulers():
    def step(optimiser):
        return lr_scheduler.StepLR(optimiser, 2)

    def milestones(optimiser):
        return lr_scheduler.MultiStepLR(optimiser, [1, 0.5 * 6, np.int64(5)])

    for make in [
        milestones,
        lambda it: lr_scheduler.LambdaLR(it, lambda epoch: np.cos(epoch)),
        lambda it: lr_scheduler.OneCycleLR(it, 0.1, total_steps=9),
        lambda it: lr_scheduler.CyclicLR(it, 0.01, 0.1),
        lambda it: lr_scheduler.CosineAnnealingWarmRestarts(it, 3),
        lambda it: lr_scheduler.SequentialLR(it, [step(it), milestones(it)], [2]),
        lambda it: lr_scheduler.ChainedScheduler([step(it), milestones(it)]),
        lr_scheduler.ReduceLROnPlateau,
    ]:
        scheduler = make(optimiser := torch.optim.SGD([torch.ones(1)], lr=0.1))
        if make is not lr_scheduler.ReduceLROnPlateau:
            optimiser.step(), scheduler.step()
        yield scheduler


def test_the_state_of_real_training_objects_comes_back_and_loads(round_trip):
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.BatchNorm2d(3))
    (scaler := torch.amp.GradScaler("cpu")).scale(torch.ones(1))
    objects = [model, scaler, *optimisers(), *schedulers()]
    assert len(objects) > 20
    for each, loaded in zip(objects, round_trip([it.state_dict() for it in objects]), strict=True):
        each.load_state_dict(loaded)


def test_every_generator_goes_on_from_its_state(round_trip):
    bits = [kind(1) for kind in (np.random.PCG64, np.random.MT19937, np.random.Philox)]

    def draw():
        return random.gauss(0, 1), np.random.randn(), torch.rand(1), [b.random_raw() for b in bits]

    draw()
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    loaded, expected = round_trip([*states, *(it.state for it in bits)]), draw()
    random.setstate(loaded[0]), np.random.set_state(loaded[1]), torch.set_rng_state(loaded[2])
    for generator, state in zip(bits, loaded[3:], strict=True):
        generator.state = state
    assert_same(draw(), expected)


class Special(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("save", [tlt.save_state, tlt.save_async])
def test_anything_else_is_refused_by_name_before_a_byte_is_written(save, tmp_path):
    for value, words in [
        (argparse.Namespace(), "a argparse.Namespace is"),
        (torch.nn.ReLU(), "save its state_dict"),
        ({1}, "a set is"),
        (len, "function"),
        (collections.defaultdict(list), "defaultdict"),
        (collections.namedtuple("Pair", "a")(1), "Pair"),
        ({(1, 2): 3}, "the key (1, 2) is a tuple"),
        ({0.5: 3}, "the key 0.5 is a float"),
        (np.array([None]), "dtype object"),
        (torch.ones(1).as_subclass(Special), "Special"),
        (torch.ones(1, device="meta"), "a meta tensor"),
        (torch.eye(2).to_sparse_csr(), "sparse_csr"),
        (tl.empty(1, "complex128"), "complex128"),
    ]:
        with pytest.raises(tl.UnsupportedError, match=re.escape(words)) as caught:
            save({"fine": torch.ones(1), "extra": [0, value]}, tmp_path / "state")
        assert "state['extra'][1]: " in str(caught.value)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("save", [tlt.save_state, tlt.save_async])
@isolated
def test_a_tensor_whose_storage_is_freed_is_refused_and_left_alone(save, tmp_path):
    for nbytes in (0, 8):
        whole = torch.ones(100, 100)
        views = whole.t(), whole[:, 1], whole
        whole.untyped_storage().resize_(nbytes)
        for view in views:
            with pytest.raises(tl.UnsupportedError, match=r"state\['w'\]: .*freed"):
                save({"w": view}, tmp_path / "state")
        assert whole.untyped_storage().nbytes() == nbytes
    assert not os.listdir(tmp_path)


def test_a_plain_checkpoint_loads_as_a_dict_that_can_be_saved_again(tmp_path):
    tlt.save({"bias": torch.ones(2)}, tmp_path / "model.safetensors", {"step": "1"})
    loaded = tlt.load_state(tmp_path)
    assert loaded.metadata == {"step": "1"} and loaded["bias"].tolist() == [1, 1]
    tlt.save_state({"model": loaded}, tmp_path / "state")
    assert_same(tlt.load_state(tmp_path / "state"), {"model": dict(loaded)})


def flat_state():
    turned = torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last)
    bias, (query, key) = torch.randn(4), torch.randn(4, 2).chunk(2)
    return {"turned": turned, "bias": bias, "tied": bias, "query": query, "key": key}


def test_load_gives_the_tensors_of_a_flat_state_and_not_its_entries(tmp_path):
    state, path = flat_state(), tmp_path / "state"
    tlt.save_state(state, path)
    loaded = tlt.load(path)
    assert_same(dict(loaded), state)
    assert shares(loaded["bias"], loaded["tied"]) and loaded.metadata == {"format": "pt"}
    part = tlt.load(path, names=["turned", "tied"], dtype=torch.half, slices={"turned": 1})
    assert_same(dict(part), {"turned": state["turned"][1].half(), "tied": state["bias"].half()})
    assert all(map(tlt.is_lent, [*loaded.values(), *part.values()]))
    with pytest.raises(tl.InvalidError, match="has no tensor 'turned#storage'"):
        tlt.load(path, names=["turned#storage"])


@pytest.mark.parametrize("state", [{"model": {"w": torch.ones(1)}}, {"step": 1}, [torch.ones(1)]])
def test_load_and_serve_refer_any_other_state_to_load_state(state, tmp_path):
    tlt.save_state(state, path := tmp_path / "state")
    for call in tlt.load, lambda it: tlt.serve(it, tmp_path / "socket"):
        with pytest.raises(tl.CheckpointFormatError, match="use load_state"):
            call(path)


@pytest.mark.parametrize(("save", "detach"), [(tlt.save_state, False), (torch.save, True)])
def test_serve_takes_a_flat_state_and_a_file_of_torch_save(save, detach, tmp_path):
    save(state := flat_state(), tmp_path / "w.pt")
    with tlt.serve(tmp_path / "w.pt", tmp_path / "socket", detach, dtype=torch.half):
        served = tlt.attach(tmp_path / "socket")
    assert_same(sorted(served.items()), sorted((name, it.half()) for name, it in state.items()))
    assert served["bias"].data_ptr() == served["tied"].data_ptr()


@pytest.mark.parametrize("save", [tlt.save_state, save_and_wait])
def test_a_save_to_a_folder_advises_only_what_it_can_do(save, tmp_path):
    def refused():
        with pytest.raises(IsADirectoryError, match=r"a file in it, such as model\.safetensors$"):
            save({}, tmp_path)

    run_in_child(refused)


def test_a_save_that_is_not_atomic_writes_the_same_file(tmp_path):
    tlt.save_state(every_kind(), tmp_path / "atomic")
    tlt.save_state(every_kind(), tmp_path / "in place", atomic=False)
    assert (tmp_path / "in place").read_bytes() == (tmp_path / "atomic").read_bytes()


def test_load_state_takes_a_pool_and_reports_progress(tmp_path):
    tlt.save_state([torch.ones(1024)], tmp_path / "state")
    pool, seen = tl.Pool(), []
    loaded = tlt.load_state(tmp_path / "state", pool=pool, progress=lambda *it: seen.append(it))
    assert pool.stats()["live_bytes"] == loaded[0].nbytes and seen[-1] == (4096, 4096)


@pytest.mark.newest
def test_the_safetensors_package_reads_each_tensor_under_its_path(tmp_path):
    from safetensors.torch import load_file

    model = torch.nn.Linear(2, 3).state_dict()
    tlt.save_state({"model": model, "rest": every_kind()}, tmp_path / "state")
    assert torch.equal(load_file(tmp_path / "state")["model.weight"], model["weight"])


@pytest.mark.newest
@pytest.mark.parametrize("save", [tlt.save_state, save_and_wait])
@isolated
def test_a_vendors_tensors_are_saved_after_their_stream_and_load_on_any_device(
    plugin, save, tmp_path
):
    from test_privateuse import on_device, set_up

    vendor, path = set_up(plugin), tmp_path / "state"
    lent, private = tlt.empty(2, device="acme"), on_device([0.0, 0.0, 0.0])
    vendor.stream = vendor.npu.stream()
    save([lent.fill_(1), private.fill_(2), private[1:], np.arange(2), b"x"], path)
    expected = [torch.ones(2), torch.full([3], 2.0), torch.full([2], 2.0), np.arange(2), b"x"]
    assert_same(tlt.load_state(path), expected)
    *tensors, array, text = tlt.load_state(path, "acme:1")
    assert all(str(it.device) == "acme:1" and tlt.is_lent(it) for it in tensors)
    assert_same([*(it.cpu() for it in tensors), array, text], expected)
    assert shares(tensors[1], tensors[2])


@pytest.mark.newest
def test_the_examples_in_the_docs_run(tmp_path):
    pages = "docs/reference/training-checkpoints.md", "docs/reference/state-format.md"
    run(*python("\n".join(block for page in pages for block in examples_in(page))), cwd=tmp_path)
