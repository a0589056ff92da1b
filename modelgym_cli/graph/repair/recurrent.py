"""Works around an SDK that cannot build a recurrent layer whose sequence was just cast up to fp32.

    before:  x (bf16) -> Cast(fp32) -> GRU
    after:   x (bf16) -> Cast(fp32) -> Add(0) -> GRU

TensorRT-RTX 1.7 then gives each step the whole sequence, and fails on its shape. It looks through an Identity, a
Transpose or a Mul by 1 to find the Cast, but not through an Add.
"""

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import HALF_TYPES, RECURRENT, Editor, all_values, inputs_of, op_of

_FP32 = ir.DataType.FLOAT


def separate_casts_from_recurrent_layers(model: ir.Model) -> None:
    """Add zero to the sequence of each fp32 recurrent layer, if the graph has any 16-bit tensor."""
    layers = [node for node in model.graph.all_nodes() if op_of(node) in RECURRENT]
    if not layers or not any(value.dtype in HALF_TYPES for value in all_values(model)):
        return
    editor = Editor(model)
    for layer in layers:
        sequence = inputs_of(layer)[0]
        if sequence.dtype == _FP32:
            zero = editor.constant("zero", np.zeros((), np.float32))
            layer.replace_input_with(0, editor.before(layer, "Add", [sequence, zero], f"{layer.name}.input", _FP32))
