"""Puts weights into a model where they are, in place of copying them into the model's own."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module, Parameter

from .. import _native
from .._errors import InvalidError, UnsupportedError

_EXTRA_STATE = "_extra_state"
# An error lists this many names of each kind.
_MOST_NAMES = 12


@dataclass
class _Entry:
    """One tensor of a model. It has several places and names if it is tied."""

    tensor: torch.Tensor
    places: list[tuple[Module, str]] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    is_saved: bool = False
    value: torch.Tensor | None = None


def assign(model: Module, weights: Mapping[str, Any]) -> list[str]:
    """Make `weights` the model's parameters and buffers, without a copy.

    The model takes their dtypes and devices, and lets go of what it had. Tied weights need only one
    of their names, and stay tied. Other buffers that are not saved stay as they are. If a weight
    is missing or does not fit, or anything would be left on `meta`, this raises `InvalidError` and
    changes nothing. It returns the names in `weights` that the model has no use for.

        >>> with torch.device("meta"):
        ...     model = torch.nn.Linear(4, 2)
        >>> weights = {"weight": tlt.empty(2, 4), "bias": tlt.empty(2), "old": tlt.empty(1)}
        >>> tlt.assign(model, weights)
        ['old']
        >>> tlt.is_lent(model.weight)
        True
    """
    if not isinstance(model, Module) or not isinstance(weights, Mapping):
        kinds = f"a {type(model).__name__} and a {type(weights).__name__}"
        raise UnsupportedError(f"expected a module and tensors by name, not {kinds}")
    entries, stateful = _survey(model)
    keys = _match(model, [*(name for it in entries for name in it.names), *stateful], weights)
    # Extra state may be any object, but a module expects its tensors to be torch's.
    states = {name: weights[keys[name]] for name in stateful if name in keys}
    states = {name: it for name, it in states.items() if not isinstance(it, _native.Tensor)}
    # A tensor that is made in inference mode could never be trained or changed outside it.
    with torch.inference_mode(False), torch.no_grad():
        values = _as_torch({n: weights[key] for n, key in keys.items() if n not in states})
        _choose_values(entries, values)
        _check(entries, values, [name for name in stateful if name not in keys], keys, weights)
        with contextlib.ExitStack() as undo:
            for module in stateful.values():
                undo.callback(module.set_extra_state, module.get_extra_state())
            for entry in entries:
                if entry.value is not None:
                    _put(entry, entry.value, undo)
            # As in `load_state_dict`, a module has its weights before it gets its extra state.
            for name, module in stateful.items():
                module.set_extra_state(states[name] if name in states else values[name])
            undo.pop_all()
        # A backward pass that was begun with the old weights must fail, and not use the new ones.
        for entry in entries:
            if entry.value is not None and _takes_new_data(entry.tensor, entry.value):
                torch.autograd.graph.increment_version(entry.tensor)
    torch.clear_autocast_cache()
    return _unused(keys, weights)


def _survey(model: Module) -> tuple[list[_Entry], dict[str, Module]]:
    """Find the model's tensors, and its modules that have extra state."""
    entries: dict[int, _Entry] = {}
    stateful = {}
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        # A TorchScript module keeps its tensors in objects that are not dictionaries.
        members = (*vars(module).items(), *module._parameters.items(), *module._buffers.items())
        for attribute, tensor in members:
            if isinstance(tensor, torch.Tensor) and not _is_derived(module, attribute):
                entry = entries.setdefault(id(tensor), _Entry(tensor))
                entry.places.append((module, attribute))
                entry.names.append(prefix + attribute)
        if type(module).set_extra_state is not Module.set_extra_state:
            stateful[prefix + _EXTRA_STATE] = module
    # Hooks can save a tensor under another name, as activation checkpointing does.
    for name, saved in model.state_dict(keep_vars=True).items():
        if (known := entries.get(id(saved))) is not None:
            known.is_saved = True
            known.names = [name, *(it for it in known.names if it != name)]
        elif name not in stateful:
            raise UnsupportedError(f"the model's {name} is neither a parameter nor a buffer")
    return list(entries.values()), stateful


def _is_derived(module: Module, attribute: str) -> bool:
    """Whether weight or spectral normalisation, or pruning, computes it before each call."""
    sources = (attribute + suffix in module._parameters for suffix in ("_v", "_orig"))
    return attribute in vars(module) and any(sources)


def _match(model: Module, names: list[str], weights: Mapping[str, Any]) -> dict[str, str]:
    """Give the key in `weights` of each name that has one.

    A transformers model and its base model take each other's checkpoints, whose names differ by a
    prefix.
    """
    base = getattr(model, "base_model_prefix", None)
    prefix, keys, taken = f"{base}." if base else "", {}, set(names)
    for name in names:
        other = name.removeprefix(prefix) if name.startswith(prefix) else prefix + name
        if name in weights:
            keys[name] = name
        elif other in weights and other not in taken:
            keys[name] = other
    return keys


def _as_torch(values: dict[str, Any]) -> dict[str, torch.Tensor]:
    ours = {name: value for name, value in values.items() if isinstance(value, _native.Tensor)}
    for name, view in zip(ours, _native.copy_on_write(list(ours.values())), strict=True):
        if view.frozen:
            raise UnsupportedError(
                f"{name} is frozen on {view.device}, where nothing would stop a write; if you will "
                "not write to it, pass alias=True to tensorlend.torch.attach or as_tensor"
            )
        values[name] = _native.to_torch(view)
    for name, value in values.items():
        if not isinstance(value, torch.Tensor) or type(value.data) is not torch.Tensor:
            raise UnsupportedError(f"{name} is a {type(value).__name__}, not an ordinary tensor")
    # A weight may be one of the model's own parameters, whose data is about to be replaced.
    detached = {id(value): value.detach() for value in values.values()}
    return {name: detached[id(value)] for name, value in values.items()}


def _view_of(tensor: torch.Tensor) -> object:
    """Give what two tensors have in common only if they are the same elements."""
    if tensor.layout is not torch.strided or type(tensor.data) is not torch.Tensor:
        return id(tensor)
    # Memory on `meta` has no address.
    start = tensor.data_ptr() or (tensor.untyped_storage()._cdata, tensor.storage_offset())
    return tensor.device, start, tensor.dtype, tensor.shape, tensor.stride()


def _choose_values(entries: list[_Entry], values: dict[str, torch.Tensor]) -> None:
    """Give each entry its own weight, or else that of an entry which has the same memory."""
    for entry in entries:
        entry.value = next((values[name] for name in entry.names if name in values), None)
    if unnamed := [entry for entry in entries if entry.value is None]:
        by_view = {_view_of(it.tensor): it.value for it in entries if it.value is not None}
        for entry in unnamed:
            entry.value = by_view.get(_view_of(entry.tensor))


def _is_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one is other or _view_of(one) == _view_of(other):
        return True
    if (one.device, one.dtype, one.shape) != (other.device, other.dtype, other.shape):
        return False
    # As bytes, a NaN equals itself.
    return torch.equal(*(it.contiguous().view(-1).view(torch.uint8) for it in (one, other)))


def _check(
    entries: list[_Entry],
    values: dict[str, torch.Tensor],
    missing: list[str],
    keys: dict[str, str],
    weights: Mapping[str, Any],
) -> None:
    on_meta, misfits = [], []
    for entry in entries:
        name, old, new = entry.names[0], entry.tensor, entry.value
        if new is None:
            if entry.is_saved:
                missing.append(name)
            elif old.is_meta:
                on_meta.append(name)
        elif type(old.data) is not torch.Tensor or torch.nn.parameter.is_lazy(old):
            raise UnsupportedError(f"the model's {name} is a {type(old).__name__}")
        elif new.is_meta:
            misfits.append(f"{name} is on meta in the weights")
        elif new.shape != old.shape:
            misfits.append(f"{name} has shape {list(new.shape)}, not {list(old.shape)}")
        elif old.requires_grad and not (new.is_floating_point() or new.is_complex()):
            misfits.append(f"{name} is {new.dtype}, and the model's requires a gradient")
        elif not all(_is_same(new, values[it]) for it in entry.names if it in values):
            misfits.append(f"{' and '.join(entry.names)} are tied, but their weights differ")
    problems = [listed(misfits)] if misfits else []
    if missing:
        spare = listed(_unused(keys, weights))
        problems.append(f"missing: {listed(missing)}" + (spare and f" (unused: {spare})"))
    if on_meta:
        problems.append(
            f"not saved, and still on meta: {listed(on_meta)} (build these on a real device or add "
            "them to the weights; for a transformers model, use tensorlend.torch.attach_model)"
        )
    if problems:
        raise InvalidError(f"cannot assign the weights: {'; '.join(problems)}")


def listed(names: Iterable[str]) -> str:
    names = list(map(str, names))
    more = f", and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def _unused(keys: dict[str, str], weights: Mapping[str, Any]) -> list[str]:
    used = set(keys.values())
    return [key for key in weights if key not in used]


def _takes_new_data(old: torch.Tensor, new: torch.Tensor) -> bool:
    """Whether `old` can stay the model's parameter, so that optimizers and hooks keep it."""
    is_ordinary = isinstance(old, Parameter) and not (old.is_meta or old.is_inference())
    return is_ordinary and torch._has_compatible_shallow_copy_type(old, new)


def _put(entry: _Entry, value: torch.Tensor, undo: contextlib.ExitStack) -> None:
    old, new = entry.tensor, value.detach()
    if new.is_inference():
        new = new.new_empty(0).set_(
            new.untyped_storage(), new.storage_offset(), new.shape, new.stride()
        )
    if _takes_new_data(old, new):
        if old.grad is not None and (old.dtype, old.device) != (new.dtype, new.device):
            undo.callback(setattr, old, "grad", old.grad)
            old.grad = None
        undo.callback(setattr, old, "data", old.data)
        old.data = new
        return
    if isinstance(old, Parameter):
        new = torch.Tensor._make_subclass(type(old), new, old.requires_grad)
    vars(new).update(vars(old))
    for module, attribute in entry.places:
        setattr(module, attribute, new)
        undo.callback(setattr, module, attribute, old)
