"""Writes the config.pbtxt that tells Triton Inference Server how to serve an engine."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from modelgym_cli.errors import InputError
from modelgym_cli.tensors.profiles import Profile
from modelgym_cli.tensors.signature import TensorSpec

_TYPES = {
    "float32": "TYPE_FP32",
    "float16": "TYPE_FP16",
    "bfloat16": "TYPE_BF16",
    "bool": "TYPE_BOOL",
    "int8": "TYPE_INT8",
    "int32": "TYPE_INT32",
    "int64": "TYPE_INT64",
    "uint8": "TYPE_UINT8",
}
_QUEUE_MICROSECONDS = 100


@dataclass(frozen=True, kw_only=True)
class TritonConfig:
    """The content of a config.pbtxt."""

    header: bytes
    """A comment with a hash of the body, by which the file is recognized even after the user has edited it."""
    body: bytes
    max_batch_size: int
    """0 if Triton must not batch requests."""


def triton_config(
    name: str, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], profiles: Sequence[Profile]
) -> TritonConfig:
    """Return the config that serves an engine with this interface as the model `name`."""
    max_batch_size = _max_batch_size([*inputs, *outputs], profiles)
    is_batched = max_batch_size > 0
    lines = [f"name: {_quoted(name)}", 'platform: "tensorrt_plan"', f"max_batch_size: {max_batch_size}"]
    for spec in inputs:
        lines += _block("input", _tensor_fields(spec, is_batched))
    for spec in outputs:
        lines += _block("output", _tensor_fields(spec, is_batched))
    if is_batched:
        lines += _block("dynamic_batching", _batching_fields(profiles, max_batch_size))
    profile_names = ", ".join(f'"{index}"' for index in range(len(profiles)))
    lines += _block("instance_group", ["kind: KIND_GPU", "count: 1", f"profile: [{profile_names}]"])
    body = "".join(f"{line}\n" for line in lines).encode()
    header = f"# Written by mgym for the interface {hashlib.sha256(body).hexdigest()[:16]}.\n"
    return TritonConfig(header=header.encode(), body=body, max_batch_size=max_batch_size)


def _max_batch_size(tensors: Sequence[TensorSpec], profiles: Sequence[Profile]) -> int:
    """Return 0 unless Triton may join requests along one named axis that leads every tensor and can be 1."""
    if any(spec.holds_shape or not spec.axes for spec in tensors):
        return 0
    leading_axes = {spec.axes[0] for spec in tensors}
    if len(leading_axes) != 1 or not isinstance(leading_axes.pop(), str):
        return 0
    ranges = {(bounds.min[0], bounds.max[0]) for bounds in profiles[0].values()}
    if len(ranges) != 1:
        return 0
    low, high = ranges.pop()
    return high if low <= 1 else 0


def _block(name: str, fields: Iterable[str]) -> list[str]:
    return [f"{name} {{", *(f"  {field}" for field in fields), "}"]


def _tensor_fields(spec: TensorSpec, is_batched: bool) -> Iterator[str]:
    if spec.dtype not in _TYPES or spec.shape is None:
        raise InputError(
            f"Triton cannot describe '{spec.name}', which is {spec.dtype} {spec.shape_text()}.",
            "Give it a plain type and a known rank in the model.",
        )
    yield f"name: {_quoted(spec.name)}"
    yield f"data_type: {_TYPES[spec.dtype]}"
    # Triton adds the batch axis itself.
    axes = spec.axes[1:] if is_batched else spec.axes
    if axes:
        dims = [axis if isinstance(axis, int) else -1 for axis in axes]
        yield f"dims: {dims}"
    else:
        # Triton has no tensor without axes, and takes one of a single element in its place.
        yield "dims: [1]"
        yield "reshape { shape: [] }"
    if spec.holds_shape:
        yield "is_shape_tensor: true"


def _batching_fields(profiles: Sequence[Profile], max_batch_size: int) -> Iterator[str]:
    """Yield the dynamic batcher's settings, which prefer the batch sizes that have a pinned profile."""
    pinned: set[int] = set()
    for profile in profiles[1:]:
        pinned.update(bounds.max[0] for bounds in profile.values() if bounds.min == bounds.max)
    if preferred := sorted(size for size in pinned if 1 < size <= max_batch_size):
        yield f"preferred_batch_size: {preferred}"
    yield f"max_queue_delay_microseconds: {_QUEUE_MICROSECONDS}"


def _quoted(text: str) -> str:
    """Return a string in protobuf's text form, which reads any byte from three octal digits."""
    characters = []
    for byte in text.encode():
        is_plain = 32 <= byte < 127 and byte not in b'"\\'
        characters.append(chr(byte) if is_plain else f"\\{byte:03o}")
    return '"' + "".join(characters) + '"'
