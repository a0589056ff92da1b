"""Checks a config.pbtxt that stays in place against the model that it is about to serve."""

from collections.abc import Iterator, Sequence
from typing import Any

from google.protobuf.text_format import ParseInteger

from modelgym_cli.errors import listing
from modelgym_cli.formats.triton.config import TENSORRT, TYPES, TritonConfig
from modelgym_cli.formats.triton.pbtxt import Message, parse
from modelgym_cli.tensors.profiles import Profile
from modelgym_cli.tensors.signature import TensorSpec

# Triton's DataType in order, since a config may give a type by its number.
_TYPE_NAMES = "INVALID BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING BF16"
_TYPES_BY_NUMBER = {str(number): f"TYPE_{name}" for number, name in enumerate(_TYPE_NAMES.split())}
_UNSTATED_TYPE = "TYPE_INVALID"
_FLOATS = {"TYPE_FP16", "TYPE_FP32", "TYPE_FP64"}
_TRUE = ("true", "True", "t", "1")
_OWN_TENSORS = {
    "input": (
        "batch_input.target_name",
        "sequence_batching.control_input.name",
        "sequence_batching.state.input_name",
    ),
    "output": ("batch_output.target_name", "sequence_batching.state.output_name"),
}
"""The fields that name tensors which Triton itself fills or takes, so that no client sees them as the model does."""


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
        self.max_batch_size = ParseInteger(_last(self._fields, "max_batch_size", "0"), is_signed=True)
        groups = _all(self._fields, "instance_group", dict)
        self._named_profiles = {int(name) for group in groups for name in _all(group, "profile", str)} or {0}
        self._is_batched = self.max_batch_size > 0 or (wanted.backend == TENSORRT and self._implies_batching())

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

    def _implies_batching(self) -> bool:
        """Whether a stated shape lacks one axis, from which the TensorRT backend completes `max_batch_size`."""
        ranks = {spec.name: len(spec.axes) for spec in (*self._wanted.inputs, *self._wanted.outputs)}
        for tensor in (*_all(self._fields, "input", dict), *_all(self._fields, "output", dict)):
            dims = _dims(tensor)
            if _is_ragged(tensor) or (dims and len(dims) + 1 == ranks.get(_last(tensor, "name", ""))):
                return True
        return False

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
        own = {name for path in _OWN_TENSORS[role] for name in _strings_at(self._fields, path)}
        yield from (f"the model has no {role} '{name}'" for name in sorted({*stated, *own} - actual.keys()))
        for name, tensor in stated.items():
            if name in actual:
                yield from self._type_faults(tensor, actual[name])
                if name not in own:
                    yield from self._shape_faults(tensor, actual[name])
        # The TensorRT backend needs every tensor, but fills in an empty list. A pipeline gives the outputs listed.
        is_plan = self._wanted.backend == TENSORRT
        needs_all = bool(stated) if is_plan else role == "input" or not stated
        if needs_all:
            missing = actual.keys() - stated.keys() - own - set(self._wanted.optional_inputs)
            yield from (f"it lacks the {role} '{name}'" for name in sorted(missing))

    def _type_faults(self, tensor: Message, spec: TensorSpec) -> Iterator[str]:
        written = _last(tensor, "data_type", _UNSTATED_TYPE)
        stated, actual = _TYPES_BY_NUMBER.get(written, written), TYPES[spec.dtype]
        if self._wanted.backend == TENSORRT:
            fits = stated in (actual, _UNSTATED_TYPE)
        else:
            # A pipeline's answers are cast to the config's type.
            fits = stated == actual or {stated, actual} <= _FLOATS
        if not fits:
            yield f"'{spec.name}' is {stated} there and {actual} in the model"

    def _shape_faults(self, tensor: Message, spec: TensorSpec) -> Iterator[str]:
        dims = _dims(tensor)
        if dims is None:
            return
        if _is_ragged(tensor):
            # Triton joins such requests end to end, with no batch axis.
            shape = [-1]
        elif spec.holds_shape and self._is_batched and dims:
            # Triton puts the batch size before the values.
            shape = [dims[0] + 1]
        else:
            shape = [-1, *dims] if self._is_batched else dims
        if not shape:
            yield f"'{spec.name}' has an empty reshape, which Triton takes only with batching"
        elif not self._fits(shape, spec):
            yield f"'{spec.name}' is {shape} there and {spec.shape_text()} in the model"

    def _fits(self, shape: list[int], spec: TensorSpec) -> bool:
        """Whether the model takes a stated shape, which may fix a dynamic axis at a size that some profile has."""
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


def _dims(tensor: Message) -> list[int] | None:
    """Return the shape in which the model sees one row, or None if the config does not say."""
    reshapes = _all(tensor, "reshape", dict)
    sizes = _all(reshapes[-1], "shape", str) if reshapes else _all(tensor, "dims", str)
    return [ParseInteger(size, is_signed=True, is_long=True) for size in sizes] if reshapes or sizes else None


def _is_ragged(tensor: Message) -> bool:
    return _last(tensor, "allow_ragged_batch", "") in _TRUE


def _strings_at(message: Message, path: str) -> list[str]:
    """Return every value of a field that is given by a dotted path."""
    name, _, rest = path.partition(".")
    if not rest:
        return _all(message, name, str)
    return [value for inner in _all(message, name, dict) for value in _strings_at(inner, rest)]


def _all(message: Message, name: str, kind: type) -> list[Any]:
    values = message.get(name, [])
    if not all(isinstance(value, kind) for value in values):
        raise ValueError(f"'{name}' holds the wrong kind of value.")
    return values


def _last(message: Message, name: str, default: str) -> str:
    values: list[str] = _all(message, name, str)
    return values[-1] if values and values[-1] else default
