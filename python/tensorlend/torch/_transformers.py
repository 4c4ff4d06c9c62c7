"""A transformers model on a server's weights. Only a call imports transformers."""

import collections
import contextlib
import importlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from .._checkpoints import Path, report_copies
from .._errors import InvalidError
from ._assign import listed
from ._checkpoints import attach

# The keywords of `from_pretrained` that say where a model's files are.
_WHERE = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


def attach_model(
    socket_path: Path,
    config: Any,
    model_class: Any = None,
    *,
    timeout: float | None = None,
    alias: bool = False,
    strict: bool = False,
    allow_users: Iterable[int] = (),
    **options: Any,
) -> Any:
    """Give a transformers model, in evaluation mode, whose weights are those of a server.

    `config` is the model's name on the Hub, its folder, or a configuration object; no weights are
    read from there. `model_class` may be an `Auto` class, and defaults to the architecture that
    the configuration names. The model has the weights' dtype and device.

    A missing weight raises `InvalidError`. One that transformers has to convert gives a
    `CopyWarning`, or with `strict` an error. `options` go to `from_pretrained`, and the other
    arguments are as for `attach`.
    """
    transformers = importlib.import_module("transformers")
    if isinstance(config, str | os.PathLike):
        name, where = os.fspath(config), {key: options[key] for key in _WHERE if key in options}
        config = transformers.AutoConfig.from_pretrained(name, **where)
        # Most models that do not generate have no such file.
        with contextlib.suppress(OSError):
            generation = transformers.GenerationConfig.from_pretrained(name, **where)
            options.setdefault("generation_config", generation)
    architecture, config = _architecture(transformers, config, model_class)
    weights = attach(socket_path, timeout, alias=alias, strict=strict, allow_users=allow_users)
    # In their own dtype and on their own device, transformers takes the tensors as they are.
    dtype, device = _commonest_kind(weights)
    if device.type != "cpu":
        options.setdefault("device_map", {"": device})
    model, report = architecture.from_pretrained(
        None,
        config=config,
        state_dict=dict(weights),
        output_loading_info=True,
        # A misfit is reported below, with its name.
        **{"dtype": dtype, "ignore_mismatched_sizes": True} | options,
    )
    misfits = (f"{name} of shape {list(wanted)}" for name, _, wanted in report["mismatched_keys"])
    if missing := sorted([*report["missing_keys"], *misfits]):
        server = f"the server at {os.fspath(socket_path)}"
        raise InvalidError(f"{server} lacks weights of {architecture.__name__}: {listed(missing)}")
    served = {tensor.untyped_storage().data_ptr() for tensor in weights.values()}
    parameters = model.named_parameters()
    if copied := [name for name, it in parameters if it.untyped_storage().data_ptr() not in served]:
        report_copies(f"transformers converted, and so copied, {listed(copied)}", strict)
    return model


def _architecture(transformers: Any, config: Any, model_class: Any) -> tuple[Any, Any]:
    """Give the model's own class, and the configuration that it takes."""
    if model_class is None:
        name = (config.architectures or [""])[0]
        if not hasattr(transformers, name):
            text = "the configuration names no architecture of transformers, so pass a model_class"
            raise InvalidError(text)
        return getattr(transformers, name), config
    if issubclass(model_class, transformers.PreTrainedModel):
        return model_class, config
    # An `Auto` class takes no state dict, and tells its choice only by building a model.
    with torch.device("meta"):
        built = model_class.from_config(config)
    return type(built), built.config


def _commonest_kind(weights: Mapping[str, torch.Tensor]) -> tuple[torch.dtype, torch.device]:
    sizes = collections.Counter({(torch.get_default_dtype(), torch.device("cpu")): 0})
    for tensor in weights.values():
        # Narrower numbers are quantised ones, which no model computes in.
        if tensor.is_floating_point() and tensor.element_size() > 1:
            sizes[tensor.dtype, tensor.device] += tensor.numel()
    return sizes.most_common(1)[0][0]
