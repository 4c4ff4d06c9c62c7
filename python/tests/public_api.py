"""Lists the public API. `python public_api.py > public_api.txt` records what has been added.

A line is a name, then a signature or a class's public bases if it has any.
"""

import ast
import dataclasses
import inspect
from pathlib import Path

import tensorlend as tl
import tensorlend.gds
import tensorlend.torch as tlt
import tensorlend.torch.distributed
import tensorlend.torch.multiprocessing as mp

MODULES = [tl, tl.gds, tlt, tlt.distributed, mp]
PROTOCOLS = {"__enter__", "__dlpack__", "__dlpack_device__", "__array_interface__"}


def is_ours(item):
    return (getattr(item, "__module__", None) or "").startswith("tensorlend")


def signature(function):
    """Without annotations, and without `self`."""
    parameters = inspect.signature(function).parameters.values()
    kept = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(kept))


def members(name, owner, attributes=()):
    """What our own classes give `owner`."""
    found = {
        key: item
        for base in owner.__mro__[::-1]
        if is_ours(base)
        for key, item in vars(base).items()
    }
    for key, item in (found | dict.fromkeys(attributes)).items():
        if key in PROTOCOLS or not key.startswith("_"):
            yield f"{name}.{key}", item


def items():
    """Every public name that is ours, with its object where it has one."""
    for module in MODULES:
        for key in module.__all__:
            name, item = f"{module.__name__}.{key}", getattr(module, key)
            if module is not mp or is_ours(item):
                yield name, item
                if inspect.isclass(item):
                    yield from members(name, item, inspect.get_annotations(item))
    # The classes of these have no public names.
    fork = mp.get_context("fork")
    results = {"Queue()": fork.Queue(), "JoinableQueue()": fork.JoinableQueue()}
    results |= {"SimpleQueue()": mp.SimpleQueue(), "Pipe()[0]": mp.Pipe()[0], "Event()": mp.Event()}
    for call, result in (results | {"get_context()": fork}).items():
        yield from members(f"{mp.__name__}.{call}", type(result), vars(result))


def options():
    """Those of the stub that the module knows too."""
    stub = ast.parse(Path(tl.__file__).with_name("_native.pyi").read_text())
    (declared,) = (node for node in stub.body if getattr(node, "name", "") == "Options")
    for field in declared.body:
        try:
            tl.pipe(**{field.target.id: None})
        except TypeError as error:
            if "no option" in str(error):
                continue
        yield field.target.id


def describe(item):
    if not inspect.isclass(item):
        return signature(item) if callable(item) else ""
    is_made_by_users = "__init__" in vars(item) or item.__text_signature__
    if is_made_by_users and not dataclasses.is_dataclass(item):
        return signature(item)
    if not issubclass(item, BaseException):
        return ""
    return " ".join(sorted(base.__name__ for base in item.__mro__[1:-2]))


def listing():
    lines = {name: describe(item) for name, item in items()}
    lines |= {f"tensorlend.pipe:{name}": "" for name in options()}
    lines |= {f"tensorlend.stats():{name}": "" for name in tl.stats()}
    lines |= {f"tensorlend.Pool.stats():{name}": "" for name in tl.Pool().stats()}
    return lines


if __name__ == "__main__":
    print(*(" ".join(line).strip() for line in sorted(listing().items())), sep="\n")
