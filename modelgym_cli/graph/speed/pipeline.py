"""Runs the speed passes, in an order in which each prepares the next."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

import onnx_ir as ir

from modelgym_cli.formats.rewrite_report import SpeedRewrite
from modelgym_cli.graph.analysis.attention import find_attention
from modelgym_cli.graph.analysis.weight_layers import fold_weight_transposes
from modelgym_cli.graph.editing import opset_of
from modelgym_cli.graph.repair.normalize import has_unknown_operators, normalize, remove_unused
from modelgym_cli.graph.repair.opset import OpsetError, convert_opset
from modelgym_cli.graph.speed.alignment import align_widths
from modelgym_cli.graph.speed.biases import fold_biases
from modelgym_cli.graph.speed.channel_scales import fold_channel_scales
from modelgym_cli.graph.speed.context import ALLOW_ZERO_OPSET, RewriteContext
from modelgym_cli.graph.speed.flat_rows import flatten_rows
from modelgym_cli.graph.speed.gelu import GELU_OPSET, find_gelus, fuse_gelus
from modelgym_cli.graph.speed.layer_norms import fuse_layer_norms
from modelgym_cli.graph.speed.layout import simplify_layout
from modelgym_cli.graph.speed.nan_guards import drop_nan_guards
from modelgym_cli.graph.speed.narrow_masks import narrow_masks
from modelgym_cli.graph.speed.norm_biases import hide_qkv_biases
from modelgym_cli.graph.speed.one_token import find_token_picks, pick_token_early
from modelgym_cli.graph.speed.patches import embed_patches_with_gemm
from modelgym_cli.graph.speed.projections import merge_projections
from modelgym_cli.graph.speed.scales import fold_attention_scales
from modelgym_cli.graph.speed.shape_reads import read_sizes_early
from modelgym_cli.graph.speed.stems import fold_stem_pixels


@dataclass(frozen=True, kw_only=True)
class SpeedPass:
    """One step of the pipeline."""

    name: str
    """What reports and docs/rewrites.md call it."""
    run: Callable[[RewriteContext], None]
    float_only: bool = False
    """Whether it changes the ranges or the kinds of layer that a calibration describes."""


ANY_MODEL = (
    SpeedPass(name="channel-scales", run=fold_channel_scales, float_only=True),
    SpeedPass(name="folded-stem", run=fold_stem_pixels, float_only=True),
)
# Only transformers were measured to gain from these.
TRANSFORMERS = (
    SpeedPass(name="shape-reads", run=read_sizes_early),
    SpeedPass(name="patch-embedding", run=embed_patches_with_gemm, float_only=True),
    SpeedPass(name="layout", run=simplify_layout),
    SpeedPass(name="narrow-masks", run=narrow_masks),
    SpeedPass(name="nan-guards", run=drop_nan_guards),
    SpeedPass(name="gelu", run=fuse_gelus),
    SpeedPass(name="layer-norm", run=fuse_layer_norms),
    SpeedPass(name="one-token", run=pick_token_early),
    SpeedPass(name="flat-rows", run=flatten_rows),
    # Again, for the reshapes that flat-rows adds.
    SpeedPass(name="layout", run=simplify_layout),
    SpeedPass(name="biases", run=fold_biases),
    SpeedPass(name="attention-scale", run=fold_attention_scales),
    SpeedPass(name="merged-qkv", run=merge_projections),
    SpeedPass(name="qkv-bias", run=hide_qkv_biases, float_only=True),
    SpeedPass(name="aligned-widths", run=align_widths),
)


def prepare(model: ir.Model) -> None:
    """Raise a transformer's opset, where that lets its GELUs be fused or its rows be flattened.

    Call this before anything is measured, since changing the opset makes every node anew.
    """
    if opset_of(model) >= GELU_OPSET or has_unknown_operators(model) or not find_attention(model.graph):
        return
    wanted = [GELU_OPSET, ALLOW_ZERO_OPSET] if any(find_gelus(model.graph)) else [ALLOW_ZERO_OPSET]
    for opset in wanted:
        if opset_of(model) < opset:
            # If this fails, the pass that needs it declines and says so.
            with suppress(OpsetError):
                convert_opset(model, opset)
                normalize(model)


def optimize(model: ir.Model, protected: Collection[str], is_quantized: bool) -> tuple[SpeedRewrite, ...]:
    """Run the passes on the model in place, and return a report on each one that found its pattern.

    `protected` names the nodes to leave as they are. `is_quantized` leaves out the float-only passes.
    """
    passes: list[SpeedPass] = [*ANY_MODEL]
    if find_attention(model.graph):
        passes += TRANSFORMERS
        fold_weight_transposes(model)
    applied: Counter[str] = Counter()
    declined: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for speed_pass in passes:
        if is_quantized and speed_pass.float_only:
            continue
        context = RewriteContext(model, protected)
        speed_pass.run(context)
        remove_unused(model)
        applied[speed_pass.name] += context.applied
        declined[speed_pass.name] += context.declined
    reports = [SpeedRewrite(name, count, dict(declined[name])) for name, count in applied.items()]
    return tuple(report for report in reports if report.applied or report.declined)


def nodes_on_one_token(model: ir.Model) -> set[str]:
    """Return the names of the nodes that `optimize` would leave almost no MACs. The model is not changed."""
    if not find_attention(model.graph):
        return set()
    copy = model.clone()
    for run in (read_sizes_early, simplify_layout):
        run(RewriteContext(copy))
        remove_unused(copy)
    names: set[str] = set()
    for pick in find_token_picks(RewriteContext(copy)):
        names.update(node.name or "" for node in pick.nodes)
    return names
