"""`assign` and `shared_bytes`."""

import mmap

import pytest
import torch
from torch import nn

import tensorlend as tl
import tensorlend.torch as tlt
from device_support import filled, isolated
from support import TIMEOUT, child, run_in_child, wait_until
from test_privateuse import set_up


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(8, 4), nn.BatchNorm1d(4)
        self.head = nn.Linear(4, 8, bias=False)
        self.head.weight = self.table.weight
        self.norm.bias.requires_grad_(False)
        self.register_buffer("scale", torch.full((1,), 2.0, device="cpu"), persistent=False)
        self.eval()

    def forward(self, ids):
        return self.head(self.norm(self.table(ids))) * self.scale


IDS = torch.tensor([1, 5])


def build(device, kind=Tied, *args):
    with torch.device(device):
        return kind(*args)


def fingerprint(model):
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
    return [(name, id(it), it.data_ptr(), it.dtype, it._version) for name, it in tensors]


@pytest.mark.parametrize("device", ["meta", "cpu"])
@pytest.mark.parametrize("absent", [None, "head.weight", "table.weight"])
def test_a_model_takes_loaded_weights_and_keeps_ties_and_unsaved_buffers(device, absent, tmp_path):
    source, model = Tied(), build(device)
    tlt.save(source.state_dict() | {"extra": torch.ones(1)}, tmp_path / "m")
    weights, scale = tlt.load(tmp_path / "m"), model.scale
    weights.pop(absent, None)
    model.table.weight.note = "kept"
    assert tlt.assign(model, weights) == ["extra"]
    assert torch.equal(model(IDS), source(IDS))
    assert model.head.weight is model.table.weight and model.head.weight.note == "kept"
    assert model.scale is scale and list(model.state_dict()) == list(source.state_dict())
    assert [it.requires_grad for it in model.parameters()] == [True, True, False]
    addresses = {it.data_ptr() for it in weights.values()}
    assert all(it.data_ptr() in addresses for it in model.parameters())


@pytest.mark.parametrize("device", ["meta", "cpu"])
@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"norm.running_var": None, "x": 1}, tl.InvalidError, r"norm.running_var \(unused: x\)"),
        ({"table.weight": None, "head.weight": None}, tl.InvalidError, r"missing: \w+\.weight$"),
        ({"norm.bias": torch.ones(5)}, tl.InvalidError, r"norm.bias has shape \[5\], not \[4\]"),
        ({"norm.bias": torch.ones(4, device="meta")}, tl.InvalidError, "norm.bias is on meta"),
        ({"norm.weight": torch.ones(4).int()}, tl.InvalidError, "norm.weight is torch.int32"),
        ({"head.weight": torch.ones(8, 4)}, tl.InvalidError, "are tied, but their weights differ"),
        ({"norm.bias": [0.0] * 4}, tl.UnsupportedError, "norm.bias is a list"),
    ],
)
def test_weights_that_do_not_fit_are_named_and_change_nothing(device, change, error, text):
    model, weights = build(device), Tied().state_dict() | change
    before = fingerprint(model)
    with pytest.raises(error, match=text):
        tlt.assign(model, {name: it for name, it in weights.items() if it is not None})
    assert fingerprint(model) == before


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_a_failure_halfway_is_undone(device):
    def refuse(module, name, buffer):
        if name == "running_var" and buffer.dtype == torch.float64:
            raise KeyboardInterrupt

    model, weights = build(device), Tied().double().state_dict()
    before = fingerprint(model)
    hook = nn.modules.module.register_module_buffer_registration_hook(refuse)
    with hook, pytest.raises(KeyboardInterrupt):
        tlt.assign(model, weights)
    assert fingerprint(model) == before


def test_what_is_not_saved_and_on_meta_is_named_unless_the_weights_have_it():
    model = build("meta")
    model.scale, model.norm.mask = model.scale.to("meta"), torch.ones(1, device="meta")
    with pytest.raises(tl.InvalidError, match=r"still on meta: scale, norm\.mask"):
        tlt.assign(model, Tied().state_dict())
    tlt.assign(model, Tied().state_dict() | dict.fromkeys(["scale", "norm.mask"], torch.ones(1)))
    assert model(IDS).is_cpu and "scale" not in model.state_dict()


def send_versions(end):
    pool = tl.Pool()
    for version in range(3):
        weights = tlt.share(Tied(), pool=pool).state_dict()
        weights["table.weight"].fill_(version)
        end.send(weights)
        size = pool.stats()["live_bytes"]
        del weights
        end.recv()
        wait_until(lambda size=size: pool.stats()["lent_bytes"] <= size)
    end.send("one version is held")


@pytest.mark.parametrize("device", ["meta", "cpu"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_each_new_version_lets_go_of_the_one_before(device, mode, pipe):
    (here, there), model = pipe, build(device)
    with child(send_versions, there):
        for version in range(3):
            with mode():
                tlt.assign(model, here.recv())
            assert tlt.is_lent(model.head.weight) and (model.head.weight == version).all()
            model(IDS).sum().backward()
            here.send("next")
        assert here.recv() == "one version is held"


def test_an_optimizer_keeps_its_parameters_and_a_stale_backward_pass_fails():
    model, weights = nn.Linear(1, 1, bias=False), {"weight": torch.tensor([[3.0]])}
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    stale = model.weight.square().sum()
    tlt.assign(model, weights)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
    model(torch.ones(1)).backward()
    optimizer.step()
    assert weights["weight"].item() == 2
    tlt.assign(model, {"weight": torch.ones(1, 1).bfloat16()})
    assert (model.weight.dtype, model.weight.grad) == (torch.bfloat16, None)


def test_parameters_over_the_same_memory_count_as_tied():
    model = build("meta")
    model.head.weight = nn.Parameter(model.table.weight.data)
    weights = Tied().state_dict()
    del weights["head.weight"]
    tlt.assign(model, weights)
    assert model.head.weight.data_ptr() == model.table.weight.data_ptr() != 0


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_an_unsaved_alias_of_a_parameter_follows_it(device):
    model, weights = build(device, nn.Linear, 2, 2), nn.Linear(2, 2).state_dict()
    model.register_buffer("alias", model.weight.detach(), persistent=False)
    tlt.assign(model, weights)
    assert model.alias.data_ptr() == weights["weight"].data_ptr()


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_other_unsaved_views_of_a_parameter_follow_it_and_keep_their_gradients(device):
    model = build(device, nn.Linear, 3, 2)
    model.turned = model.weight.t()
    model.register_buffer("row", model.weight.detach()[1], persistent=False)
    for dtype in torch.float32, torch.float64:
        weight = torch.randn(4, 3, dtype=dtype)[2:]
        tlt.assign(model, {"weight": weight, "bias": torch.ones(2)})
        assert torch.equal(model.turned, weight.t()) and torch.equal(model.row, weight[1])
        assert model.row.data_ptr() == weight[1].data_ptr() and not model.row.requires_grad
        model.turned[0].sum().backward()
        assert model.weight.grad.tolist() == [[1, 0, 0]] * 2


@pytest.mark.parametrize(
    ("view", "weight"),
    [
        (lambda it: it.view(-1), torch.ones(3, 2).t()),
        (lambda it: it.view(torch.uint8), torch.ones(2, 3)),
        (lambda it: it.as_strided([7], [1]), torch.ones(2, 3)),
    ],
    ids=["other strides", "another dtype", "more than the weight"],
)
def test_an_unsaved_view_that_cannot_follow_is_named_and_changes_nothing(view, weight):
    model, flat = nn.Linear(3, 2, bias=False), torch.zeros(8)
    model.weight.data, model.beside = flat[:6].view(2, 3), flat[6:]
    model.view = view(model.weight.detach())
    before = fingerprint(model)
    with pytest.raises(tl.InvalidError, match=r"weights: view is an unsaved view of weight [^,]*,"):
        tlt.assign(model, {"weight": weight})
    assert fingerprint(model) == before
    del model.view
    tlt.assign(model, {"weight": weight})
    assert model.beside.data_ptr() == flat[6:].data_ptr()


def normalise(path, kind):
    model = build("meta", kind, 2, 1e-5, 0.1, True, True)
    with tl.Subscriber(path) as subscriber:
        tlt.assign(model, subscriber.recv(timeout=TIMEOUT))
    model(torch.randn(4, 2, 3) + 9)
    assert tlt.is_lent(model.weight) and model.running_mean.all()


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_a_workers_running_statistics_are_its_own(kind, tmp_path):
    state = kind(2, affine=True, track_running_stats=True).state_dict()
    with tl.Publisher(tmp_path / "topic") as publisher:
        publisher.publish(state)
        run_in_child(normalise, tmp_path / "topic", kind)
        with tl.Subscriber(tmp_path / "topic") as subscriber:
            late = subscriber.recv(timeout=TIMEOUT)
    assert all(torch.equal(late[name], it) for name, it in state.items())


def test_post_hooks_run_as_in_load_state_dict_and_only_after_a_success():
    def note(module, report):
        seen.append((module, model[0].weight.item(), report.missing_keys[:]))
        report.unexpected_keys[:] = [it for it in report.unexpected_keys if it != "old"]

    model, seen = nn.Sequential(nn.Linear(1, 1, bias=False)), []
    for module in model.modules():
        module.register_load_state_dict_post_hook(note)
    with pytest.raises(tl.InvalidError):
        tlt.assign(model, {})
    assert tlt.assign(model, {"0.weight": torch.full((1, 1), 3.0), "old": 1, "x": 2}) == ["x"]
    assert seen == [(model[0], 3, []), (model, 3, [])]


def test_a_models_own_parameters_can_change_places():
    model = nn.ParameterDict({"online": torch.tensor(1.0), "target": torch.tensor(2.0)})
    tlt.assign(model, {"online": model.target, "target": model.online})
    assert (model.online.item(), model.target.item()) == (2, 1)


class Counting(nn.Linear):
    def get_extra_state(self):
        return vars(self).get("count")

    def set_extra_state(self, count):
        self.count = count


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "kind",
    [
        lambda: nn.GRU(2, 2),
        lambda: nn.utils.weight_norm(nn.Linear(2, 2)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)),
        lambda: nn.Sequential(*[nn.Linear(2, 2)] * 2),
    ],
    ids=["recurrent", "weight norm", "parametrized", "a module used twice"],
)
def test_modules_that_derive_or_cache_their_weights_use_the_new_ones(kind):
    model, x = build("meta", kind), torch.ones(1, 2)
    for source in kind(), kind():
        assert tlt.assign(model, source.state_dict()) == []
        assert torch.equal(model(x)[0], source(x)[0])


def test_extra_state_is_set_or_missed():
    model = Counting(1, 1)
    with pytest.raises(tl.InvalidError, match="missing: _extra_state"):
        tlt.assign(model, nn.Linear(1, 1).state_dict())
    tlt.assign(model, nn.Linear(1, 1).state_dict() | {"_extra_state": 5})
    assert model.count == 5


# The newest torch has no TorchScript, so only the run on torch 2.5 has this test.
if hasattr(torch.jit, "script"):

    def test_a_scripted_model_takes_weights():
        source, model = Tied(), torch.jit.script(Tied())
        source.norm.running_mean += 1
        # TorchScript saves every buffer.
        assert tlt.assign(model, source.state_dict() | {"scale": source.scale}) == []
        assert torch.equal(model(IDS), source(IDS))


class Scaled(nn.Linear):
    def get_extra_state(self):
        return torch.tensor(2.0)

    def set_extra_state(self, scale):
        self.largest = (self.weight * scale).max().item()


def test_extra_state_is_set_after_the_weights_and_as_a_torch_tensor(tmp_path):
    source, model = Scaled(1, 1), Scaled(1, 1)
    with tl.serve(source.state_dict(), tmp_path / "socket"):
        tlt.assign(model, tl.attach(tmp_path / "socket"))
    assert model.largest == 2 * source.weight.item()
    before = fingerprint(model)
    with pytest.raises(TypeError):
        tlt.assign(model, Scaled(1, 1).state_dict() | {"_extra_state": None})
    assert fingerprint(model) == before and model.largest == 2 * source.weight.item()


@pytest.mark.parametrize("attach", [tl.attach, tlt.attach])
def test_attached_weights_are_shared_until_a_page_is_written(attach, tmp_path):
    source, model = nn.Linear(512, 512, bias=False), build("meta", nn.Linear, 512, 512, False)
    assert tlt.shared_bytes(source) == tlt.shared_bytes(model) == 0
    with tl.serve(source.state_dict(), tmp_path / "socket"):
        weights, untouched = attach(tmp_path / "socket"), tl.attach(tmp_path / "socket")
    tlt.assign(model, weights)
    assert tlt.shared_bytes(model) == source.weight.nbytes
    assert torch.equal(model.weight, source.weight)
    model.weight.data[256, 1] = 9
    assert tlt.shared_bytes(model) == source.weight.nbytes - mmap.PAGESIZE
    assert untouched["weight"].tobytes() == source.weight.detach().numpy().tobytes()


def test_ties_and_overlapping_views_are_counted_once():
    model = Tied()
    model.table.weight.data = tlt.empty(8, 4)
    model.register_buffer("row", model.table.weight.data[2])
    assert tlt.shared_bytes(model) == 8 * 4 * 4


@isolated
def test_frozen_device_weights_are_refused_since_nothing_protects_them(plugin):
    tl.load_plugin(plugin)
    frozen = tl.tensor(filled(b"1234", "cpu"), device="npu:0", frozen=True)
    with pytest.raises(tl.UnsupportedError, match=r"weight is frozen on npu:0.*alias=True"):
        tlt.assign(nn.Linear(1, 1, bias=False), {"weight": frozen})


@pytest.mark.newest
@isolated
def test_a_model_takes_a_servers_weights_on_a_device(plugin, tmp_path):
    set_up(plugin)
    source = nn.Linear(4, 2)
    with tlt.serve(source.state_dict(), tmp_path / "socket", detach=True, device="npu:1"):
        weights = tlt.attach(tmp_path / "socket", alias=True, strict=True)
    for model in build("meta", nn.Linear, 4, 2), nn.Linear(4, 2):
        tlt.assign(model, weights)
        assert str(model.weight.device) == "acme:1" and tlt.shared_bytes(model) == 40
        assert torch.equal(model.weight.detach().cpu(), source.weight)
