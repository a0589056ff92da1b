"""Reads each size from the first tensor that has it, so that Shape nodes hold no inner tensor in place.

Before:  shape = Shape(hidden)
After:   shape = Concat(Shape(input_ids)[0], Shape(input_ids)[1], 768)
"""

from modelgym_cli.graph.editing import inputs_of
from modelgym_cli.graph.speed.context import RewriteContext


def read_sizes_early(context: RewriteContext) -> None:
    """Replace each Shape of an inner tensor whose sizes are all fixed, or known from earlier tensors."""
    for node in context.nodes("Shape"):
        source = inputs_of(node)[0]
        entries = context.shapes.entries(node.outputs[0]) or ()
        sizes = tuple(size for size in entries if size is not None)
        if not sizes or source.is_graph_input():
            continue
        origins = [context.shapes.origins[size][0] for size in sizes if not isinstance(size, int)]
        if source not in origins:
            context.replace(node.outputs[0], context.shape_tensor(node, sizes))
            context.applied += 1
