"""Traces a module with PyTorch's older exporter, which takes some code that torch.export refuses."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch

from modelgym_cli.export.job import Axes, ExportJob, Tensors
from modelgym_cli.files.outputs import scratch_folder

_NEWEST_OPSET = 20
# The calls by which a tensor's values reach Python, where a trace cannot follow them.
_VALUE_READS = frozenset({"__array__", "__bool__", "__float__", "__index__", "__int__", "item", "numpy", "tolist"})


def trace_with_torchscript(
    module: torch.nn.Module, examples: Tensors, axes: Axes, output_names: list[str], opset: int
) -> ir.Model:
    """Return the graph of a module that takes the examples by position."""
    with scratch_folder() as folder, torch.no_grad():
        path = folder / "traced.onnx"
        torch.onnx.export(
            module,
            tuple(examples.values()),
            str(path),
            input_names=list(examples),
            output_names=output_names,
            dynamic_axes=axes,
            opset_version=min(opset, _NEWEST_OPSET),
            dynamo=False,
        )
        model = ir.external_data.load_to_model(ir.load(path))
    for output in model.graph.outputs:
        if output.shape is not None:
            # It makes up names such as `Concatoutput_dim_0`, which would keep shape inference from finding the size.
            output.shape = ir.Shape(None if "_dim_" in str(axis) else axis for axis in output.shape)
    return model


def reads_values(job: ExportJob) -> bool:
    """Return whether the module takes a tensor's values into Python. This exporter would freeze the example's."""
    with _ValueWatch() as watch:
        job.run(job.examples)
    return bool(watch.has_read)


class _ValueWatch(torch.overrides.TorchFunctionMode):
    has_read = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_read |= getattr(func, "__name__", "") in _VALUE_READS
        return func(*args, **(kwargs or {}))
