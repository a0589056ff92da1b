"""Lists the repair rules, and applies those that an SDK needs."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import onnx_ir as ir

from modelgym_cli.formats.rewrite_report import Repair
from modelgym_cli.graph.editing import Editor, ancestors, op_of, swap_names
from modelgym_cli.graph.repair.lineage import Lineage, producers_by_node
from modelgym_cli.graph.repair.normalize import normalize, remove_unused
from modelgym_cli.graph.repair.rule import Declined, Replacement, Rule, Writer
from modelgym_cli.graph.repair.rules import (
    antialiased_resize,
    attention_forms,
    block_weights,
    col2im,
    constant_folding,
    constant_selection,
    decided_if,
    definitions,
    dft,
    embed_layer_norm,
    float_activations,
    fused_attention,
    fused_conv,
    fused_gelu,
    fused_gemm,
    fused_matmul,
    integer_operators,
    masked_assignment,
    partial_sort,
    qdq_pairs,
    recurrent_in_branch,
    scaled_gemm,
    scatter_reduction,
    sequences,
    short_loops,
    skip_layer_norm,
    uint8_casts,
    uint8_operators,
    uint8_resize,
)

# Each may rely on those before it.
RULES: tuple[Rule, ...] = (
    # Quantized files. The first writes some of ONNX Runtime's float operators.
    integer_operators.RULE,
    qdq_pairs.RULE,
    float_activations.RULE,
    block_weights.RULE,
    uint8_resize.RULE,
    # ONNX Runtime's own operators
    fused_conv.RULE,
    fused_gemm.RULE,
    embed_layer_norm.RULE,
    skip_layer_norm.RULE,
    fused_gelu.RULE,
    fused_attention.RULE,
    fused_matmul.RULE,
    # Forms that depend on the data and need not
    decided_if.RULE,
    short_loops.RULE,
    sequences.RULE,
    masked_assignment.RULE,
    constant_selection.NON_ZERO,
    constant_selection.COMPRESS,
    partial_sort.RULE,
    # Operators that TensorRT lacks
    scatter_reduction.ND,
    scatter_reduction.ELEMENTS,
    dft.RULE,
    col2im.RULE,
    antialiased_resize.RULE,
    recurrent_in_branch.RULE,
    attention_forms.RULE,
    definitions.RULE,
    constant_folding.RULE,
    scaled_gemm.RULE,
    # Any rule above may leave operators on uint8.
    uint8_operators.RULE,
    uint8_casts.RULE,
)


def repair(model: ir.Model, needed: Collection[str], lineage: Lineage | None = None) -> tuple[Repair, ...]:
    """Apply the rules of these names to a normalized model, in place, and report on each that found its pattern.

    `lineage` is told where each new node came from.
    """
    lineage = lineage or Lineage()
    rules = [rule for rule in RULES if rule.name in needed]
    reports: dict[str, Repair] = {}
    while rules:
        found = _apply_each(rules, model, lineage)
        for report in found:
            earlier = reports[report.name].nodes if report.name in reports else ()
            reports[report.name] = replace(report, nodes=(*earlier, *report.nodes))
        # A shape that a rule lacked may be known now that the nodes before it are repaired.
        waiting = {report.name for report in found if report.declined} if any(each.nodes for each in found) else set()
        rules = [rule for rule in rules if rule.needs_shapes and rule.name in waiting]
    return tuple(reports.values())


def _apply_each(rules: Sequence[Rule], model: ir.Model, lineage: Lineage) -> tuple[Repair, ...]:
    present = {op_of(node) for node in model.graph.all_nodes()}
    before = producers_by_node(model)
    reports = []
    for rule in rules:
        if present.isdisjoint(rule.operators):
            continue
        report, added = _apply(rule, model)
        if report.nodes or report.declined:
            reports.append(report)
        if report.nodes:
            # This removes what is left unused, and gives the new tensors their types for the next rule.
            normalize(model)
            lineage.record(rule.name, added, before, model)
            present = {op_of(node) for node in model.graph.all_nodes()}
            before = producers_by_node(model)
        elif any(node.name not in before for node in model.graph.all_nodes()):
            # A rule may have added nodes before it found that it had to stop.
            remove_unused(model)
    return tuple(reports)


def _apply(rule: Rule, model: ir.Model) -> tuple[Repair, dict[str, list[str]]]:
    """Return the report, and for each node that was replaced the names of those that took its place."""
    editor = Editor(model)
    known = set(model.graph.all_nodes())
    added: dict[str, list[str]] = {}
    declined: dict[str, str] = {}
    for node in [node for node in model.graph.all_nodes() if op_of(node) in rule.operators]:
        writer = Writer(editor, node)
        try:
            replacement = rule.rewrite(node, writer)
        except Declined as reason:
            declined[node.name or ""] = str(reason)
            continue
        if replacement is not None:
            results = _replace(node, replacement, writer, known)
            new_nodes = ancestors((value.producer() for value in results), stop_at=known)
            known.update(new_nodes)
            added[node.name or ""] = [each.name or "" for each in new_nodes]
    return Repair(name=rule.name, nodes=tuple(added), declined=declined), added


def _replace(node: ir.Node, replacement: Replacement, writer: Writer, known: Collection[ir.Node]) -> list[ir.Value]:
    """Give the node's readers the new tensors, which take the old ones' names, types and shapes, and return those."""
    results: list[ir.Value] = []
    for old, new in zip(node.outputs, replacement, strict=False):
        if new is None:
            continue
        producer = new.producer()
        # A tensor that was there before keeps its own name, and so does one that has just taken another output's.
        if producer is None or producer in known or new.uses() or new in results:
            new = writer.add("Identity", new)
        new.type, new.shape = old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        swap_names(old, new)
        results.append(new)
    return results
