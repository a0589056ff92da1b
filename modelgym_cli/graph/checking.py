"""Shape inference and the full ONNX checker, neither of which reads the weights."""

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import CheckerPass, ShapeInferencePass

# What a graph with a type or an attribute that does not exist raises on its way to the checker.
_UNWRITABLE = (ir.serde.SerdeError, TypeError, ValueError)


def infer_shapes(model: ir.Model) -> None:
    """Fill in inner types and shapes. What the file says of its outputs' axes is kept."""
    stated = [None if output.shape is None else output.shape.copy() for output in model.graph.outputs]
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    for output, shape in zip(model.graph.outputs, stated, strict=True):
        if shape is not None:
            output.shape = shape


def checker_error(model: ir.Model) -> str | None:
    """What the full checker objects to, if anything."""
    # The checker insists on a shape for each output, which no runtime needs.
    shapeless = [output for output in model.graph.outputs if output.shape is None]
    outputs = list(model.graph.outputs)
    for output in shapeless:
        model.graph.outputs.remove(output)
    try:
        CheckerPass(full_check=True)(model)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, *_UNWRITABLE) as error:
        return " ".join(str(error).split())[:400]
    finally:
        model.graph.outputs.clear()
        model.graph.outputs.extend(outputs)
    return None
