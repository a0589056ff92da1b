"""Exports a PyTorch or Hugging Face model: traces it, checks the graph against PyTorch, and saves it."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelgym_cli import progress
from modelgym_cli.api.export_record import ExportRecord
from modelgym_cli.errors import InputError, listing, require
from modelgym_cli.export.request import ExportRequest
from modelgym_cli.files.inputs import StrPath
from modelgym_cli.files.outputs import check_outputs, remove_if_empty
from modelgym_cli.formats.export_metadata import ExportMetadata
from modelgym_cli.settings.dynamic_axes import DynamicAxes, DynamicAxis, parse_dynamic_axes
from modelgym_cli.settings.export import exporter_named
from modelgym_cli.tensors.resolving import DEFAULT_SEQ_LEN
from modelgym_cli.tensors.signature import TensorSpec

if TYPE_CHECKING:
    from modelgym_cli.export.job import ExportJob, TorchModule
    from modelgym_cli.export.parity import Parity
    from modelgym_cli.export.tracing import Trace

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportResult:
    """An exported ONNX file. It can be passed wherever the file's path can."""

    output: Path
    """The ONNX file."""
    opset: int
    """The opset that the file has."""
    inputs: tuple[TensorSpec, ...]
    """The graph's inputs. An argument that the model ignores is not among them."""
    outputs: tuple[TensorSpec, ...]
    """The graph's outputs."""
    metadata: ExportMetadata
    """What the file records of its source, its axes' limits and its inputs' valid values."""
    relative_l2: float
    """The worst difference between ONNX Runtime and PyTorch, at shapes other than the traced one."""
    new_weights: tuple[str, ...] = ()
    """Weights that the checkpoint lacked, which are seeded and untrained."""
    parts: tuple["ExportResult", ...] = ()
    """For an encoder-decoder model, the encoder and the decoder. The fields above are then the encoder's."""
    exporter: str = "dynamo"
    """The exporter that traced the model: "dynamo" or "torchscript"."""
    skipped: bool = False
    """Whether the file was already there, exported from the same model with the same settings."""

    def __fspath__(self) -> str:
        return str(self.output)

    def to_json(self) -> dict[str, Any]:
        """Return what `mgym export --json` prints."""
        return {
            "output": str(self.output),
            "opset": self.opset,
            "inputs": [spec.to_json() for spec in self.inputs],
            "outputs": [spec.to_json() for spec in self.outputs],
            "source": self.metadata.source,
            "revision": self.metadata.revision,
            "task": self.metadata.task,
            "component": self.metadata.component,
            "relative_l2": self.relative_l2,
            "new_weights": list(self.new_weights),
            "exporter": self.exporter,
            "axis_limits": {axis: asdict(limit) for axis, limit in self.metadata.axis_limits.items()},
            "parts": [part.to_json() for part in self.parts],
            "skipped": self.skipped,
        }


@dataclass(frozen=True)
class OnnxExporter:
    """Exports PyTorch models to ONNX, and writes a file only if it matches PyTorch on new inputs."""

    opset: int | None = None
    """The opset, which is met exactly or refused. None means 17, or the next that can express the model."""
    dynamic_batch: bool = True
    """Whether the graph takes any batch size."""
    dynamic_seq: bool = True
    """Whether the graph takes any sequence length."""
    seq_len: int | None = None
    """A Hub model's fixed length, or the one that `build` tunes for. None means 128, if the model allows."""
    dynamic_image_size: bool = False
    """Whether the graph takes images of any height and width."""
    exporter: str | None = None
    """One of "dynamo", "torchscript", or "auto", which tries them in that order. None means the last."""

    def __post_init__(self) -> None:
        exporter_named(self.exporter)
        if self.seq_len is not None and self.seq_len < 1:
            raise InputError(f"--seq-len is {self.seq_len}.", f"Give 1 or more, such as {DEFAULT_SEQ_LEN}.")

    def export(
        self,
        model: "TorchModule",
        output_path: StrPath = "model.onnx",
        input_shape: Sequence[int] | None = None,
        dummy_inputs: Any = None,
        *,
        output_names: Sequence[str] | None = None,
        dynamic_axes: DynamicAxes | None = None,
    ) -> ExportResult:
        """Export your own module, which is left as it was found.

        Give either `input_shape` or `dummy_inputs`.

        Args:
            model: The module. It is traced in fp32 on the CPU, whatever its own type and device.
            output_path: The ONNX file to write.
            input_shape: The shape of a module's only input, for which an example is generated.
            dummy_inputs: An example: a dict by argument name, a tuple or one tensor. Tensors and arrays become the
                graph's inputs, and other values are fixed in it.
            output_names: A name for each output tensor, in place of the keys or positions that the module returns.
            dynamic_axes: The axes that may vary besides the batch, as `torch.onnx.export` takes them:
                `{"images": {2: "height"}}`. A name may carry a minimum, a maximum and a multiple: "height:64:1280:32".

        Raises:
            ToolError: PyTorch cannot trace the module.
            CheckFailedError: The graph does not match PyTorch.
        """
        stated = parse_dynamic_axes(dynamic_axes)
        require("torch", "export", "Exporting")
        from modelgym_cli.export.modules import job_for_module

        check_outputs([Path(output_path)])
        with job_for_module(
            model,
            input_shape=input_shape,
            dummy_inputs=dummy_inputs,
            output_names=output_names,
            dynamic_image_size=self.dynamic_image_size,
        ) as job:
            return self._export_jobs([job], Path(output_path), stated)

    @classmethod
    def from_huggingface(
        cls,
        model_id: StrPath,
        task: str | None = None,
        output_path: StrPath = "model.onnx",
        opset: int | None = None,
        seq_len: int | None = None,
        *,
        dynamic_batch: bool = True,
        dynamic_seq: bool = True,
        revision: str | None = None,
        trust_remote_code: bool = False,
        dynamic_image_size: bool = False,
        component: str | None = None,
        with_cache: bool = False,
        dynamic_axes: DynamicAxes | None = None,
        exporter: str | None = None,
        skip_unchanged: bool = False,
    ) -> ExportResult:
        """Export a Hub id, a model folder, a `.pt2` archive or `file.py:factory`.

        An encoder-decoder model gives two files, NAME.encoder.onnx and NAME.decoder.onnx, unless `component` names
        one of them.

        Args:
            model_id: The model. A factory is a function that returns a module and an example of its inputs.
            task: A task such as "text-classification". None means the one that the checkpoint was trained for.
            output_path: The ONNX file to write. The tokenizer or processor goes into NAME.processor beside it.
            opset: The opset, which is met exactly or refused. None means 17, or the next that can express the model.
            seq_len: The length that `build` tunes for, or with `dynamic_seq=False` the only one. None means 128, if
                the model allows.
            dynamic_batch: Let the graph take any batch size.
            dynamic_seq: Let the graph take any sequence length.
            revision: A branch, tag or commit on the Hub.
            trust_remote_code: Run Python code that comes with the model.
            dynamic_image_size: Let the graph take images of any height and width.
            component: The one tower to export: "vision", "text", "audio", "encoder", "decoder" or a submodule's path.
            with_cache: Give a decoder its key and value cache as inputs and outputs.
            dynamic_axes: More axes that may vary: a dict as for `export`, or strings such as "images:2=height".
            exporter: "dynamo", "torchscript", or "auto", which tries them in that order. None means "auto".
            skip_unchanged: Keep the file if an export with this argument made it from the same files or Hub commit,
                with the same settings and the same mgym. A factory always runs.

        Raises:
            ToolError: PyTorch cannot trace the model.
            CheckFailedError: The graph does not match PyTorch.
        """
        instance = cls(opset, dynamic_batch, dynamic_seq, seq_len, dynamic_image_size, exporter)
        stated = parse_dynamic_axes(dynamic_axes)
        request = ExportRequest(
            source=str(model_id),
            task=task,
            revision=revision,
            trust_remote_code=trust_remote_code,
            component=component,
            with_cache=with_cache,
            dynamic_image_size=dynamic_image_size,
            seq_len=seq_len,
            dynamic_seq=dynamic_seq,
        )
        record = ExportRecord.of(Path(output_path), request, [instance, stated]) if skip_unchanged else None
        if record and (earlier := record.recall(ExportResult)):
            return replace(earlier, skipped=True)
        require("torch", "export", "Exporting")
        from modelgym_cli.export.quiet import quiet_libraries
        from modelgym_cli.export.sources import open_jobs, source_files

        check_outputs([Path(output_path)], source_files(request.source))
        with ExitStack() as stack:
            with quiet_libraries(), progress.task(f"Loading {model_id}"):
                jobs = stack.enter_context(open_jobs(request))
            result = instance._export_jobs(jobs, Path(output_path), stated)
        if record:
            record.save(result, [part.output for part in result.parts or (result,)])
        return result

    def _export_jobs(self, jobs: Sequence["ExportJob"], output: Path, stated: Sequence[DynamicAxis]) -> ExportResult:
        from modelgym_cli.export.job import axis_names
        from modelgym_cli.export.quiet import quiet_libraries
        from modelgym_cli.export.stated_axes import with_stated_axes

        paths = _output_paths(jobs, output)
        check_outputs(paths)
        if self.dynamic_image_size and not any("height" in axis_names(job.axes) for job in jobs):
            raise InputError("--dynamic-image-size finds no image whose size could vary.", "Drop the flag.")
        with quiet_libraries():
            # An encoder and its decoder are both checked before either is written.
            checked = [self._trace_and_check(with_stated_axes(job, stated)) for job in jobs]
            results = _write(dict(zip(paths, checked, strict=True)))
        if len(results) == 1:
            return results[0]
        return replace(results[0], parts=tuple(results))

    def _trace_and_check(self, job: "ExportJob") -> "_CheckedGraph":
        from modelgym_cli.export.parity import check_parity
        from modelgym_cli.export.tracing import trace

        exporter = exporter_named(self.exporter)
        with progress.task(f"Tracing the {job.component or 'model'}"):
            traced = trace(job, self.opset, self.dynamic_batch, self.dynamic_seq, exporter)
        if traced.new_weights:
            _log.warning(
                "%s has no trained weights for %s. They are seeded, so the outputs mean nothing until it is "
                "fine-tuned. Is '%s' the right --task?",
                job.source,
                listing(traced.new_weights),
                job.task,
            )
        with progress.task("Comparing ONNX Runtime with PyTorch"):
            parity = check_parity(job, traced.model, traced.limits)
        return _CheckedGraph(job=job, trace=traced, parity=parity)


@dataclass(frozen=True, kw_only=True)
class _CheckedGraph:
    job: "ExportJob"
    trace: "Trace"
    parity: "Parity"


def _output_paths(jobs: Sequence["ExportJob"], output: Path) -> list[Path]:
    if len(jobs) == 1:
        return [output]
    return [output.with_suffix(f".{job.component}{output.suffix}") for job in jobs]


def _write(graphs: Mapping[Path, _CheckedGraph]) -> list[ExportResult]:
    """Save the models and their processors, which replace the old ones together or not at all."""
    from modelgym_cli.export.recording import processor_update, record_metadata
    from modelgym_cli.graph.io.saving import save_models

    results = []
    processor_files: dict[Path, bytes | None] = {}
    with progress.task(f"Writing {listing(graphs)}"):
        for path, checked in graphs.items():
            processor = processor_update(checked.job, path)
            processor_files.update(processor.files)
            metadata = record_metadata(checked.job, checked.trace.model, checked.parity.limits, processor.folder_name)
            results.append(_result(checked, path, metadata))
        try:
            save_models({path: checked.trace.model for path, checked in graphs.items()}, processor_files)
        finally:
            remove_if_empty({file.parent for file in processor_files})
    return results


def _result(checked: _CheckedGraph, path: Path, metadata: ExportMetadata) -> ExportResult:
    from modelgym_cli.graph.analysis.signature import read_signature
    from modelgym_cli.graph.editing import opset_of

    model = checked.trace.model
    signature = read_signature(model)
    return ExportResult(
        output=path,
        opset=opset_of(model),
        inputs=signature.inputs,
        outputs=signature.outputs,
        metadata=metadata,
        relative_l2=checked.parity.relative_l2,
        new_weights=checked.trace.new_weights,
        exporter=checked.trace.exporter.value,
    )
