"""Turns a written-out layer normalization, as files before opset 17 have, into the operator."""

from collections.abc import Iterator

import onnx_ir as ir

from modelgym_cli.graph.editing import constant_array, constant_scalar, input_at, inputs_of, op_of, opset_of
from modelgym_cli.graph.speed.context import RewriteContext

_OPSET = 17


def fuse_layer_norms(context: RewriteContext) -> None:
    for last in context.nodes("Add") if opset_of(context.model) >= _OPSET else ():
        for inputs, epsilon, nodes in _matches(context, last):
            if context.may_change(*nodes):
                last.op_type = "LayerNormalization"
                last.resize_inputs(3)
                for index, value in enumerate(inputs):
                    last.replace_input_with(index, value)
                last.attributes["epsilon"] = ir.AttrFloat32("epsilon", epsilon)
                context.applied += 1
            break


def _matches(context: RewriteContext, last: ir.Node) -> Iterator[tuple[list[ir.Value], float, list[ir.Node]]]:
    """`(x - mean) / sqrt(mean((x - mean) ** 2) + epsilon) * gain + offset`, read from its end."""
    nodes = [last]
    constants: list[ir.Value] = []
    for op in ("Mul", "Div"):
        tensor, constant = sorted(inputs_of(nodes[-1]), key=lambda value: value.const_value is not None)
        if constant.const_value is None or (producer := tensor.producer()) is None or op_of(producer) != op:
            return
        nodes.append(producer)
        constants.insert(0, constant)
    centred, value = inputs_of(nodes[-1])
    for op in ("Sqrt", "Add", "ReduceMean", "Pow", "Sub"):
        if (producer := value.producer()) is None or op_of(producer) != op:
            return
        nodes.append(producer)
        value = inputs_of(producer)[0]
    with_epsilon, variance, square, centring = nodes[-4:]
    mean, dims = inputs_of(centring)[1].producer(), context.dims(value)
    epsilon = constant_scalar(with_epsilon.inputs[1])
    if not dims or epsilon is None or mean is None or op_of(mean) != "ReduceMean" or mean.inputs[0] is not value:
        return
    is_over_rows = all(_reduces_last_axis(node, len(dims)) for node in (mean, variance))
    has_shapes = context.dims(last.outputs[0]) == dims and all(context.dims(each) == dims[-1:] for each in constants)
    if is_over_rows and has_shapes and centred is centring.outputs[0] and constant_scalar(square.inputs[1]) == 2:
        yield [value, *constants], epsilon, [*nodes, mean]


def _reduces_last_axis(node: ir.Node, rank: int) -> bool:
    given = constant_array(input_at(node, 1))
    axes = list(node.attributes.get_ints("axes", ())) if given is None else given.tolist()
    return axes in ([-1], [rank - 1]) and node.attributes.get_int("keepdims", 1) == 1
