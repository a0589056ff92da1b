"""Checks a config.pbtxt that stays in place against the model that it is about to serve."""

from collections.abc import Iterator, Sequence
from typing import Any

from modelgym_cli.errors import listing
from modelgym_cli.formats.triton.config import TENSORRT, TYPES, TritonConfig
from modelgym_cli.formats.triton.pbtxt import Message, parse
from modelgym_cli.tensors.profiles import Profile
from modelgym_cli.tensors.signature import TensorSpec


class KeptConfig:
    """An existing config, beside the one that mgym would write. It raises ValueError for one that does not parse.

    What a config leaves out is no fault for a plan, from which Triton completes it.

    Attributes:
        max_batch_size: What the config states, or else 0.
    """

    def __init__(self, text: str, wanted: TritonConfig, profiles: Sequence[Profile]) -> None:
        self._fields = parse(text)
        self._wanted = wanted
        self._profiles = profiles
        self.max_batch_size = int(_last(self._fields, "max_batch_size", "0"))
        groups = _all(self._fields, "instance_group", dict)
        self._named_profiles = {int(name) for group in groups for name in _all(group, "profile", str)} or {0}

    def faults(self) -> Iterator[str]:
        """Yield each reason why the model would not load, or would fail good requests."""
        wanted = self._wanted
        backend = _last(self._fields, "backend", _last(self._fields, "platform", wanted.backend))
        if backend.removesuffix("_plan") != wanted.backend:
            yield f"it is for the backend '{backend}', not '{wanted.backend}'"
            return
        own_file = "model.plan" if wanted.backend == TENSORRT else "model.py"
        if (file := _last(self._fields, "default_model_filename", own_file)) != own_file:
            yield f"it loads '{file}', not '{own_file}'"
        if _last(self._fields, "name", wanted.name) != wanted.name:
            yield f"its name is not '{wanted.name}'"
        if wanted.backend == TENSORRT:
            yield from self._profile_faults()
        elif not self.max_batch_size:
            yield "it has no max_batch_size"
        yield from self._tensor_faults("input", wanted.inputs)
        yield from self._tensor_faults("output", wanted.outputs)

    def unused_profiles(self) -> list[int]:
        """Return the profiles that the config does not list, or that take only batches larger than it allows."""
        unused = []
        for number, profile in enumerate(self._profiles):
            fewest = max((bounds.min[0] for bounds in profile.values() if bounds.min), default=0)
            if number not in self._named_profiles or 0 < self.max_batch_size < fewest:
                unused.append(number)
        return unused

    def _profile_faults(self) -> Iterator[str]:
        if missing := sorted(self._named_profiles - set(range(len(self._profiles)))):
            yield f"the engine has no profile {listing(missing)}"
            return
        most = 0
        for number in self._named_profiles:
            leading = [bounds.max[0] for bounds in self._profiles[number].values() if bounds.max]
            most = max(most, min(leading, default=0))
        if self.max_batch_size > most:
            yield f"max_batch_size is {self.max_batch_size}, and its profiles take {most} at most"

    def _tensor_faults(self, role: str, specs: Sequence[TensorSpec]) -> Iterator[str]:
        stated = {_last(tensor, "name", ""): tensor for tensor in _all(self._fields, role, dict)}
        actual = {spec.name: spec for spec in specs}
        for name, tensor in stated.items():
            if name in actual:
                yield from self._faults_of(tensor, actual[name])
            else:
                yield f"the model has no {role} '{name}'"
        if stated or self._wanted.backend != TENSORRT:
            missing = actual.keys() - stated.keys() - set(self._wanted.optional_inputs)
            yield from (f"it lacks the {role} '{name}'" for name in sorted(missing))

    def _faults_of(self, tensor: Message, spec: TensorSpec) -> Iterator[str]:
        if (dtype := _last(tensor, "data_type", TYPES[spec.dtype])) != TYPES[spec.dtype]:
            yield f"'{spec.name}' is {dtype} there and {TYPES[spec.dtype]} in the model"
        reshapes = _all(tensor, "reshape", dict)
        dims = [int(size) for size in (_all(reshapes[-1], "shape", str) if reshapes else _all(tensor, "dims", str))]
        if reshapes and not dims and not self.max_batch_size:
            yield f"'{spec.name}' has an empty reshape, which Triton takes only with batching"
        elif (reshapes or dims) and not self._fits(dims, spec):
            shape = [-1, *dims] if self.max_batch_size else dims
            yield f"'{spec.name}' is {shape} there and {spec.shape_text()} in the model"

    def _fits(self, dims: list[int], spec: TensorSpec) -> bool:
        """Whether the model takes a stated shape, which may fix a dynamic axis at a size that some profile has."""
        shape = [-1, *dims] if self.max_batch_size else dims
        axes = spec.axes or (1,)
        if len(shape) != len(axes):
            return False
        if any(isinstance(axis, int) and size not in (-1, axis) for size, axis in zip(shape, axes, strict=True)):
            return False
        ranges = [profile[spec.name] for profile in self._profiles if spec.name in profile]
        if spec.holds_shape or not spec.axes or not ranges:
            return True
        return any(
            all(size == -1 or low <= size <= high for low, size, high in zip(each.min, shape, each.max, strict=True))
            for each in ranges
        )


def _all(message: Message, name: str, kind: type) -> list[Any]:
    values = message.get(name, [])
    if not all(isinstance(value, kind) for value in values):
        raise ValueError(f"'{name}' holds the wrong kind of value.")
    return values


def _last(message: Message, name: str, default: str) -> str:
    values: list[str] = _all(message, name, str)
    return values[-1] if values and values[-1] else default
