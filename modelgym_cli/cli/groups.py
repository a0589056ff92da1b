"""Lets a command take a whole group of options as one parameter.

A group is a function whose parameters are the flags and whose result is the library's value.
A command, or another group, names it in an annotation: `shapes: Annotated[ShapeSettings, Options(shape_options)]`.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_args


@dataclass(frozen=True)
class Options:
    """Marks a parameter whose value `collect` makes from a group of flags."""

    collect: Callable[..., Any]


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Return the command as Typer needs to see it, with one parameter for each flag."""

    @functools.wraps(command)
    def flat_command(**flags: Any) -> None:
        call_with_flags(command, flags)

    parameters = flag_parameters(command)
    flat_command.__dict__["__signature__"] = inspect.Signature(list(parameters.values()))
    flat_command.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
    return flat_command


def flag_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return the function's parameters by name, with each group replaced by its flags.

    A flag that two groups share appears once.
    """
    flags: dict[str, inspect.Parameter] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if group := group_of(parameter):
            flags.update(flag_parameters(group.collect))
        else:
            flags[name] = parameter.replace(kind=parameter.KEYWORD_ONLY)
    return flags


def call_with_flags(function: Callable[..., Any], flags: dict[str, Any]) -> Any:
    """Call a command or a group, after calling each group that it takes."""
    arguments = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if group := group_of(parameter):
            arguments[name] = call_with_flags(group.collect, flags)
        else:
            arguments[name] = flags[name]
    return function(**arguments)


def group_of(parameter: inspect.Parameter) -> Options | None:
    """Return the group that a parameter stands for, or None if it is a flag."""
    for mark in get_args(parameter.annotation):
        if isinstance(mark, Options):
            return mark
    return None
