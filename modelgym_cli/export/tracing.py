"""Traces a job into an ONNX graph with named dynamic axes, at the opset asked for."""

import logging
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch

from modelgym_cli.errors import InputError, MgymError, ToolError, first_line
from modelgym_cli.export.advice import after_tracing_failed
from modelgym_cli.export.axes import choose_dynamic_axes
from modelgym_cli.export.job import Axes, ExportJob, Tensors, axis_names
from modelgym_cli.export.symbols import name_axes
from modelgym_cli.export.tidy import tidy, warn_of_unused_input
from modelgym_cli.export.torchscript import reads_values, trace_with_torchscript
from modelgym_cli.graph.checking import checker_error, infer_shapes
from modelgym_cli.graph.editing import opset_of
from modelgym_cli.graph.repair.opset import OpsetError, convert_opset
from modelgym_cli.settings.export import OLDEST_OPSET, Exporter
from modelgym_cli.tensors.signature import AxisLimit

_log = logging.getLogger(__name__)

DEFAULT_OPSET = 17
# torch.onnx writes nothing lower, whatever it is asked for.
_TORCH_OPSET = 18


class _TracingError(ToolError):
    """An exporter cannot follow the model's code."""


class _Positional(torch.nn.Module):
    """Binds the graph's inputs to the module's arguments by name, so that none can be swapped."""

    def __init__(self, job: ExportJob) -> None:
        super().__init__()
        self.model = job.module
        self.training = False
        self._call = job.call
        self._names = list(job.examples)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        named_inputs = dict(zip(self._names, inputs, strict=True))
        outputs: list[torch.Tensor] = []
        for tensor in self._call(self.model, named_inputs).values():
            # A tensor has one name, so one that is returned twice, or is an input, needs a copy.
            is_named_already = any(tensor is other for other in (*inputs, *outputs))
            outputs.append(tensor.clone() if is_named_already else tensor)
        return tuple(outputs)


@dataclass(frozen=True, kw_only=True)
class Trace:
    """A graph that passes the ONNX checker, and has yet to be compared with PyTorch."""

    model: ir.Model
    limits: dict[str, AxisLimit]
    new_weights: tuple[str, ...]
    """The weights that the graph uses and the checkpoint lacks."""
    exporter: Exporter
    """The one that made the graph."""


def trace(
    job: ExportJob, opset: int | None, dynamic_batch: bool, dynamic_seq: bool, exporter: Exporter = Exporter.AUTO
) -> Trace:
    """Trace the job's module, convert it to ONNX, and tidy and check the graph."""
    newest = onnx.defs.onnx_opset_version()
    if opset is not None and not OLDEST_OPSET <= opset <= newest:
        raise InputError(f"--opset is {opset}.", f"Give {OLDEST_OPSET} to {newest}. The default is {DEFAULT_OPSET}.")
    with _explaining_failures(job, {}):
        axes, examples = choose_dynamic_axes(job, dynamic_batch, dynamic_seq)
    if exporter == Exporter.TORCHSCRIPT:
        if reads_values(job):
            _log.warning("The model reads a tensor's values in Python. The graph keeps those of the example.")
        traced = _with_torchscript(job, examples, axes, opset)
    else:
        try:
            traced = _with_dynamo(job, examples, axes, opset)
        except _TracingError as error:
            if exporter == Exporter.DYNAMO or reads_values(job):
                raise
            traced = _after_dynamo_failed(error, job, examples, axes, opset)
    tidy(traced.model)
    _set_opset(traced.model, opset)
    infer_shapes(traced.model)
    if problem := checker_error(traced.model):
        raise ToolError(f"The exported graph fails the ONNX checker: {problem}", "Try another --opset.")
    return traced


def _with_dynamo(job: ExportJob, examples: Tensors, axes: Axes, opset: int | None) -> Trace:
    with _explaining_failures(job, axes):
        program = _torch_export(job, examples, axes)
        model = _to_onnx(program, list(examples), _output_names(job), opset)
    limits = name_axes(model, axes, program.range_constraints, job)
    # A checkpoint may rightly lack what only training uses, or what feeds an output that was left out.
    used_weights = _used_weights(program)
    new_weights = tuple(name for name in job.missing_weights if name in used_weights)
    return Trace(model=model, limits=limits, new_weights=new_weights, exporter=Exporter.DYNAMO)


def _with_torchscript(job: ExportJob, examples: Tensors, axes: Axes, opset: int | None) -> Trace:
    with _explaining_failures(job, axes):
        version = max(opset or 0, DEFAULT_OPSET)
        model = trace_with_torchscript(_Positional(job), examples, axes, _output_names(job), version)
    kept = {value.name: axes[value.name] for value in model.graph.inputs if value.name}
    for name in axes.keys() - kept.keys():
        warn_of_unused_input(name)
    limits = name_axes(model, kept, {}, job)
    # This exporter renames the weights that it folds, so it cannot tell which are used.
    return Trace(model=model, limits=limits, new_weights=job.missing_weights, exporter=Exporter.TORCHSCRIPT)


def _after_dynamo_failed(error: ToolError, job: ExportJob, examples: Tensors, axes: Axes, opset: int | None) -> Trace:
    """Try the TorchScript exporter. If that fails too, the first error is the one that says more."""
    try:
        traced = _with_torchscript(job, examples, axes, opset)
    except _TracingError:
        raise error from error.__cause__
    _log.warning(
        "torch.export failed, so the TorchScript exporter was used. It keeps the example's side of any branch, "
        "so verify with real data (--against). --exporter dynamo shows the failure."
    )
    return traced


@contextmanager
def _explaining_failures(job: ExportJob, axes: Axes) -> Iterator[None]:
    try:
        yield
    except MgymError:
        raise
    except Exception as error:  # The model's own code runs here, and may raise anything.
        raise _tracing_error(error, after_tracing_failed(job, axis_names(axes))) from error


def _output_names(job: ExportJob) -> list[str]:
    """Run the module to learn its outputs' names. One that an input has too gets a suffix."""
    return [f"{name}_out" if name in job.examples else name for name in job.run(job.examples)]


def _torch_export(job: ExportJob, examples: Tensors, axes: Axes) -> Any:
    dynamic_shapes = tuple(dict.fromkeys(axes[name], torch.export.Dim.AUTO) for name in examples)
    with torch.no_grad():
        return torch.export.export(
            _Positional(job), tuple(examples.values()), dynamic_shapes=(dynamic_shapes,), strict=False
        )


def _to_onnx(program: Any, input_names: list[str], output_names: list[str], opset: int | None) -> ir.Model:
    exported = torch.onnx.export(
        program,
        input_names=input_names,
        output_names=output_names,
        opset_version=max(opset or 0, _TORCH_OPSET),
        # onnxscript 0.7's optimizer takes `x + 1e-8` for `x + 0`, so `tidy` chooses the passes instead.
        optimize=False,
        verbose=False,
    )
    assert exported is not None
    model: ir.Model = exported.model
    return model


def _used_weights(program: Any) -> set[str]:
    """Return the names of the parameters and buffers that some output depends on."""
    live_nodes = set()
    for node in reversed(program.graph.nodes):
        if node.op == "output" or node in live_nodes:
            live_nodes |= {node, *node.all_input_nodes}
    signature = program.graph_signature
    weights = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
    return {weights[node.name].removeprefix("model.") for node in live_nodes if node.name in weights}


def _set_opset(model: ir.Model, opset: int | None) -> None:
    """Convert the graph to the opset asked for, since torch takes that only as a request."""
    try:
        convert_opset(model, opset or DEFAULT_OPSET)
    except OpsetError as error:
        if opset is not None:
            raise InputError(error.message, "Leave --opset out, or choose a higher one.") from error
        _log.warning("Writing opset %d. %s", opset_of(model), error.message)


def _tracing_error(error: BaseException, hint: str) -> ToolError:
    """Return an error that shows the first cause and the model's own line, in place of pages of torch's log."""
    while error.__cause__ is not None:
        error = error.__cause__
    frame = _last_frame_in_model(error)
    place = f" (at {frame.filename}:{frame.lineno}: {frame.line})" if frame else ""
    return _TracingError(f"PyTorch could not export the model: {first_line(error)[:300]}{place}", hint)


def _last_frame_in_model(error: BaseException) -> traceback.FrameSummary | None:
    """Return the innermost frame in the user's code or in transformers, which holds a Hub model's code."""
    python_library = Path(re.__file__).parent.parent
    other_code = (str(Path(torch.__file__).parent), str(Path(__file__).parent), str(python_library))
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        is_model_code = "transformers" in frame.filename or not frame.filename.startswith(other_code)
        if is_model_code and frame.line:
            return frame
    return None
