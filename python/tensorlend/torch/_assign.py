"""Puts weights into a model where they are, in place of copying them into the model's own."""

import collections
import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.nn.modules.module import _IncompatibleKeys

from .. import _native
from .._errors import InvalidError, UnsupportedError
from ._state_entries import span_of
from ._state_format import reach

_EXTRA_STATE = "_extra_state"
# Batch and instance normalisation write these buffers in each forward pass in training mode.
# Their names also identify them in a TorchScript module, which has lost its class.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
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
    # The weight whose memory this unsaved tensor is another view of.
    base: "_Entry | None" = None


def assign(model: Module, weights: Mapping[str, Any]) -> list[str]:
    """Make `weights` the model's parameters and buffers, without a copy.

    The model takes their dtypes and devices, and lets go of what it had. Tied weights need only one
    of their names, and stay tied. An unsaved view of a weight follows it, and other buffers that
    are not saved stay as they are. Only the running statistics of normalisation layers are copied.
    If a weight is missing or does not fit, or anything would be left on `meta`, this raises
    `InvalidError` and changes nothing. Otherwise it runs the post-hooks of `load_state_dict`, but
    no pre-hooks, and returns the names in `weights` that the model has no use for.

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
        _follow_bases(entries)
        _check(entries, values, [name for name in stateful if name not in keys], keys, weights)
        with contextlib.ExitStack() as undo:
            for module in stateful.values():
                undo.callback(module.set_extra_state, module.get_extra_state())
            for entry in entries:
                if entry.value is not None:
                    _put(entry, entry.value, undo)
            for entry in entries:
                _reconnect(entry)
            # As in `load_state_dict`, a module has its weights before it gets its extra state.
            for name, module in stateful.items():
                module.set_extra_state(states[name] if name in states else values[name])
            undo.pop_all()
        # A backward pass that was begun with the old weights must fail, and not use the new ones.
        for entry in entries:
            if entry.value is not None and _takes_new_data(entry.tensor, entry.value):
                torch.autograd.graph.increment_version(entry.tensor)
    torch.clear_autocast_cache()
    report = _IncompatibleKeys([], _unused(keys, weights))
    _run_post_hooks(model, report)
    return list(report.unexpected_keys)


def _run_post_hooks(module: Module, report: _IncompatibleKeys) -> None:
    """Keep the order of `load_state_dict`, in which a module comes after its children."""
    for child in module._modules.values():
        if child is not None:
            _run_post_hooks(child, report)
    for hook in list(module._load_state_dict_post_hooks.values()):
        hook(module, report)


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
        if entry.value is not None and any(it in _STATISTICS for _, it in entry.places):
            entry.value = entry.value.clone()
    if unnamed := [entry for entry in entries if entry.value is None]:
        by_view = {_view_of(it.tensor): it.value for it in entries if it.value is not None}
        for entry in unnamed:
            entry.value = by_view.get(_view_of(entry.tensor))


def _has_elements(tensor: torch.Tensor) -> bool:
    """Whether it has elements in a storage, which a view could share."""
    is_ordinary = not torch.nn.parameter.is_lazy(tensor) and type(tensor.data) is torch.Tensor
    return is_ordinary and tensor.layout is torch.strided and tensor.numel() > 0


def _follow_bases(entries: list[_Entry]) -> None:
    """Give each unsaved view of a weight the same view of the new weight, where there is one."""
    views = [it for it in entries if it.value is None and not it.is_saved]
    if not (views := [it for it in views if _has_elements(it.tensor)]):
        return
    by_storage = collections.defaultdict(list)
    for entry in entries:
        if entry.value is not None and _has_elements(entry.tensor):
            by_storage[entry.tensor.untyped_storage()._cdata].append((entry, entry.value))
    for entry in views:
        start, end = span_of(entry.tensor)
        for base, new in by_storage[entry.tensor.untyped_storage()._cdata]:
            first, last = span_of(base.tensor)
            if entry.value is None and first < end and start < last:
                entry.base = base
                if first <= start and end <= last:
                    entry.value = _same_view(entry.tensor, base.tensor, new)


def _same_view(view: torch.Tensor, old: torch.Tensor, new: torch.Tensor) -> torch.Tensor | None:
    """Give what is to `new` as `view` is to `old`, if those two are laid out alike."""
    if not _has_elements(new) or new.shape != old.shape or view.dtype != old.dtype:
        return None
    is_alike = old.stride() == new.stride() or (old.is_contiguous() and new.is_contiguous())
    has_signs = any(it.is_conj() or it.is_neg() for it in (view, old))
    if not is_alike or has_signs or old.numel() != reach(old.shape, old.stride()):
        return None
    offset = new.storage_offset() + view.storage_offset() - old.storage_offset()
    return new.as_strided(view.shape, view.stride(), offset)


def _reconnect(entry: _Entry) -> None:
    """If gradients reached a parameter through the old view, let them through the new one."""
    if entry.base is None or (view := entry.value) is None:
        return
    try:
        if entry.tensor.grad_fn is None:
            return
    except RuntimeError:
        # torch refuses this question for a view that it can no longer differentiate.
        return
    with torch.enable_grad():
        base = getattr(*entry.base.places[0])
        tracked = base.as_strided(view.shape, view.stride(), view.storage_offset())
    for module, attribute in entry.places:
        setattr(module, attribute, tracked)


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
            elif entry.base is not None:
                misfits.append(
                    f"{name} is an unsaved view of {entry.base.names[0]} that cannot follow the "
                    "new weight (add it to the weights, or compute it when it is used)"
                )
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
