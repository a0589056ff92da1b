"""Checks that arrays suit a model's inputs, and casts them to its types."""

from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes  # noqa: F401  Teaches NumPy the names bfloat16 and float8_e4m3fn.
import numpy as np
from numpy.typing import NDArray

from modelgym_cli.errors import InputError, choices_hint, listing
from modelgym_cli.settings.shapes import Shape
from modelgym_cli.tensors.signature import TensorSpec

Array = NDArray[Any]
# The arrays of one run, by tensor name.
Feed = dict[str, Array]

# NumPy's codes for complex numbers, objects, text and times.
_NOT_REAL_NUMBERS = "cOSUMm"


def conform(given: Mapping[str, Any], inputs: Sequence[TensorSpec], *, round_floats: bool = False) -> Feed:
    """Return a user's arrays in the model's types, or raise an error that names the one that does not fit.

    A cast that would change a value is refused. `round_floats` makes an exception for floats, since NumPy saves
    float64 by default.
    """
    names = [spec.name for spec in inputs]
    for name in given:
        if name not in names:
            raise InputError(f"The model has no input '{name}'.", choices_hint(str(name), names, "Inputs"))
    if missing := [name for name in names if name not in given]:
        raise InputError(f"No value was given for {listing(missing)}.", f"Inputs: {listing(names)}.")
    feed = {spec.name: _cast_without_loss(np.asarray(given[spec.name]), spec, round_floats) for spec in inputs}
    _check_axes(feed, inputs)
    return feed


def cast_feed(feed: Mapping[str, Any], inputs: Sequence[TensorSpec]) -> Feed:
    """Cast the source model's inputs to a runner's types, rounding where they are narrower.

    An engine takes float32 for a file's float64, and one from TensorRT 8 takes int32 for int64.
    """
    return {spec.name: np.asarray(feed[spec.name], spec.dtype) for spec in inputs}


def _cast_without_loss(array: Array, spec: TensorSpec, round_floats: bool) -> Array:
    if array.dtype == spec.dtype:
        return array
    if array.dtype.kind not in _NOT_REAL_NUMBERS:
        with np.errstate(all="ignore"):
            cast = array.astype(spec.dtype)
            if round_floats and spec.is_float:
                is_safe = np.array_equal(np.isfinite(cast), np.isfinite(array))
            else:
                is_safe = _same_values(array, cast)
        if is_safe:
            return cast
    raise InputError(
        f"The input '{spec.name}' is {spec.dtype}, and these {array.dtype} values would change if cast.",
        f"Convert them to {spec.dtype} yourself.",
    )


def _same_values(array: Array, cast: Array) -> bool:
    survives_round_trip = np.array_equal(cast.astype(array.dtype), array, equal_nan=True)
    # -1 survives a round trip through an unsigned type too.
    return survives_round_trip and np.array_equal(cast < 0, array < 0)


def _check_axes(feed: Feed, inputs: Sequence[TensorSpec]) -> None:
    first_seen: dict[str, tuple[int, str]] = {}
    for spec in inputs:
        shape = feed[spec.name].shape
        if not _fits(shape, spec):
            raise InputError(
                f"The input '{spec.name}' has shape {list(shape)}.", f"The model takes {spec.shape_text()}."
            )
        for index, axis in spec.dynamic_axes().items():
            size, owner = first_seen.setdefault(axis, (shape[index], spec.name))
            if size != shape[index]:
                raise InputError(
                    f"The axis '{axis}' is {size} in '{owner}' and {shape[index]} in '{spec.name}'.",
                    "Inputs that share an axis need the same size on it.",
                )


def _fits(shape: Shape, spec: TensorSpec) -> bool:
    """Whether the rank and the fixed axes are those of the input."""
    if spec.shape is None:
        return True
    if len(shape) != len(spec.shape):
        return False
    return all(axis == size for axis, size in zip(spec.shape, shape, strict=True) if isinstance(axis, int))


def shapes_of(feed: Feed) -> dict[str, Shape]:
    """Return each array's shape, by name."""
    return {name: array.shape for name, array in feed.items()}


def profile_shapes(feed: Feed, inputs: Sequence[TensorSpec]) -> dict[str, Shape]:
    """Return what a profile constrains: each input's shape, or its values where it is itself a shape."""
    return {
        spec.name: tuple(feed[spec.name].ravel().tolist()) if spec.holds_shape else feed[spec.name].shape
        for spec in inputs
    }
