"""Repairs a graph, and checks each repair against the source on the CPU.

Both graphs run once, on one generated input. The repaired one is cut after each repair, and what follows is fed the
source's own tensor. So each repair is measured alone, on real activations, and no error is blamed on a later one.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from modelgym_cli import progress
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.data.synthetic import generate
from modelgym_cli.errors import MgymError, ToolError, listing
from modelgym_cli.formats.rewrite_report import Repair
from modelgym_cli.graph.cloning import clone_model
from modelgym_cli.graph.editing import Editor, all_values, inputs_of, op_of
from modelgym_cli.graph.randomness import seed_random_nodes
from modelgym_cli.graph.repair.lineage import Lineage, Origin
from modelgym_cli.graph.repair.normalize import normalize
from modelgym_cli.graph.repair.registry import RULES, repair
from modelgym_cli.graph.source import Source
from modelgym_cli.settings.shapes import ShapeSettings
from modelgym_cli.tensors.axes import AxisRole, axis_roles
from modelgym_cli.tensors.batching import shapes_at
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.profiles import Profile, axis_ranges
from modelgym_cli.tensors.resolving import resolve_profiles
from modelgym_cli.tensors.signature import Signature

# These are relative L2 errors. An exact rule changes only the order of sums, and the rounding of its new constants.
_EXACT_LIMIT = 1e-4
_EXACT_LIMITS_IN_16_BITS = {ir.DataType.BFLOAT16: 2e-2, ir.DataType.FLOAT16: 2e-3}
# An inexact rule drops the source's own rounding to 8 bits, which is coarse where a tensor has outliers.
_INEXACT_LIMIT = 0.25
# Two rows show a repair that mixes them up.
_ROWS = 2
_MASKED = -1e30
_EXACT_HINT = "This is a fault in mgym. Export the model without that operator."
_INEXACT_HINT = "The file's own rounding to 8 bits may be that coarse. Build the float model that it was made from."


@dataclass(frozen=True, kw_only=True)
class Repaired:
    """What the repairs did to a graph."""

    reports: tuple[Repair, ...] = ()
    lineage: Lineage = field(default_factory=Lineage)
    operators: Mapping[str, str] = field(default_factory=dict)
    """The operator of each node that the graph had before, by the node's name."""
    notes: tuple[str, ...] = ()

    @property
    def aliases(self) -> dict[str, list[str]]:
        """For each new node, the names and operators of the file's nodes that it stands for."""
        aliases = {}
        for name, origin in self.lineage.origins.items():
            aliases[name] = [*origin.nodes, *(self.operators[each] for each in origin.nodes if each in self.operators)]
        return aliases


def repair_source(source: Source, needed: Collection[str], profile: Profile | None, *, check: bool) -> Repaired:
    """Normalize and repair `source.model` in place. With `check`, raise an error if a repair changes its results."""
    model = source.model
    normalize(model)
    triggers = {operator for rule in RULES if rule.name in needed for operator in rule.operators}
    if not any(op_of(node) in triggers for node in model.graph.all_nodes()):
        return Repaired()
    operators = {node.name or "": node.op_type for node in model.graph.all_nodes()}
    original = clone_model(model) if check else None
    lineage = Lineage()
    repaired = Repaired(reports=repair(model, needed, lineage), lineage=lineage, operators=operators)
    if original is None or not any(report.nodes for report in repaired.reports):
        return repaired
    with progress.task("Checking the repairs"):
        return _check(repaired, original, clone_model(model), source.signature, profile)


def _check(
    repaired: Repaired, original: ir.Model, model: ir.Model, signature: Signature, profile: Profile | None
) -> Repaired:
    """Return `repaired` with each rule's error. Both models are used up."""
    exact_limit = _exact_limit(original)
    checkpoints = _find_checkpoints(original, model, repaired)
    for each in (original, model):
        seed_random_nodes(each, 0)
    try:
        feed = _generate(signature, profile)
        expected = _run_source(original, checkpoints, feed)
    except MgymError as error:
        return replace(repaired, notes=(f"The repairs are unchecked, since the source did not run. {error.message}",))
    actual = _run_cut(model, checkpoints, feed, expected)

    inexact = {rule.name for rule in RULES if not rule.is_exact}
    errors: dict[str, float] = {}
    for name, origin in checkpoints.items():
        inexact_here = inexact.intersection(origin.rules)
        limit = _INEXACT_LIMIT if inexact_here else exact_limit
        if actual[name].shape != expected[name].shape:
            raise _wrong(origin, f"'{name}' has shape {list(actual[name].shape)}, not {list(expected[name].shape)}.")
        distance = _distance(expected[name], actual[name])
        if not distance <= limit:
            fault = f"'{name}' is off by {distance:.1e}, and the limit is {limit:.1e}."
            raise _wrong(origin, fault, _INEXACT_HINT if inexact_here else _EXACT_HINT)
        for rule in inexact_here or origin.rules:
            errors[rule] = max(distance, errors.get(rule, 0))
    reports = []
    for report in repaired.reports:
        stated_limit = _INEXACT_LIMIT if report.name in inexact else None
        reports.append(replace(report, error=errors.get(report.name), limit=stated_limit))
    return replace(repaired, reports=tuple(reports))


def _exact_limit(model: ir.Model) -> float:
    types = {value.dtype for value in all_values(model)}
    return next((limit for dtype, limit in _EXACT_LIMITS_IN_16_BITS.items() if dtype in types), _EXACT_LIMIT)


def _generate(signature: Signature, profile: Profile | None) -> Feed:
    """Return an input of the profile's usual shape, with few rows."""
    profile = profile or resolve_profiles(signature, ShapeSettings())[0]
    roles = axis_roles(signature.inputs)
    sizes = {}
    for axis, bounds in axis_ranges(signature.inputs, profile).items():
        is_batch = roles.get(axis) == AxisRole.BATCH
        sizes[axis] = min(max(_ROWS, bounds.min), bounds.max) if is_batch else bounds.opt
    return generate(signature, shapes_at(signature, profile, sizes), np.random.default_rng(0))


def _find_checkpoints(original: ir.Model, model: ir.Model, repaired: Repaired) -> dict[str, Origin]:
    """Return the tensors to compare, in order, each with the repairs between it and the checkpoints before it.

    They are the source's tensors that a repair now makes, and the outputs that a repair still bears on. A repair inside
    an If or a Loop counts as one of that node.
    """
    in_source = {value.name for node in original.graph for value in node.outputs if _is_comparable(value)}
    checkpoints: dict[str, Origin] = {}
    unchecked: dict[ir.Value, Origin] = {}
    for node in model.graph:
        scope = _with_inner_nodes(node)
        own = [repaired.lineage.origins[each.name] for each in scope if each.name in repaired.lineage.origins]
        inherited = [unchecked[value] for each in scope for value in inputs_of(each) if value in unchecked]
        if not own and not inherited:
            continue
        origin = Origin.joining([*own, *inherited])
        for value in node.outputs:
            if value.name in in_source and _is_comparable(value):
                checkpoints[value.name or ""] = origin
            else:
                unchecked[value] = origin
    return checkpoints


def _with_inner_nodes(node: ir.Node) -> list[ir.Node]:
    nodes = [node]
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            nodes += attribute.as_graph().all_nodes()
    return nodes


def _is_comparable(value: ir.Value) -> bool:
    """Return whether ONNX Runtime can give this as an array. It has no type after an operator that ONNX lacks."""
    if value.type is None:
        return True
    if not isinstance(value.type, ir.TensorType):
        return False
    return value.dtype == ir.DataType.BFLOAT16 or value.type.dtype.numpy().isbuiltin == 1


def _run_source(model: ir.Model, names: Collection[str], feed: Feed) -> Feed:
    """Return these tensors of the source."""
    values = [value for node in model.graph for value in node.outputs if value.name in names]
    model.graph.outputs.extend(value for value in values if not value.is_graph_output())
    return CpuModel.exact(model).run(feed)


def _run_cut(model: ir.Model, checkpoints: Mapping[str, Origin], feed: Feed, expected: Feed) -> Feed:
    """Return the repaired graph's checkpoints, with each one's readers given the source's tensor in its place."""
    editor = Editor(model)
    graph = model.graph
    feed = dict(feed)
    for value in [value for node in graph for value in node.outputs if value.name in checkpoints]:
        array = expected[value.name or ""]
        dtype = value.dtype or ir.DataType.from_numpy(array.dtype)
        given = ir.val(editor.fresh(f"{value.name}.source"), dtype, array.shape)
        graph.inputs.append(given)
        feed[given.name or ""] = array
        for reader, index in list(value.uses()):
            reader.replace_input_with(index, given)
        if not value.is_graph_output():
            graph.outputs.append(value)
    try:
        return CpuModel.exact(model).run(feed)
    except MgymError as error:
        raise _wrong(Origin.joining(checkpoints.values()), error.message) from error


def _distance(expected: Array, actual: Array) -> float:
    """Return the relative L2 error. What the source has as inf or NaN is left out, as generated inputs can cause it."""
    wanted, got = expected.astype(np.float64), actual.astype(np.float64)
    # A mask may be -inf on one side and fp32's lowest value on the other. It would also drown every other value.
    compared = np.isfinite(wanted) & ~((wanted < _MASKED) & (got < _MASKED))
    size = max(float(np.linalg.norm(wanted[compared])), float(np.finfo(np.float32).tiny))
    return float(np.linalg.norm(got[compared] - wanted[compared])) / size


def _wrong(origin: Origin, fault: str, hint: str = _EXACT_HINT) -> ToolError:
    return ToolError(
        f"The repair {listing(origin.rules)} of the node '{origin.nodes[0]}' differs from the source: {fault}",
        hint,
    )
