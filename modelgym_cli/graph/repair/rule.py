"""What a repair rule is, and the means by which it writes the nodes that take another's place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import Editor, opset_of
from modelgym_cli.tensors.feeds import Array

# An array becomes a constant of its own type, and a list or an int one of int64. None leaves an input out.
Operand = ir.Value | Array | np.generic | Sequence[int] | int | None


class Declined(Exception):
    """Raised by a rule that has found its pattern and cannot rewrite it. The message is the reason."""


class Writer:
    """Adds nodes just before the one that is being replaced, in its scope and named after it."""

    def __init__(self, editor: Editor, node: ir.Node) -> None:
        self.editor = editor
        self.opset = opset_of(editor.model)
        self._node = node

    def add(self, op: str, *operands: Operand, **attributes: Any) -> ir.Value:
        """Add a node with one output, and return that."""
        return self.add_several(op, 1, *operands, **attributes)[0]

    def add_several(self, op: str, count: int, *operands: Operand, **attributes: Any) -> Sequence[ir.Value]:
        """Add a node with `count` outputs, and return them."""
        name = self.editor.fresh(f"{self._node.name}/{op}")
        outputs = [ir.Value(name=self.editor.fresh(f"{name}_output_{index}")) for index in range(count)]
        self._node.prepend(ir.node(op, list(map(self._value, operands)), attributes, outputs=outputs, name=name))
        return outputs

    def constant(self, data: Array | ir.TensorProtocol) -> ir.Value:
        """Add a constant. Give a `lazy_tensor` for one that is as large as a weight."""
        return self.editor.constant(f"{self._node.name}/constant", data)

    def _value(self, operand: Operand) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        is_typed = isinstance(operand, np.ndarray | np.generic)
        return self.constant(np.asarray(operand, None if is_typed else np.int64))


# A tensor for each of the node's outputs, where None is for one that nothing reads.
Replacement = Sequence[ir.Value | None]


@dataclass(frozen=True, kw_only=True)
class Rule:
    """One way to turn nodes that an SDK refuses into nodes that it takes."""

    name: str
    """What reports, manifests and docs/repairs.md call it."""
    operators: frozenset[str]
    """The operators, as `op_of` names them, of the nodes at which its pattern ends."""
    rewrite: Callable[[ir.Node, Writer], Replacement | None]
    """Returns what takes the node's place, or None if the node needs no repair. It may raise `Declined`."""
    is_exact: bool = True
    """Whether it keeps the function, but for rounding. Dropping a quantization step does not."""
    needs_shapes: bool = False
    """Whether to try again where it declined, once the other rules have run. ONNX infers nothing past their nodes."""
