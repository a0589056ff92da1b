"""Runs a graph of any float type on the CPU."""

from typing import Self

import numpy as np
import onnx_ir as ir

from modelgym_cli.cpu.session import Reference
from modelgym_cli.graph.analysis.signature import read_signature
from modelgym_cli.graph.editing import HALF_TYPES
from modelgym_cli.graph.io.saving import staged
from modelgym_cli.graph.precision.retype import simulate_rounding, to_fp32
from modelgym_cli.tensors.feeds import Feed


class CpuModel:
    """Both constructors use up the model that they are given."""

    def __init__(self, model: ir.Model) -> None:
        self._dtypes = {spec.name: spec.dtype for spec in read_signature(model).inputs}
        with staged(model) as path:
            self._reference = Reference(path)

    @classmethod
    def exact(cls, model: ir.Model) -> Self:
        """What the graph means: 16-bit arithmetic is done in fp32."""
        to_fp32(model, HALF_TYPES)
        return cls(model)

    @classmethod
    def rounded(cls, model: ir.Model) -> Self:
        """What a machine with the graph's types would give. Its types must have been inferred."""
        simulate_rounding(model)
        return cls(model)

    def run(self, feed: Feed) -> Feed:
        return self._reference.run({name: np.asarray(feed[name], dtype) for name, dtype in self._dtypes.items()})
