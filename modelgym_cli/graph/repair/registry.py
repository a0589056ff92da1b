"""Lists the repair rules, and applies those that an SDK needs."""

from collections.abc import Collection

import onnx_ir as ir

from modelgym_cli.formats.rewrite_report import Repair
from modelgym_cli.graph.editing import Editor, op_of, swap_names
from modelgym_cli.graph.repair.normalize import normalize
from modelgym_cli.graph.repair.rule import Declined, Replacement, Rule, Writer
from modelgym_cli.graph.repair.rules import fused_conv

# Each may rely on those before it.
RULES: tuple[Rule, ...] = (
    # ONNX Runtime's own operators
    fused_conv.RULE,
    # Quantized files and uint8
    # Forms that depend on the data and need not
    # Operators that TensorRT lacks
)


def repair(model: ir.Model, needed: Collection[str]) -> tuple[Repair, ...]:
    """Apply the rules of these names to a normalized model, in place, and report on each that found its pattern."""
    present = {op_of(node) for node in model.graph.all_nodes()}
    reports = []
    for rule in RULES:
        if rule.name not in needed or present.isdisjoint(rule.operators):
            continue
        report = _apply(rule, model)
        if report.nodes or report.declined:
            reports.append(report)
            # This removes what is left unused, and gives the new tensors their types for the next rule.
            normalize(model)
            present = {op_of(node) for node in model.graph.all_nodes()}
    return tuple(reports)


def _apply(rule: Rule, model: ir.Model) -> Repair:
    editor = Editor(model)
    repaired: list[str] = []
    declined: dict[str, str] = {}
    for node in [node for node in model.graph.all_nodes() if op_of(node) in rule.operators]:
        writer = Writer(editor, node)
        try:
            replacement = rule.rewrite(node, writer)
        except Declined as reason:
            declined[node.name or ""] = str(reason)
            continue
        if replacement is not None:
            repaired.append(node.name or "")
            _replace(node, replacement, writer)
    return Repair(name=rule.name, nodes=tuple(repaired), declined=declined)


def _replace(node: ir.Node, replacement: Replacement, writer: Writer) -> None:
    """Give the node's readers the new tensors, which take the old ones' names, types and shapes."""
    for old, new in zip(node.outputs, replacement, strict=False):
        if new is None:
            continue
        producer = new.producer()
        # A tensor that was there before keeps its own name.
        if producer is None or not (producer.name or "").startswith(f"{node.name}/") or new.uses():
            new = writer.add("Identity", new)
        new.type, new.shape = old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        swap_names(old, new)
