"""Interpolates a uint8 image in floats.

before:  y = Resize<linear>(uint8 x)
after:   y = Cast<uint8>(Clip(Resize<linear>(Cast<float>(x)), 0, 255))

ONNX leaves the arithmetic open, and ONNX Runtime uses fixed point for some layouts. So a pixel may differ by one.
"""

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import inputs_of
from modelgym_cli.graph.repair.rule import Replacement, Rule, Writer


def _rewrite(node: ir.Node, writer: Writer) -> Replacement | None:
    image = inputs_of(node)[0]
    if image.dtype != ir.DataType.UINT8 or node.attributes.get_string("mode", "nearest") == "nearest":
        return None
    resized = writer.add("Resize", writer.add("Cast", image, to=ir.DataType.FLOAT), *node.inputs[1:], **node.attributes)
    if node.attributes.get_int("antialias", 0):
        # This form alone rounds. The others truncate, as the cast does.
        resized = writer.add("Round", resized)
    return [writer.add("Cast", writer.add("Clip", resized, np.float32(0), np.float32(255)), to=ir.DataType.UINT8)]


RULE = Rule(name="uint8-resize", operators=frozenset({"Resize"}), rewrite=_rewrite, is_exact=False)
