"""Remembers which of the file's nodes each repaired node stands for, since users know only the file's names."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from modelgym_cli.compat.python import Self
from modelgym_cli.graph.editing import inputs_of


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Where a node that the repairs made came from."""

    rules: tuple[str, ...]
    """The rules that had a part in it."""
    nodes: tuple[str, ...]
    """The file's nodes that it stands for. The first is the one at which the pattern ended."""

    @classmethod
    def joining(cls, parts: Iterable[Self]) -> Self:
        """Return the origin of what several nodes make together."""
        rules: dict[str, None] = {}
        nodes: dict[str, None] = {}
        for part in dict.fromkeys(parts):
            rules |= dict.fromkeys(part.rules)
            nodes |= dict.fromkeys(part.nodes)
        return cls(rules=tuple(rules), nodes=tuple(nodes))


class Lineage:
    """The origin of every node that the repairs have made. It goes by names, which outlast a change of opset."""

    def __init__(self) -> None:
        self.origins: dict[str, Origin] = {}

    def record(
        self, rule: str, added: Mapping[str, Sequence[str]], before: Mapping[str, Sequence[str]], model: ir.Model
    ) -> None:
        """Note one rule's work.

        Args:
            rule: The rule's name.
            added: For each node that it replaced, the nodes that took its place.
            before: What `producers_by_node` gave before it ran.
            model: The model, without the nodes that the rule left unused.
        """
        gone = before.keys() - {node.name for node in model.graph.all_nodes()} - added.keys()
        for replaced, new_nodes in added.items():
            # A node that an earlier rule made passes its own origin on.
            parts = [self.origin_of(name) for name in _pattern_ending_at(replaced, before, gone)]
            origin = Origin.joining([*parts, Origin(rules=(rule,), nodes=())])
            self.origins |= dict.fromkeys(new_nodes, origin)

    def origin_of(self, node: str) -> Origin:
        """Return a node's origin. One that no rule made is its own."""
        return self.origins.get(node, Origin(rules=(), nodes=(node,)))


def producers_by_node(model: ir.Model) -> dict[str, list[str]]:
    """Return, for each node's name, the names of the nodes that make its inputs."""
    producers = {}
    for node in model.graph.all_nodes():
        found = (value.producer() for value in inputs_of(node))
        producers[node.name or ""] = [each.name or "" for each in found if each is not None]
    return producers


def _pattern_ending_at(last: str, producers: Mapping[str, Sequence[str]], gone: Collection[str]) -> list[str]:
    """Return a replaced node, and the nodes before it that went with it."""
    pattern = [last]
    for name in pattern:
        pattern += [each for each in dict.fromkeys(producers[name]) if each in gone and each not in pattern]
    return pattern
