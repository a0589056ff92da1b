"""Lists every name in `modelgym_cli.__all__`, with the first paragraph of its docstring."""

import dataclasses
import enum
import inspect

import modelgym_cli
from docs.generate.markdown import summary, table

# How the docstring of a member says that it is not public.
_INTERNAL = "for mgym's commands"


def parts():
    """Return the functions, the classes that do work, the settings, the results and the errors."""
    found = {"functions": [], "classes": [], "settings": [], "results": [], "errors": []}
    for name in modelgym_cli.__all__:
        if name != "__version__":
            value = getattr(modelgym_cli, name)
            found[_kind(value)].append(value)
    return {
        "functions": "\n".join(_entry(each.__name__, each) for each in found["functions"]),
        "classes": "\n\n".join(map(_class_section, found["classes"])),
        "settings": _records_table(found["settings"]),
        "results": _records_table(found["results"]),
        "errors": table(["Error", "Base", "Meaning"], list(map(_error_row, found["errors"]))),
    }


def _kind(value):
    if not inspect.isclass(value):
        return "functions"
    if issubclass(value, Exception):
        return "errors"
    if value.__module__.startswith("modelgym_cli.settings"):
        return "settings"
    is_record = dataclasses.is_dataclass(value) and value is not modelgym_cli.OnnxExporter
    return "results" if is_record else "classes"


def _entry(name, function):
    return f"- `{name}{_signature(function)}`<br>{summary(function)}"


def _signature(function):
    """Return the parameters without their types, and the result's class if it is a public one."""
    signature = inspect.signature(function)
    parameters = []
    for parameter in signature.parameters.values():
        default = parameter.default.value if isinstance(parameter.default, enum.Enum) else parameter.default
        if parameter.name != "self":
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    result = getattr(signature.return_annotation, "__name__", None)
    return str(inspect.Signature(parameters)) + (f" -> {result}" if result in modelgym_cli.__all__ else "")


def _class_section(cls):
    entries = []
    for name, member in vars(cls).items():
        if name == "__init__" and member.__name__ == name:
            entries.insert(0, f"- `{cls.__name__}{_signature(member)}`")
        elif (name.startswith("_") and name != "__call__") or _INTERNAL in (inspect.getdoc(member) or ""):
            continue
        elif isinstance(member, property):
            entries.append(f"- `.{name}`<br>{summary(member)}")
        elif inspect.isroutine(member):
            entries.append(_entry(f".{name}", getattr(cls, name)))
    return f"### {cls.__name__}\n\n{summary(cls)}\n\n" + "\n".join(entries)


def _records_table(classes):
    rows = [[f"`{cls.__name__}`", summary(cls), ", ".join(f"`{name}`" for name in _members(cls))] for cls in classes]
    return table(["Class", "Purpose", "Fields or values"], rows)


def _members(cls):
    if issubclass(cls, enum.Enum):
        return [repr(member.value) for member in cls]
    names = [field.name for field in dataclasses.fields(cls)]
    if _kind(cls) == "results":
        names += [name for name, member in vars(cls).items() if isinstance(member, property)]
    return [name for name in names if not name.startswith("_")]


def _error_row(error):
    return [f"`{error.__name__}`", ", ".join(f"`{base.__name__}`" for base in error.__bases__), summary(error)]
