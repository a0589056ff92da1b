"""Makes a recurrent layer in an If's branch read its steps, where only its last state was read.

before:  _, h, c = LSTM(x)
after:   steps, _, c = LSTM(x)     h = steps[-1]

Otherwise TensorRT-RTX 1.6 and 1.7 fail an assertion in graphScope.cpp. A scripted `nn.LSTMCell` has this form.
"""

import onnx_ir as ir

from modelgym_cli.graph.editing import RECURRENT, input_at, op_of
from modelgym_cli.graph.repair.rule import Declined, Replacement, Rule, Writer

_SEQUENCE_LENS = 4
# The step at which each of a layer's directions ends.
_LAST_STEPS = {"forward": [-1], "reverse": [0], "bidirectional": [-1, 0]}


def _rewrite(node: ir.Node, writer: Writer) -> Replacement | None:
    if _is_read(node.outputs[0]) or not _is_in_branch(node, writer.editor.model):
        return None
    if input_at(node, _SEQUENCE_LENS) is not None or node.attributes.get_int("layout", 0) != 0:
        raise Declined("it has sequence_lens, or its batch comes first")
    add = writer.add
    steps, *states = writer.add_several(node.op_type, len(node.outputs), *node.inputs, **node.attributes)
    ends = _LAST_STEPS[node.attributes.get_string("direction", "forward")]
    hidden = add("Concat", *(add("Gather", add("Gather", steps, end), [way]) for way, end in enumerate(ends)), axis=0)
    if len(states) == 1:
        return [None, hidden]
    if _is_read(node.outputs[1]):
        return [None, hidden, states[1]]
    # Only the cell is read. This ties it to the steps in a way that the builder cannot fold.
    return [None, None, add("Where", add("IsNaN", hidden), hidden, states[1])]


def _is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def _is_in_branch(layer: ir.Node, model: ir.Model) -> bool:
    choices = [node for node in model.graph.all_nodes() if op_of(node) == "If"]
    return any(layer in branch.as_graph().all_nodes() for node in choices for branch in node.attributes.values())


RULE = Rule(name="recurrent-in-branch", operators=RECURRENT, rewrite=_rewrite)
