"""`OnnxExporter`: traces a module, tidies the graph, proves it against PyTorch and saves it."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelgym_cli import progress
from modelgym_cli.errors import InputError, listing, require
from modelgym_cli.export.request import ExportRequest
from modelgym_cli.files.inputs import StrPath
from modelgym_cli.files.outputs import check_outputs
from modelgym_cli.formats.export_metadata import ExportMetadata
from modelgym_cli.tensors.profiles import DEFAULT_SEQ_LEN
from modelgym_cli.tensors.signature import TensorSpec

if TYPE_CHECKING:
    from modelgym_cli.export.job import ExportJob, TorchModule
    from modelgym_cli.export.tracing import Trace

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportResult:
    """It can stand wherever the ONNX file's path can."""

    output: Path
    opset: int
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    metadata: ExportMetadata
    relative_l2: float
    """The worst difference between ONNX Runtime and PyTorch, at shapes other than the traced one."""
    new_weights: tuple[str, ...] = ()
    """Weights that the checkpoint lacked, which are seeded and untrained."""
    parts: tuple["ExportResult", ...] = ()
    """For an encoder-decoder model, the encoder and the decoder. The fields above are then the encoder's."""

    def __fspath__(self) -> str:
        return str(self.output)

    def to_json(self) -> dict[str, Any]:
        return {
            "output": str(self.output),
            "opset": self.opset,
            "inputs": [spec.to_json() for spec in self.inputs],
            "outputs": [spec.to_json() for spec in self.outputs],
            **{key: getattr(self.metadata, key) for key in ("source", "revision", "task", "component")},
            "relative_l2": self.relative_l2,
            "new_weights": list(self.new_weights),
            "parts": [part.to_json() for part in self.parts],
        }


@dataclass(frozen=True)
class OnnxExporter:
    opset: int | None = None
    """Met exactly or refused. None means 17, or the next that can express the model."""
    dynamic_batch: bool = True
    dynamic_seq: bool = True
    seq_len: int | None = None
    """A Hub model's fixed length, or the one that `build` tunes for. None means 128, if the model allows."""
    dynamic_image_size: bool = False

    def __post_init__(self) -> None:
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
    ) -> ExportResult:
        """Export your own module, which is left as it was found.

        `dummy_inputs` is a dict by argument name, a tuple or one tensor. `input_shape` makes up
        an example for a module with one input.
        """
        require("torch", "export", "Exporting")
        from modelgym_cli.export.modules import job_for_module

        check_outputs([Path(output_path)])
        with job_for_module(model, input_shape, dummy_inputs, output_names, self.dynamic_image_size) as job:
            return self._run([job], Path(output_path))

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
    ) -> ExportResult:
        """Export a Hub id, a model folder, a `.pt2` archive or `file.py:factory`.

        `task` defaults to what the checkpoint was trained for. An encoder-decoder model gives two files,
        NAME.encoder.onnx and NAME.decoder.onnx, unless `component` names one of them.
        """
        exporter = cls(opset, dynamic_batch, dynamic_seq, seq_len, dynamic_image_size)
        require("torch", "export", "Exporting")
        from modelgym_cli.export.quiet import quiet_libraries
        from modelgym_cli.export.sources import open_jobs, source_files

        request = ExportRequest(
            str(model_id),
            task,
            revision,
            trust_remote_code,
            component,
            with_cache,
            dynamic_image_size,
            seq_len,
            dynamic_seq,
        )
        check_outputs([Path(output_path)], source_files(request.source))
        with ExitStack() as stack:
            with quiet_libraries(), progress.task(f"Loading {model_id}"):
                jobs = stack.enter_context(open_jobs(request))
            return exporter._run(jobs, Path(output_path))

    def _run(self, jobs: Sequence["ExportJob"], output: Path) -> ExportResult:
        from modelgym_cli.export.quiet import quiet_libraries

        paths = [output.with_suffix(f".{job.component}{output.suffix}") for job in jobs] if jobs[1:] else [output]
        check_outputs(paths)
        axes = {axis for job in jobs for each in job.axes.values() for axis in each.values()}
        if self.dynamic_image_size and "height" not in axes:
            raise InputError("--dynamic-image-size finds no image whose size could vary.", "Drop the flag.")
        with quiet_libraries():
            # Both halves are proven before either is written.
            proven = [self._prove(job) for job in jobs]
            parts = tuple(_write(job, *traced, path) for job, traced, path in zip(jobs, proven, paths, strict=True))
        return replace(parts[0], parts=parts) if parts[1:] else parts[0]

    def _prove(self, job: "ExportJob") -> tuple["Trace", float]:
        from modelgym_cli.export.parity import check_parity
        from modelgym_cli.export.tracing import trace

        with progress.task(f"Tracing the {job.component or 'model'}"):
            traced = trace(job, self.opset, self.dynamic_batch, self.dynamic_seq)
        if traced.new_weights:
            _log.warning(
                "%s has no trained weights for %s. They are seeded, so the outputs mean nothing until it is "
                "fine-tuned. Is '%s' the right --task?",
                *(job.source, listing(traced.new_weights), job.task),
            )
        with progress.task("Comparing ONNX Runtime with PyTorch"):
            error, limits = check_parity(job, traced.model, traced.limits)
        return replace(traced, limits=limits), error


def _write(job: "ExportJob", traced: "Trace", error: float, path: Path) -> ExportResult:
    from modelgym_cli.export.recording import record_metadata, save_processor
    from modelgym_cli.graph.analysis.signature import read_signature
    from modelgym_cli.graph.editing import opset_of
    from modelgym_cli.graph.io.saving import save_model

    with progress.task(f"Writing {path}"):
        metadata = record_metadata(job, traced.model, traced.limits, save_processor(job, path))
        save_model(traced.model, path)
    signature, opset = read_signature(traced.model), opset_of(traced.model)
    return ExportResult(path, opset, signature.inputs, signature.outputs, metadata, error, traced.new_weights)
