"""What every speed pass works with: shapes, edits that keep them current, and a tally.

A tensor keeps its name only while it holds the same values in the same order, since measured peaks
and `verify --locate` go by name.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.shape_inference import Sizes
from modelgym_cli.graph.analysis.symbolic_sizes import Dims, Size
from modelgym_cli.graph.editing import Editor, op_of, opset_of

_INT64 = ir.DataType.INT64
_ALLOW_ZERO_OPSET = 14
PROTECTED = "its nodes are kept as they are, for their precision"


class RewriteContext:
    """Covers the main graph. Passes go through it in order, so a helper node made once serves all later ones."""

    def __init__(self, model: ir.Model, protected: Collection[str]) -> None:
        self.model, self.graph = model, model.graph
        self.editor, self.sizes = Editor(model), Sizes(model)
        self.dims = self.sizes.dims
        self.applied = 0
        self.declined: Counter[str] = Counter()
        self._protected = protected
        self._shape_tensors: dict[Dims, ir.Value] = {}

    def nodes(self, *ops: str) -> list[ir.Node]:
        return [node for node in self.graph if op_of(node) in ops]

    def may_change(self, *nodes: ir.Node) -> bool:
        return all(node.graph is self.graph and node.name not in self._protected for node in nodes)

    def only_user(self, value: ir.Value) -> ir.Node | None:
        users = value.consumers()
        return users[0] if len(users) == 1 and not value.is_graph_output() and users[0].graph is self.graph else None

    def add(
        self,
        anchor: ir.Node,
        op: str,
        inputs: Sequence[ir.Value | None],
        stem: str,
        attributes: Mapping[str, Any] | None = None,
        dtype: ir.DataType | None = None,
    ) -> ir.Value:
        """A new node just before `anchor`. Its type is its first input's unless given."""
        assert inputs[0] is not None
        node = self.editor.node(op, inputs, stem, dtype or inputs[0].dtype, attributes)
        anchor.prepend(node)
        self.sizes.visit(node)
        return node.outputs[0]

    def integers(self, stem: str, values: int | Sequence[int]) -> ir.Value:
        return self.editor.constant(stem, np.array(values, np.int64))

    def reshape(self, anchor: ir.Node, value: ir.Value, dims: Dims, stem: str) -> ir.Value:
        """To `dims`, whose sizes must be those of tensors before `anchor`, or -1."""
        is_literal = -1 not in dims and opset_of(self.model) >= _ALLOW_ZERO_OPSET
        shape = self.shape_tensor(anchor, dims)
        return self.add(anchor, "Reshape", [value, shape], stem, {"allowzero": 1} if is_literal else None)

    def shape_tensor(self, anchor: ir.Node, dims: Dims) -> ir.Value:
        if dims not in self._shape_tensors:
            self._shape_tensors[dims] = self._make_shape_tensor(anchor, dims)
        return self._shape_tensors[dims]

    def _make_shape_tensor(self, anchor: ir.Node, dims: Sequence[Size]) -> ir.Value:
        fixed = [size for size in dims if isinstance(size, int)]
        if len(fixed) == len(dims):
            return self.integers("shape", fixed)
        if len(dims) > 1:
            return self.add(anchor, "Concat", [self.shape_tensor(anchor, (s,)) for s in dims], "shape", {"axis": 0})
        carrier, axis = self.sizes.carriers[dims[0]]
        whole = self.add(anchor, "Shape", [carrier], f"{carrier.name}.shape", dtype=_INT64)
        return self.add(anchor, "Gather", [whole, self.integers("axis", [axis])], "size")

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Give `old`'s readers an equal tensor. An output of the graph keeps its name."""
        if old.is_graph_output():
            producer = old.producer()
            assert producer is not None
            new = self.add(producer, "Identity", [new], f"{old.name}.replaced")
            new.shape, old.name, new.name = old.shape, new.name, old.name
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def supersede(self, old: ir.Value, new: ir.Value) -> None:
        """As `replace`, for a tensor made to take its place, which takes its name too."""
        new.shape, old.name, new.name = old.shape, new.name, old.name
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def rename(self, value: ir.Value, suffix: str) -> None:
        value.name = self.editor.fresh(f"{value.name}.{suffix}")

    def take_name(self, old: ir.Node, value: ir.Value) -> ir.Value:
        """Name the node that makes `value` after the one it replaces, which is how users know it."""
        if (new := value.producer()) is not None:
            new.name, old.name = old.name, new.name
        return value
