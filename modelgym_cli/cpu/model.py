"""Runs a graph of any float type on the CPU."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from modelgym_cli.compat.python import Self
from modelgym_cli.cpu.session import CpuSession
from modelgym_cli.graph.analysis.signature import read_signature
from modelgym_cli.graph.editing import HALF_TYPES, opset_of
from modelgym_cli.graph.io.saving import temporary_onnx_file
from modelgym_cli.graph.precision.retype import simulate_rounding, to_fp32
from modelgym_cli.tensors.feeds import Feed, cast_feed
from modelgym_cli.tensors.profiles import Profile

_BF16_OPSET = 22
_NO_KERNEL_AT_22 = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "RoiAlign"}
)


class CpuModel:
    """A `Runner` for a graph in memory, on ONNX Runtime.

    `exact` and `rounded` change the model that they are given. Pass a clone of one that is needed again.
    """

    def __init__(self, model: ir.Model) -> None:
        signature = read_signature(model)
        self.inputs = signature.inputs
        self.outputs = signature.outputs
        self.profiles: tuple[Profile, ...] = ()
        with temporary_onnx_file(model) as path:
            self._session = CpuSession(path)

    @classmethod
    def exact(cls, model: ir.Model) -> Self:
        """Run the graph with its 16-bit arithmetic done in fp32, which gives the reference result."""
        to_fp32(model, HALF_TYPES)
        for node in model.graph.all_nodes():
            if node.op_type == "MatMulNBits":
                # This allows ONNX Runtime to round the activations for speed.
                node.attributes.pop("accuracy_level", None)
        return cls(model)

    @classmethod
    def rounded(cls, model: ir.Model) -> Self:
        """Run the graph with each node's output rounded to its type, as a GPU would. Types must have been inferred."""
        simulate_rounding(model)
        # Opset 22 only let these operators take bf16, which is gone now. ONNX Runtime has no kernels for that version.
        if opset_of(model) == _BF16_OPSET and any(node.op_type in _NO_KERNEL_AT_22 for node in model.graph.all_nodes()):
            model.opset_imports[""] = _BF16_OPSET - 1
        return cls(model)

    def run(self, feed: Mapping[str, Any], *, poison_outputs: bool = False) -> Feed:
        """Run the graph once. ONNX Runtime reuses no output buffer, so `poison_outputs` changes nothing."""
        return self._session.run(cast_feed(feed, self.inputs))
