"""Reads each size from the first tensor that has it, so that Shape nodes hold no inner tensor in place."""

from modelgym_cli.graph.speed.context import RewriteContext


def read_sizes_early(context: RewriteContext) -> None:
    for node in context.nodes("Shape"):
        read, entries = node.inputs[0], context.sizes.contents(node.outputs[0])
        sizes = tuple(size for size in entries or () if size is not None)
        carriers = [context.sizes.carriers[size][0] for size in sizes if not isinstance(size, int)]
        if sizes and read is not None and not read.is_graph_input() and read not in carriers:
            context.replace(node.outputs[0], context.shape_tensor(node, sizes))
            context.applied += 1
