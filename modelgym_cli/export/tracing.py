"""Traces a job into an ONNX graph with named dynamic axes, at the opset asked for."""

import logging
import re
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch

from modelgym_cli.errors import InputError, MgymError, ToolError, first_line
from modelgym_cli.export.axes import name_axes, settle_axes
from modelgym_cli.export.job import ExportJob
from modelgym_cli.export.tidy import tidy
from modelgym_cli.graph.checking import checker_error, infer_shapes
from modelgym_cli.graph.editing import opset_of
from modelgym_cli.graph.repair.opset import OpsetError, convert_opset
from modelgym_cli.tensors.signature import AxisLimit

_log = logging.getLogger(__name__)

DEFAULT_OPSET = 17
_OLDEST_OPSET = 9
# torch.onnx writes nothing lower, whatever it is asked for.
_TORCH_OPSET = 18


class _Positional(torch.nn.Module):
    """Binds the graph's inputs to the module's arguments by name, so that none can be swapped."""

    def __init__(self, job: ExportJob) -> None:
        super().__init__()
        self.model = job.module
        self.training = False
        self._call, self._names = job.call, list(job.examples)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs: list[torch.Tensor] = []
        for tensor in self._call(self.model, dict(zip(self._names, inputs, strict=True))).values():
            # A tensor has one name, so one that is returned twice, or is an input, needs a copy.
            outputs.append(tensor.clone() if any(tensor is other for other in (*inputs, *outputs)) else tensor)
        return tuple(outputs)


@dataclass(frozen=True)
class Trace:
    model: ir.Model
    limits: dict[str, AxisLimit]
    new_weights: tuple[str, ...]
    """The weights that it uses and the checkpoint lacks."""


def trace(job: ExportJob, opset: int | None, dynamic_batch: bool, dynamic_seq: bool) -> Trace:
    newest = onnx.defs.onnx_opset_version()
    if opset is not None and not _OLDEST_OPSET <= opset <= newest:
        raise InputError(f"--opset is {opset}.", f"Give {_OLDEST_OPSET} to {newest}. The default is {DEFAULT_OPSET}.")
    try:
        output_names = [f"{name}_out" if name in job.examples else name for name in job.run(job.examples)]
        axes, examples = settle_axes(job, dynamic_batch, dynamic_seq)
        dynamic = tuple(dict.fromkeys(axes[name], torch.export.Dim.AUTO) for name in examples)
        with torch.no_grad():
            program = torch.export.export(
                _Positional(job), tuple(examples.values()), dynamic_shapes=(dynamic,), strict=False
            )
        # onnxscript 0.7's optimizer takes `x + 1e-8` for `x + 0`, so `tidy` chooses the passes instead.
        exported = torch.onnx.export(
            program,
            input_names=list(examples),
            output_names=output_names,
            opset_version=max(opset or 0, _TORCH_OPSET),
            optimize=False,
            verbose=False,
        )
    except MgymError:
        raise
    except Exception as error:  # The model's own code runs here, and may raise anything.
        raise _tracing_failure(error) from error
    assert exported is not None
    model: ir.Model = exported.model
    limits = name_axes(model, axes, program.range_constraints, job.limits)
    tidy(model)
    _set_opset(model, opset)
    infer_shapes(model)
    if fault := checker_error(model):
        raise ToolError(f"The exported graph fails the ONNX checker: {fault}", "Try another --opset.")
    return Trace(model, limits, _used_weights(program, job.missing_weights))


def _used_weights(program: Any, names: Sequence[str]) -> tuple[str, ...]:
    """A checkpoint may rightly lack what only training uses, or what feeds an output that was left out."""
    graph, signature = program.graph, program.graph_signature
    needed = set()
    for node in reversed(graph.nodes):
        if node.op == "output" or node in needed:
            needed |= {node, *node.all_input_nodes}
    held = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
    used = {held[node.name].removeprefix("model.") for node in needed if node.name in held}
    return tuple(name for name in names if name in used)


def _set_opset(model: ir.Model, opset: int | None) -> None:
    """The opset given to torch is only a request, so it is read back here."""
    try:
        convert_opset(model, opset or DEFAULT_OPSET)
    except OpsetError as error:
        if opset is not None:
            raise InputError(error.message, "Leave --opset out, or choose a higher one.") from error
        _log.warning("Writing opset %d. %s", opset_of(model), error.message)


def _tracing_failure(error: BaseException) -> ToolError:
    """The last line of the model's own code, in place of pages of torch's log."""
    while error.__cause__ is not None:
        error = error.__cause__
    libraries = (
        str(Path(torch.__file__).parent),
        str(Path(__file__).parent),
        str(Path(re.__file__).parent.parent),
    )
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.line and (not frame.filename.startswith(libraries) or "transformers" in frame.filename)
    ]
    place = f"\n  {frames[-1].filename}:{frames[-1].lineno}: {frames[-1].line}" if frames else ""
    return ToolError(
        f"PyTorch could not export the model: {first_line(error)[:300]}{place}",
        "A branch or a size that depends on a tensor's values cannot be traced: use torch.where or torch.cond. "
        "Fixed shapes may help (--no-dynamic-seq, --no-dynamic-batch), or one tower (--component). "
        "-v shows PyTorch's own log.",
    )
