"""Writes the activations that ONNX Runtime folds into a convolution or a Gemm."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.repair.inference import float_type_of
from modelgym_cli.graph.repair.rule import Declined, Writer

# The parameters of each, in the order in which FusedConv lists them.
PARAMETERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("", "HardSwish", "Relu", "Sigmoid", "Silu", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Celu", "Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ParametricSoftplus", "ScaledTanh"), ("alpha", "beta")),
    "Clip": ("min", "max"),
    "Selu": ("alpha", "gamma"),
}


def activate(x: ir.Value, activation: str, parameters: Mapping[str, float], writer: Writer) -> ir.Value:
    """Apply the activation of this name. An empty name stands for none."""
    if activation not in PARAMETERS:
        raise Declined(f"its activation is {activation}")
    if missing := [name for name in PARAMETERS[activation] if name not in parameters]:
        raise Declined(f"its {activation} has no {missing[0]}")
    own = {name: parameters[name] for name in PARAMETERS[activation]}

    def number(name: str) -> ir.Value:
        # A Clip with one bound has the largest float32 as its other, which in fp16 is rightly infinite.
        with np.errstate(over="ignore"):
            return writer.constant(np.array(own[name], float_type_of(x).numpy()))

    match activation:
        case "":
            return x
        case "Clip":
            return writer.add("Clip", x, number("min"), number("max"))
        case "HardSwish":
            # The operator is newer than many of these files.
            return writer.add("Mul", x, writer.add("HardSigmoid", x, alpha=1 / 6, beta=0.5))
        case "Silu":
            return writer.add("Mul", x, writer.add("Sigmoid", x))
        case "ParametricSoftplus" | "ScaledTanh":
            curve = "Tanh" if activation == "ScaledTanh" else "Softplus"
            return writer.add("Mul", writer.add(curve, writer.add("Mul", x, number("beta"))), number("alpha"))
    return writer.add(activation, x, **own)
