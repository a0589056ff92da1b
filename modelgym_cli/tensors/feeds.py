"""Checks that arrays suit a model's inputs, and casts them only where nothing is lost."""

from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes  # noqa: F401  Teaches NumPy the names bfloat16 and float8_e4m3fn.
import numpy as np
from numpy.typing import NDArray

from modelgym_cli.errors import InputError, choices_hint, listing
from modelgym_cli.settings.shapes import Shape
from modelgym_cli.tensors.signature import TensorSpec

Array = NDArray[Any]
Feed = dict[str, Array]


def conform(given: Mapping[str, Any], inputs: Sequence[TensorSpec], *, round_floats: bool = False) -> Feed:
    """These arrays in the model's own types, or an error that names the one that does not fit.

    `round_floats` lets float64 samples, which is what NumPy saves by default, feed a narrower float.
    """
    names = [spec.name for spec in inputs]
    for name in given:
        if name not in names:
            raise InputError(f"The model has no input '{name}'.", choices_hint(str(name), names, "Inputs"))
    if missing := [name for name in names if name not in given]:
        raise InputError(f"No value was given for {listing(missing)}.", f"Inputs: {listing(names)}.")
    feed = {spec.name: _cast(np.asarray(given[spec.name]), spec, round_floats) for spec in inputs}
    _check_axes(feed, inputs)
    return feed


def _cast(array: Array, spec: TensorSpec, round_floats: bool) -> Array:
    if array.dtype == spec.dtype:
        return array
    if array.dtype.kind not in "cOSUMm":
        with np.errstate(all="ignore"):
            cast = array.astype(spec.dtype)
            if round_floats and spec.is_float:
                if np.array_equal(np.isfinite(cast), np.isfinite(array)):
                    return cast
            elif np.array_equal(cast.astype(array.dtype), array, equal_nan=True) and np.array_equal(
                cast < 0, array < 0
            ):
                return cast
    raise InputError(
        f"The input '{spec.name}' is {spec.dtype}, and these {array.dtype} values would change if cast.",
        f"Convert them to {spec.dtype} yourself.",
    )


def _check_axes(feed: Feed, inputs: Sequence[TensorSpec]) -> None:
    seen: dict[str, tuple[int, str]] = {}
    for spec in inputs:
        shape = feed[spec.name].shape
        if spec.shape is not None and (
            len(shape) != len(spec.shape)
            or any(isinstance(axis, int) and axis != size for axis, size in zip(spec.shape, shape, strict=True))
        ):
            raise InputError(
                f"The input '{spec.name}' has shape {list(shape)}.", f"The model takes {spec.shape_text()}."
            )
        for index, axis in spec.dynamic_axes().items():
            size, owner = seen.setdefault(axis, (shape[index], spec.name))
            if size != shape[index]:
                raise InputError(
                    f"The axis '{axis}' is {size} in '{owner}' and {shape[index]} in '{spec.name}'.",
                    "Inputs that share an axis need the same size on it.",
                )


def profile_shapes(feed: Feed, inputs: Sequence[TensorSpec]) -> dict[str, Shape]:
    """What a profile constrains: each input's shape, or its values where it is itself a shape."""
    return {
        spec.name: tuple(feed[spec.name].ravel().tolist()) if spec.holds_shape else feed[spec.name].shape
        for spec in inputs
    }
