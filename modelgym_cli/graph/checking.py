"""Runs shape inference and the full ONNX checker, neither of which reads the weights."""

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import CheckerPass, ShapeInferencePass

# What a graph with a type or an attribute that does not exist raises on its way to the checker.
_UNWRITABLE = (ir.serde.SerdeError, TypeError, ValueError)
_LONGEST_MESSAGE = 400


def infer_shapes(model: ir.Model) -> None:
    """Fill in inner types and shapes. What the file says of its outputs' axes is kept."""
    declared = {output: output.shape.copy() for output in model.graph.outputs if output.shape is not None}
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    for output, shape in declared.items():
        output.shape = shape


def checker_error(model: ir.Model) -> str | None:
    """Return what the full checker objects to, on one line, or None if the model is valid."""
    outputs = list(model.graph.outputs)
    # The checker insists on a shape for each output, which no runtime needs.
    for output in outputs:
        if output.shape is None:
            model.graph.outputs.remove(output)
    try:
        CheckerPass(full_check=True)(model)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, *_UNWRITABLE) as error:
        return " ".join(str(error).split())[:_LONGEST_MESSAGE]
    finally:
        model.graph.outputs.clear()
        model.graph.outputs.extend(outputs)
    return None
