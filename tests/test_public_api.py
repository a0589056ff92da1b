"""Every public name explains itself."""

import ast
import dataclasses
import enum
import inspect
import itertools
import re

import pytest

import modelgym_cli

PUBLIC = {name: getattr(modelgym_cli, name) for name in modelgym_cli.__all__ if name != "__version__"}


def public_functions():
    """Yield each function and hand-written method, with the text that documents it."""
    for name, value in PUBLIC.items():
        if not inspect.isclass(value):
            yield pytest.param(value, value.__doc__, id=name)
        elif not issubclass(value, enum.Enum):
            for method_name in vars(value):
                method = getattr(value, method_name)
                if not (inspect.isfunction(method) or inspect.ismethod(method)):
                    continue
                if method_name == "__init__" and method.__name__ == "__init__" and not dataclasses.is_dataclass(value):
                    yield pytest.param(method, f"{value.__doc__}{method.__doc__}", id=name)
                elif not method_name.startswith("_"):
                    yield pytest.param(method, method.__doc__, id=f"{name}.{method_name}")


@pytest.mark.parametrize(("function", "text"), list(public_functions()))
def test_each_argument_is_documented(function, text):
    assert text, "it has no docstring"
    arguments = [name for name in inspect.signature(function).parameters if name != "self"]
    assert [name for name in arguments if not re.search(rf"^ +\**{name}: |`{name}`", text, re.MULTILINE)] == []


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if dataclasses.is_dataclass(value)])
def test_each_field_is_documented(name):
    (definition,) = ast.parse(inspect.getsource(PUBLIC[name])).body
    assert ast.get_docstring(definition)
    undocumented = [
        statement.target.id
        for statement, following in itertools.pairwise([*definition.body, None])
        if isinstance(statement, ast.AnnAssign) and not isinstance(following, ast.Expr)
    ]
    assert undocumented == []
