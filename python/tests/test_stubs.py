"""The native module's stubs and docstrings."""

import ast
import inspect
from pathlib import Path

from tensorlend import _native


def check(definitions, owner):
    stubs = {
        node.name: node
        for node in definitions
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
        and "type_check_only" not in map(ast.unparse, node.decorator_list)
        and not node.name.startswith("_")
    }
    assert stubs.keys() == {name for name in vars(owner) if not name.startswith("_")}
    for name, node in stubs.items():
        real = getattr(owner, name)
        assert real.__doc__, name
        if isinstance(node, ast.ClassDef):
            check(node.body, real)
        elif callable(real):
            declared = [each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)]
            assert declared == list(inspect.signature(real).parameters), name


def test_everything_native_has_a_docstring_and_a_stub_with_its_arguments():
    stub = Path(_native.__file__).with_name("_native.pyi")
    check(ast.parse(stub.read_text()).body, _native)
