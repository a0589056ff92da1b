"""Writes the config.pbtxt that tells Triton Inference Server how to serve a model."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from modelgym_cli.errors import InputError
from modelgym_cli.formats.triton.pbtxt import block, quoted
from modelgym_cli.settings.shapes import Shape
from modelgym_cli.tensors.signature import TensorSpec

TENSORRT = "tensorrt"
PYTHON = "python"
TYPES = {
    "float32": "TYPE_FP32",
    "float16": "TYPE_FP16",
    "bfloat16": "TYPE_BF16",
    "bool": "TYPE_BOOL",
    "int8": "TYPE_INT8",
    "int32": "TYPE_INT32",
    "int64": "TYPE_INT64",
    "uint8": "TYPE_UINT8",
    "bytes": "TYPE_STRING",
}
_QUEUE_MICROSECONDS = 100


@dataclass(frozen=True, kw_only=True)
class Batching:
    """How Triton joins requests."""

    max_size: int = 0
    """The most rows in a request or a batch. With 0, Triton knows of no batch axis."""
    preferred: Sequence[int] = ()
    joins_requests: bool = True


@dataclass(frozen=True, kw_only=True)
class Warmup:
    """A request that Triton runs on each instance before it calls the model ready."""

    shapes: Mapping[str, Shape]
    """Each input's whole shape."""
    contents: Mapping[str, bytes] = field(default_factory=dict)
    """The bytes of one row of those inputs for which zeros will not do."""


@dataclass(frozen=True, kw_only=True)
class TritonConfig:
    """The content of a config.pbtxt."""

    name: str
    backend: str
    inputs: Sequence[TensorSpec]
    """Their shapes include the batch axis, as do all shapes here."""
    outputs: Sequence[TensorSpec]
    batching: Batching
    optional_inputs: Sequence[str] = ()
    profile_count: int = 0
    on_gpu: bool = True
    instances: int = 1
    warmups: Sequence[Warmup] = ()
    graph_shapes: Sequence[Mapping[str, Shape]] = ()
    """The shapes of the inputs for each CUDA graph to capture."""

    def stamp(self) -> bytes:
        """Return a comment with a hash of the interface, by which the file is recognized after a user's edits."""
        plain = replace(self, instances=1, warmups=(), graph_shapes=())
        return f"# Written by mgym for the interface {hashlib.sha256(plain.body()).hexdigest()[:16]}.\n".encode()

    def body(self) -> bytes:
        """Return the settings, in protobuf's text form."""
        runtime = 'platform: "tensorrt_plan"' if self.backend == TENSORRT else f"backend: {quoted(self.backend)}"
        lines = [f"name: {quoted(self.name)}", runtime, f"max_batch_size: {self.batching.max_size}"]
        for spec in self.inputs:
            optional = ["optional: true"] if spec.name in self.optional_inputs else []
            lines += block("input", [*self._tensor_fields(spec), *optional])
        for spec in self.outputs:
            lines += block("output", self._tensor_fields(spec))
        if self.batching.max_size:
            lines += block("dynamic_batching", self._batching_fields())
        lines += block("instance_group", self._instance_fields())
        if self.graph_shapes:
            lines += block("optimization", block("cuda", self._graph_fields()))
        for number, warmup in enumerate(self.warmups):
            lines += block("model_warmup", [f'name: "shape {number}"', *self._warmup_fields(warmup)])
        return "".join(f"{line}\n" for line in lines).encode()

    def warmup_files(self) -> dict[str, bytes]:
        """Return the files that the config names, by their path in the model's folder."""
        contents = [content for warmup in self.warmups for content in warmup.contents.values()]
        return {f"warmup/{_file_name(content)}": content for content in contents}

    def _tensor_fields(self, spec: TensorSpec) -> Iterator[str]:
        if spec.dtype not in TYPES or spec.shape is None:
            raise InputError(
                f"Triton cannot describe '{spec.name}', which is {spec.dtype} {spec.shape_text()}.",
                "Give it a plain type and a known rank in the model.",
            )
        yield f"name: {quoted(spec.name)}"
        yield f"data_type: {TYPES[spec.dtype]}"
        yield f"dims: {self._dims([axis if isinstance(axis, int) else -1 for axis in spec.axes])}"
        # Triton takes this reshape only where a batch axis remains.
        if self.batching.max_size and len(spec.axes) == 1:
            yield "reshape { shape: [] }"
        if spec.holds_shape:
            yield "is_shape_tensor: true"

    def _dims(self, shape: Sequence[int]) -> list[int]:
        """Return a shape as Triton states it. It adds the batch axis itself, and has no tensor without axes."""
        return self._per_row(shape) or [1]

    def _per_row(self, shape: Sequence[int]) -> list[int]:
        return list(shape[1:] if self.batching.max_size else shape)

    def _rows(self, shapes: Mapping[str, Shape]) -> int:
        return next(iter(shapes.values()))[0] if self.batching.max_size else 0

    def _batching_fields(self) -> Iterator[str]:
        if not self.batching.joins_requests:
            # The TensorRT backend turns the batcher on where a config leaves it out, so it is told to take no company.
            yield "preferred_batch_size: [1]"
            return
        if self.batching.preferred:
            yield f"preferred_batch_size: {list(self.batching.preferred)}"
        yield f"max_queue_delay_microseconds: {_QUEUE_MICROSECONDS}"

    def _instance_fields(self) -> Iterator[str]:
        yield "kind: KIND_GPU" if self.on_gpu else "kind: KIND_CPU"
        yield f"count: {self.instances}"
        if self.profile_count:
            names = ", ".join(f'"{index}"' for index in range(self.profile_count))
            yield f"profile: [{names}]"

    def _graph_fields(self) -> Iterator[str]:
        yield "graphs: true"
        for shapes in self.graph_shapes:
            fields = [f"batch_size: {self._rows(shapes)}"]
            for name, shape in shapes.items():
                fields.append(f"input {{ key: {quoted(name)} value {{ dim: {self._per_row(shape)} }} }}")
            yield from block("graph_spec", fields)

    def _warmup_fields(self, warmup: Warmup) -> Iterator[str]:
        yield f"batch_size: {self._rows(warmup.shapes) or 1}"
        types = {spec.name: TYPES[spec.dtype] for spec in self.inputs}
        for name, shape in warmup.shapes.items():
            content = warmup.contents.get(name)
            data = "zero_data: true" if content is None else f'input_data_file: "{_file_name(content)}"'
            value = f"data_type: {types[name]} dims: {self._dims(shape)} {data}"
            yield f"inputs {{ key: {quoted(name)} value {{ {value} }} }}"


def _file_name(content: bytes) -> str:
    """Name a file by its content, so that a new config never changes the file of one that was kept as a copy."""
    return hashlib.sha256(content).hexdigest()[:16]
