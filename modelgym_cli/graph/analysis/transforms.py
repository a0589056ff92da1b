"""Marks the products that stand for another operator, such as a DFT, so that they are not taken for layers."""

import onnx_ir as ir

# A node's doc string outlives a change of opset, and a saved file.
_MARK = "mgym: a fixed transform, not a layer"


def mark_as_transform(product: ir.Value) -> ir.Value:
    """Mark the node that makes this tensor, and return the tensor."""
    node = product.producer()
    assert node is not None
    node.doc_string = _MARK
    return product


def is_transform(node: ir.Node) -> bool:
    """Return whether a repair marked the node."""
    return node.doc_string == _MARK
