"""Describes what programs and scripts can depend on: signatures, flags and JSON keys."""

import dataclasses
import enum
import importlib
import inspect
import json

import typer.main
from typer.testing import CliRunner


def resolve(path):
    """Import "module:name" as `from module import name` would."""
    module, name = path.split(":")
    return getattr(importlib.import_module(module), name)


def parameters_of(function):
    """Return each parameter as text: `*` marks a keyword-only one, `**` the rest, and `=` a default."""
    described = []
    for parameter in inspect.signature(function).parameters.values():
        prefix = {parameter.KEYWORD_ONLY: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        default = "" if parameter.default is parameter.empty else f"={parameter.default}"
        described.append(f"{prefix}{parameter.name}{default}")
    return described


def members_of(value):
    """Return the parameters of a function, or of a class and each of its public members, by member name."""
    if not callable(value):
        return {}
    if not inspect.isclass(value):
        return {"()": parameters_of(value)}
    if issubclass(value, enum.Enum):
        return {member.name: [member.value] for member in value}
    members = {}
    if dataclasses.is_dataclass(value):
        members = {field.name: [] for field in dataclasses.fields(value)}
    for name in dir(value):
        member = getattr(value, name)
        if inspect.isfunction(member) or inspect.ismethod(member):
            is_protocol = name in ("__init__", "__bool__", "__enter__", "__fspath__") and member.__name__ == name
            if is_protocol or not name.startswith("_"):
                members[name] = parameters_of(member)
        elif isinstance(member, property) and not name.startswith("_"):
            members[name] = []
    return members


def flags_of(app):
    """Return every spelling of every flag, by command."""
    flags = {}
    for name, command in typer.main.get_command(app).commands.items():
        flags[name] = []
        for parameter in command.params:
            flags[name] += [flag for flag in parameter.opts + parameter.secondary_opts if flag.startswith("-")]
    return flags


def json_keys(app, command):
    """Run a command with --json, and return its exit code and the path of every key that it prints."""
    result = CliRunner().invoke(app, [*command.split(), "--json", "--quiet"], catch_exceptions=False)
    return {"exit": result.exit_code, "keys": sorted(set(_key_paths(json.loads(result.stdout), "")))}


def _key_paths(value, prefix):
    if isinstance(value, list):
        for item in value:
            yield from _key_paths(item, prefix)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield prefix + key
            yield from _key_paths(item, f"{prefix}{key}.")
