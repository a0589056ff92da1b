"""Tries the repairs on a model in memory, to tell what `build` will do about each node that TensorRT cannot take."""

from collections.abc import Collection
from pathlib import Path

from modelgym_cli.api.inspect.unsupported import UnsupportedNode
from modelgym_cli.graph.editing import op_of
from modelgym_cli.graph.io.loading import load_model
from modelgym_cli.graph.repair.lineage import Lineage
from modelgym_cli.graph.repair.normalize import normalize
from modelgym_cli.graph.repair.registry import repair


def try_repairs(path: Path, needed: Collection[str], unsupported: Collection[str]) -> tuple[UnsupportedNode, ...]:
    """Return the nodes that a rule replaces or declines, and the others whose operators are `unsupported`."""
    model = load_model(path).model
    normalize(model)
    operators = {node.name or "": op_of(node) for node in model.graph.all_nodes()}
    lineage = Lineage()
    reports = repair(model, needed, lineage)
    remaining = {node.name for node in model.graph.all_nodes()}

    found: dict[str, UnsupportedNode] = {}

    def note(name: str, rule: str | None, reason: str | None = None) -> None:
        if name in operators:
            node = UnsupportedNode(name=name, type=operators[name], repaired=reason is None, rule=rule, reason=reason)
            found.setdefault(name, node)

    # What stays in the graph comes first: a node is not repaired if a later rule declines what it has become.
    for report in reports:
        for name in remaining.intersection(report.declined):
            note(lineage.origin_of(name or "").nodes[0], report.name, report.declined[name or ""])
    for report in reports:
        for name in report.nodes:
            note(name, report.name)
    # A pattern takes more nodes with it than the one at which it ends.
    rule_of = {name: origin.rules[0] for origin in lineage.origins.values() for name in origin.nodes}
    for name, operator in operators.items():
        if operator in unsupported and name in remaining:
            note(name, None, "no rule fits")
        elif operator in unsupported:
            note(name, rule_of.get(name))
    return tuple(found[name] for name in operators if name in found)
