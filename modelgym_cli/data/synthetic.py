"""Generates seeded inputs that a model can really take: valid ids, ragged masks, plausible images."""

import math
from collections.abc import Mapping

import numpy as np

from modelgym_cli.errors import InputError
from modelgym_cli.settings.shapes import Shape, shape_text
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.signature import Signature, TensorSpec, ValueRange

# Far above any real batch. Past it, generating would only exhaust the machine's memory.
MOST_ELEMENTS = 2**30
_SMALLEST_IMAGE = 8
_MOST_CHANNELS = 4


def generate(signature: Signature, shapes: Mapping[str, Shape], rng: np.random.Generator) -> Feed:
    """Return random values for every input.

    `shapes` gives each input's shape, or its values where it is itself a shape.
    """
    feed = {}
    for spec in signature.inputs:
        shape = shapes[spec.name]
        if spec.holds_shape:
            feed[spec.name] = np.array(shape, spec.dtype).reshape([int(axis or 0) for axis in spec.axes])
        elif math.prod(shape) > MOST_ELEMENTS:
            raise InputError(
                f"An input '{spec.name}' of {shape_text(shape)} is over {MOST_ELEMENTS:,} elements.",
                "Use the shape flags to check smaller shapes.",
            )
        else:
            values = _values(spec, shape, signature.value_ranges.get(spec.name), rng)
            feed[spec.name] = np.asarray(values).astype(spec.dtype)
    return feed


def _values(spec: TensorSpec, shape: Shape, valid: ValueRange | None, rng: np.random.Generator) -> Array:
    mask = None if valid is None else _mask(spec, shape, valid, rng)
    if mask is not None:
        return mask
    if spec.is_float:
        return _floats(shape, valid, rng)
    if valid is None:
        valid = ValueRange(0, 255 if spec.dtype == "uint8" else 1)
    return rng.integers(int(valid.low), int(valid.high), shape, endpoint=True)


def _mask(spec: TensorSpec, shape: Shape, valid: ValueRange, rng: np.random.Generator) -> Array | None:
    """Return a plausible mask, or None if the input is not one."""
    if valid.is_mask and len(shape) == 2:
        return _ragged_mask(shape, rng)
    if valid.is_mask and len(shape) > 2:
        # One position stays visible in every row, as it does in any real mask.
        return np.asarray((rng.random(shape) < 0.75) | (np.arange(shape[-1]) == 0))
    is_binary = valid.low == 0 and valid.high == 1
    if is_binary and "padding" in spec.name.lower() and len(shape) == 2:
        # PyTorch's key_padding_mask is the other way round: 1 marks padding.
        return ~_ragged_mask(shape, rng)
    return None


def _floats(shape: Shape, valid: ValueRange | None, rng: np.random.Generator) -> Array:
    if _is_image(shape):
        noise = _image(shape, rng)
    elif is_channels_last(shape) and _is_image(planes := (*shape[:-3], shape[-1], *shape[-3:-1])):
        noise = np.ascontiguousarray(np.moveaxis(_image(planes, rng), -3, -1))
    else:
        noise = rng.standard_normal(shape, np.float32)
    if valid is None:
        return noise
    squashed: Array = valid.low + (valid.high - valid.low) * (0.5 + np.tanh(noise / 2) / 2)
    # Exact in fp32, so that an engine narrowed from float64 is given the very same numbers.
    return squashed.astype(np.float32)


def _ragged_mask(shape: Shape, rng: np.random.Generator) -> Array:
    """Return a mask with padding on the right. A batch has one full row and, if it can, one that is mostly padding."""
    rows, length = shape
    shortest = min(length, max(1, length // 4))
    lengths = rng.integers(shortest, length, rows, endpoint=True)
    if rows > 1:
        lengths[0] = length
        lengths[-1] = shortest
    return np.arange(length) < lengths[:, None]


def is_channels_last(shape: Shape) -> bool:
    """Return whether a batch of images of this shape is laid out as [batch, height, width, channels]."""
    return len(shape) > 3 and shape[-1] <= _MOST_CHANNELS < shape[-3]


def _is_image(shape: Shape) -> bool:
    return len(shape) in (4, 5) and min(shape[-2:]) >= _SMALLEST_IMAGE and math.prod(shape) > 0


def _image(shape: Shape, rng: np.random.Generator) -> Array:
    """Return patches at several scales, like a normalized photograph. White noise averages out in a network."""
    height, width = shape[-2:]
    image = 0.2 * rng.standard_normal(shape, np.float32)
    for cells, strength in ((2, 0.6), (6, 0.6), (20, 0.4)):
        coarse = strength * rng.standard_normal((*shape[:-2], cells, cells), np.float32)
        image += _interpolation(height, cells) @ coarse @ _interpolation(width, cells).T
    return image


def _interpolation(size: int, cells: int) -> Array:
    """Return the matrix that interpolates `cells` values linearly to `size`."""
    distance = np.abs(np.linspace(0, cells - 1, size)[:, None] - np.arange(cells))
    weights: Array = np.maximum(0, 1 - distance).astype(np.float32)
    return weights
