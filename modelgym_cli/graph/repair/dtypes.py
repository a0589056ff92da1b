"""Narrows float64, and refuses the other types that TensorRT lacks."""

from typing import NoReturn

import onnx_ir as ir

from modelgym_cli.errors import InputError, Refusal, listing
from modelgym_cli.graph.editing import all_values, op_of, tensors_of
from modelgym_cli.graph.precision.retype import to_fp32

_UNSUPPORTED_ANYWHERE = (ir.DataType.STRING, ir.DataType.COMPLEX64, ir.DataType.COMPLEX128)
_UNSUPPORTED_AS_IO = (ir.DataType.INT16, ir.DataType.UINT16, ir.DataType.UINT32, ir.DataType.UINT64)


def refuse_unsupported_tensors(model: ir.Model) -> None:
    """Raise an error that names the first tensor which no engine could have."""
    for value in all_values(model):
        if value.dtype in _UNSUPPORTED_ANYWHERE:
            _refuse_type(value, "Move that step (a tokenizer, say) out of the model and export it again.")
    for value in [*model.graph.inputs, *model.graph.outputs]:
        if isinstance(value.type, ir.SequenceType | ir.OptionalType):
            raise InputError(
                f"'{value.name}' is a sequence or an optional, and an engine takes and gives only tensors.",
                "Export the model with a tensor of its own for each element.",
            )
        if value.dtype in _UNSUPPORTED_AS_IO:
            _refuse_type(value, "Make it int32 or int64 in the model.")
        if value.is_graph_input() and value.is_graph_output():
            raise InputError(
                f"'{value.name}' is both an input and an output, and an engine cannot have two tensors of one name.",
                "Drop that output, or pass it through an Identity node with a name of its own.",
            )


def _refuse_type(value: ir.Value, hint: str) -> NoReturn:
    nodes = [node for node in (value.producer(), *value.consumers()) if node is not None]
    refusal = Refusal(
        lead="TensorRT cannot take",
        nodes={node.name or "": node.op_type for node in nodes[:1]},
        cause=f"The tensor '{value.name}' is of type {str(value.dtype).lower()}, which TensorRT lacks.",
        hint=hint,
    )
    raise refusal.as_error(InputError)


def narrow_float64(model: ir.Model) -> list[str]:
    """Make every float64 tensor float32, and return a note for the user if there were any."""
    for node in model.graph.all_nodes():
        if op_of(node) == "BitCast" and any(value.dtype == ir.DataType.DOUBLE for value in tensors_of(node)):
            raise InputError(
                f"The BitCast '{node.name}' works on the bits of a float64, which TensorRT lacks.",
                "Use float32 and int32 for that step, and export the model again.",
            )
    changed = to_fp32(model, {ir.DataType.DOUBLE})
    if not changed:
        return []
    note = f"TensorRT has no float64, so {len(changed)} such tensors are now float32"
    interface = {*model.graph.inputs, *model.graph.outputs}
    if names := [value.name for value in changed if value in interface]:
        note += f", among them the engine's {listing(names)}"
    return [f"{note}."]
