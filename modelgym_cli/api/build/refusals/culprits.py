"""Traces the nodes of the graph that TensorRT was given back to those of the user's file."""

from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir

from modelgym_cli.graph.edits.reach import subgraphs_of
from modelgym_cli.graph.repair.normalize import normalize
from modelgym_cli.graph.source import Source
from modelgym_cli.rewriting.recipe import RewrittenGraph

# A rule declines at the node that ends its pattern, which may lie this far after the one that TensorRT refuses.
_LONGEST_PATTERN = 4


class Culprits:
    """The source's nodes, under the names that a build gives them, and their relation to a rewritten graph's.

    `source` is `file` as it was cut and frozen, and `graph` is what that was rewritten to, if it came so far.
    """

    def __init__(self, file: Source, source: Source, graph: RewrittenGraph | None) -> None:
        self.model = source.clone().model
        self._named_in_file = {node.name for node in file.model.graph.all_nodes()}
        normalize(self.model)
        self._graph = graph
        self._nodes = {node.name or "": node for node in self.model.graph.all_nodes()}
        self._makers = {value.name or "": node for node in self._nodes.values() for value in node.outputs}
        self._rewritten = {node.name or "": node for node in graph.model.graph.all_nodes()} if graph else {}
        self._parents = {
            inner: node for node in self._nodes.values() for subgraph in subgraphs_of(node) for inner in subgraph
        }

    def in_source(self, names: Iterable[str]) -> list[ir.Node]:
        """Return the source's nodes that these rewritten nodes stand for."""
        found = (self._origin(name) for name in names)
        return list(dict.fromkeys(node for node in found if node is not None))

    def _origin(self, name: str) -> ir.Node | None:
        if self._graph:
            name = self._graph.repaired.lineage.origin_of(name).nodes[0]
        if name in self._nodes:
            return self._nodes[name]
        # Passes name a new node after the node or the tensor that it serves.
        stems = [name[:end] for end in range(len(name) - 1, 0, -1) if name[end] in "/."]
        if node := next(filter(None, (self._nodes.get(stem) or self._makers.get(stem) for stem in stems)), None):
            return node
        later = _and_later([self._rewritten[name]], len(self._rewritten)) if name in self._rewritten else ()
        tensors = (value.name or "" for node in later for value in node.outputs)
        return next(filter(None, map(self._makers.get, tensors)), None)

    def enclosing(self, node: ir.Node) -> list[ir.Node]:
        """Return the node, and each If or loop that holds it. The last is in the main graph."""
        nodes = [node]
        while nodes[-1] in self._parents:
            nodes.append(self._parents[nodes[-1]])
        return nodes

    def describe(self, node: ir.Node) -> str:
        """Return words by which the user can find the node in the file."""
        return " inside ".join(map(self._label, self.enclosing(node)))

    def _label(self, node: ir.Node) -> str:
        if node.name in self._named_in_file:
            return f"the node '{node.name}' ({node.op_type})"
        return f"the {node.op_type} node that makes '{node.outputs[0].name}'"

    def why_not_repaired(self, nodes: Sequence[ir.Node]) -> str:
        """Return a sentence on the nearest repair rule that declined, or nothing if none did."""
        declined = {}
        for repair in self._graph.report.repairs if self._graph else ():
            for name, reason in repair.declined.items():
                declined[self._origin(name)] = repair.name, reason.rstrip(".")
        for node in _and_later(nodes, _LONGEST_PATTERN):
            if node in declined:
                rule, reason = declined[node]
                place = "" if node in nodes[:1] else f" at {self.describe(node)}"
                return f"The repair '{rule}' does not apply{place}: {reason}."
        return ""


def _and_later(nodes: Iterable[ir.Node], steps: int) -> Iterator[ir.Node]:
    """Yield the nodes, and those up to so many steps after them, the nearest first."""
    ring = list(nodes)
    for _ in range(steps + 1):
        yield from ring
        ring = list(dict.fromkeys(after for node in ring for after in node.successors()))
