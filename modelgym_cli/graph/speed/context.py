"""What every speed pass works with: shapes, edits that keep them current, and a record of what it did.

A tensor keeps its name only while it holds the same values in the same order, since measured amax
values and `verify --locate` go by name.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.shape_inference import SymbolicShapes
from modelgym_cli.graph.analysis.symbolic_sizes import Dims, fixed_sizes
from modelgym_cli.graph.editing import Editor, op_of, opset_of

# Before this opset, a Reshape to a size that is 0 in a run copies the input's size there instead.
ALLOW_ZERO_OPSET = 14
# The reason that every pass gives where `may_change` is false.
PROTECTED = "its nodes are kept as they are, for their precision"


class RewriteContext:
    """The main graph of a model, for one run of one pass.

    A pass goes through the graph in order, so a shape tensor that is made once serves all later nodes.
    """

    def __init__(self, model: ir.Model, protected: Collection[str] = ()) -> None:
        self.model = model
        self.graph = model.graph
        self.editor = Editor(model)
        self.shapes = SymbolicShapes(model)
        self.allows_zero = opset_of(model) >= ALLOW_ZERO_OPSET
        """Whether a Reshape can be given a dynamic size, which may be 0."""
        self.applied = 0
        """In how many places the pass has rewritten the graph."""
        self.declined: Counter[str] = Counter()
        """In how many places it has not, by reason."""
        self._protected = protected
        self._shape_tensors: dict[Dims, ir.Value] = {}

    def decline(self, reason: str) -> None:
        """Record that the pass found its pattern and left it. The reason follows "Not applied, since"."""
        self.declined[reason] += 1

    # Reading the graph

    def nodes(self, *ops: str) -> list[ir.Node]:
        """Return the nodes that have any of these operators, in order."""
        return [node for node in self.graph if op_of(node) in ops]

    def dims(self, value: ir.Value | None) -> Dims | None:
        """Return a tensor's shape, or None if not even its rank is known."""
        return self.shapes.dims(value)

    def rank(self, value: ir.Value | None) -> int:
        """Return a tensor's rank, or 0 if it is not known."""
        return len(self.dims(value) or ())

    def may_change(self, *nodes: ir.Node) -> bool:
        """Return whether all these nodes are in the main graph, and none is protected."""
        return all(node.graph is self.graph and node.name not in self._protected for node in nodes)

    def only_user(self, value: ir.Value) -> ir.Node | None:
        """Return the node that reads a tensor, if it is in the main graph and nothing else needs the tensor."""
        users = value.consumers()
        if len(users) != 1 or value.is_graph_output() or users[0].graph is not self.graph:
            return None
        return users[0]

    # Adding to it

    def add(
        self,
        anchor: ir.Node,
        op: str,
        inputs: Sequence[ir.Value | None],
        stem: str,
        attributes: Mapping[str, Any] | None = None,
        dtype: ir.DataType | None = None,
    ) -> ir.Value:
        """Add a node just before `anchor`, and return its output, which is named after `stem`.

        The output has the first input's type unless `dtype` is given.
        """
        assert inputs[0] is not None
        node = self.editor.node(op, inputs, stem, dtype or inputs[0].dtype, attributes)
        anchor.prepend(node)
        self.shapes.infer(node)
        return node.outputs[0]

    def integers(self, stem: str, values: int | Sequence[int]) -> ir.Value:
        """Add an int64 constant."""
        return self.editor.constant(stem, np.array(values, np.int64))

    def reshape(self, anchor: ir.Node, value: ir.Value, dims: Dims, stem: str) -> ir.Value:
        """Add a Reshape to `dims` just before `anchor`. One size may be -1, or any dynamic if `allows_zero`."""
        is_literal = -1 not in dims and self.allows_zero
        assert is_literal or fixed_sizes(dims) is not None
        shape = self.shape_tensor(anchor, dims)
        return self.add(anchor, "Reshape", [value, shape], stem, {"allowzero": 1} if is_literal else None)

    def shape_tensor(self, anchor: ir.Node, dims: Dims) -> ir.Value:
        """Return a tensor that holds `dims`. Each symbolic size must be that of a tensor before `anchor`."""
        if dims not in self._shape_tensors:
            self._shape_tensors[dims] = self._make_shape_tensor(anchor, dims)
        return self._shape_tensors[dims]

    def _make_shape_tensor(self, anchor: ir.Node, dims: Dims) -> ir.Value:
        if (fixed := fixed_sizes(dims)) is not None:
            return self.integers("shape", fixed)
        if len(dims) > 1:
            sizes = [self.shape_tensor(anchor, (size,)) for size in dims]
            return self.add(anchor, "Concat", sizes, "shape", {"axis": 0})
        origin, axis = self.shapes.origins[dims[0]]
        shape = self.add(anchor, "Shape", [origin], f"{origin.name}.shape", dtype=ir.DataType.INT64)
        return self.add(anchor, "Gather", [shape, self.integers("axis", [axis])], "size")

    # Replacing and renaming

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Give `old`'s readers an equal tensor, which keeps its own name. So does an output of the graph."""
        if old.is_graph_output():
            self.supersede(old, self.add(producer_of(old), "Identity", [new], f"{old.name}.replaced"))
        else:
            old.replace_all_uses_with(new)

    def supersede(self, old: ir.Value, new: ir.Value) -> None:
        """Give `old`'s readers a tensor that was made to take its place, and that takes its name too."""
        new.shape = old.shape
        old.name, new.name = new.name, old.name
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def rename(self, value: ir.Value, suffix: str) -> None:
        """Give a new name to a tensor whose values have changed."""
        value.name = self.editor.fresh(f"{value.name}.{suffix}")

    def take_node_name(self, old: ir.Node, value: ir.Value) -> None:
        """Name the node that makes `value` after the one it replaces, which is how users know it."""
        new = producer_of(value)
        new.name, old.name = old.name, new.name


def producer_of(value: ir.Value) -> ir.Node:
    """Return the node that makes a tensor which is known to be neither an input nor a constant."""
    producer = value.producer()
    assert producer is not None
    return producer


def change_operator(node: ir.Node, op: str, inputs: Sequence[ir.Value]) -> None:
    """Turn a node into another operator in place, so that it and its output keep their names."""
    node.op_type = op
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)
