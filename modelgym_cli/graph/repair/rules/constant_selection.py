"""Works out which elements a mask selects, where the mask is the same in every run.

before:  places = NonZero(Trilu(ConstantOfShape(Shape(x))))      y = Compress(x, [true, false, true])
after:   places = a constant                                     y = Gather(x, [0, 2])
"""

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import inputs_of
from modelgym_cli.graph.repair.known import known_to
from modelgym_cli.graph.repair.rule import Declined, Replacement, Rule, Writer
from modelgym_cli.tensors.feeds import Array


def _non_zero(node: ir.Node, writer: Writer) -> Replacement:
    return [writer.constant(np.ascontiguousarray(np.argwhere(_mask(node, writer)).T, np.int64))]


def _compress(node: ir.Node, writer: Writer) -> Replacement:
    chosen = np.flatnonzero(_mask(node, writer)).astype(np.int64)
    data, axis = inputs_of(node)[0], node.attributes.get_int("axis")
    if axis is None:
        data = writer.add("Reshape", data, [-1])
    return [writer.add("Gather", data, chosen, axis=axis or 0)]


def _mask(node: ir.Node, writer: Writer) -> Array:
    mask = known_to(writer).array(node.inputs[-1])
    if mask is None:
        raise Declined("what it selects depends on the data, or on a dynamic axis")
    return mask


NON_ZERO = Rule(name="constant-non-zero", operators=frozenset({"NonZero"}), rewrite=_non_zero, needs_shapes=True)
COMPRESS = Rule(name="constant-compress", operators=frozenset({"Compress"}), rewrite=_compress, needs_shapes=True)
