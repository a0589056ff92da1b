"""Holds every use of a stand-in to the names and signatures of the real class."""

import re

import tensorrt_bindings as real


class Checked:
    """What mgym is given in place of a TensorRT object."""

    def __init__(self, behaviour):
        vars(self).update(behaviour=behaviour, real_class=getattr(real, type(behaviour).__name__))

    def __getattr__(self, name):
        member = getattr(self.real_class, name)
        value = getattr(self.behaviour, name)
        if isinstance(member, property):
            return value

        def call(*arguments, **keywords):
            check_call(member, arguments, keywords)
            return value(*map(unwrapped, arguments), **keywords)

        return call

    def __setattr__(self, name, value):
        member = getattr(self.real_class, name)
        if member.fset is None:
            raise AttributeError(f"{self.real_class.__name__}.{name} is read-only")
        check_call(member.fset, [value], {})
        setattr(self.behaviour, name, value)


def unwrapped(value):
    return value.behaviour if isinstance(value, Checked) else value


def check_call(function, arguments, keywords):
    """Raise TypeError unless an overload takes these arguments. pybind11 lists them in the docstring."""
    overloads = re.findall(r"^\s*(?:\d+\. )?\w*\((.*)\) -> ", function.__doc__, re.MULTILINE)
    if not any(_fits(overload, arguments, keywords) for overload in overloads):
        raise TypeError(f"no overload of {overloads} takes {arguments} {keywords}")


def _fits(overload, arguments, keywords):
    parameters = _parameters(overload)
    given = dict(zip(parameters, arguments, strict=False)) | keywords
    has_extra_or_repeated = len(given) != len(arguments) + len(keywords)
    if has_extra_or_repeated or not given.keys() <= parameters.keys():
        return False
    for name, parameter in parameters.items():
        if name in given and not _is_a(given[name], parameter["type"]):
            return False
        if name not in given and not parameter["default"]:
            return False
    return True


def _parameters(overload):
    """Parse 'self: A, size: int = 0' into a match for each parameter but the first, by name."""
    parameters = {}
    for text in filter(None, re.split(r", (?=\w+: )", overload)):
        parameter = re.fullmatch(r"(?P<name>\w+): (?P<type>.*?)(?P<default> = .*)?", text)
        if parameter["name"] not in ("self", "arg0"):
            parameters[parameter["name"]] = parameter
    return parameters


def _is_a(value, kind):
    kind = re.sub(r"\w+(\.|::)", "", kind)
    if kind in ("bool", "str"):
        return type(value).__name__ == kind
    if kind.startswith(("int", "SupportsInt")):
        return isinstance(value, int)
    if kind.lower() in ("list[str]", "sequence[str]"):
        return isinstance(value, list) and all(isinstance(text, str) for text in value)
    if kind.lower().startswith(("dims", "list", "sequence", "tuple")):
        return isinstance(value, list | tuple) and all(isinstance(size, int) for size in value)
    if kind.lower() == "buffer":
        return isinstance(value, bytes | memoryview)
    if kind.lower().startswith("capsule"):
        return isinstance(value, real.ILogger)
    expected = getattr(real, kind)
    return value.real_class is expected if isinstance(value, Checked) else isinstance(value, expected)
