"""Runs the speed passes in an order in which each prepares the next."""

from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress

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
from modelgym_cli.graph.speed.context import RewriteContext
from modelgym_cli.graph.speed.flat_rows import flatten_rows
from modelgym_cli.graph.speed.gelu import GELU_OPSET, find_gelus, fuse_gelus
from modelgym_cli.graph.speed.layer_norms import fuse_layer_norms
from modelgym_cli.graph.speed.layout import simplify_layout
from modelgym_cli.graph.speed.nan_guards import drop_nan_guards
from modelgym_cli.graph.speed.narrow_masks import narrow_masks
from modelgym_cli.graph.speed.norm_biases import hide_biases
from modelgym_cli.graph.speed.one_token import find_picks, pick_token_early
from modelgym_cli.graph.speed.patches import multiply_patches
from modelgym_cli.graph.speed.projections import merge_projections
from modelgym_cli.graph.speed.scales import fold_scales
from modelgym_cli.graph.speed.shape_reads import read_sizes_early
from modelgym_cli.graph.speed.stems import fold_stem_pixels

Passes = tuple[tuple[str, Callable[[RewriteContext], None]], ...]

ANY_MODEL: Passes = (("channel-scales", fold_channel_scales), ("folded-stem", fold_stem_pixels))
# Only transformers were measured to gain from these.
TRANSFORMERS: Passes = (
    ("shape-reads", read_sizes_early),
    ("patch-embedding", multiply_patches),
    ("layout", simplify_layout),
    ("narrow-masks", narrow_masks),
    ("nan-guards", drop_nan_guards),
    ("gelu", fuse_gelus),
    ("layer-norm", fuse_layer_norms),
    ("one-token", pick_token_early),
    ("flat-rows", flatten_rows),
    ("layout", simplify_layout),
    ("biases", fold_biases),
    ("attention-scale", fold_scales),
    ("merged-qkv", merge_projections),
    ("qkv-bias", hide_biases),
    ("aligned-widths", align_widths),
)
# These change the ranges and the kinds of product that a calibration describes.
FLOAT_ONLY = (fold_channel_scales, fold_stem_pixels, multiply_patches, hide_biases)


def prepare(model: ir.Model) -> None:
    """Comes before anything is measured, since changing the opset makes every node anew."""
    has_gelus = any(find_gelus(model.graph)) and find_attention(model.graph)
    if has_gelus and opset_of(model) < GELU_OPSET and not has_unknown_operators(model):
        with suppress(OpsetError):
            convert_opset(model, GELU_OPSET)
            normalize(model)


def nodes_on_one_token(model: ir.Model) -> set[str]:
    """Those that `optimize` would leave almost no work. The model is not changed."""
    if not find_attention(model.graph):
        return set()
    copy = model.clone()
    for run in (read_sizes_early, simplify_layout):
        run(RewriteContext(copy, ()))
        remove_unused(copy)
    return {node.name or "" for _, _, feeding in find_picks(RewriteContext(copy, ())) for node in feeding}


def optimize(model: ir.Model, protected: Collection[str], is_quantized: bool) -> tuple[SpeedRewrite, ...]:
    """`protected` names the nodes to leave as they are."""
    passes = ANY_MODEL
    if find_attention(model.graph):
        passes += TRANSFORMERS
        fold_weight_transposes(model)
    applied: Counter[str] = Counter()
    declined: dict[str, Counter[str]] = {}
    for name, run in passes:
        if is_quantized and run in FLOAT_ONLY:
            continue
        context = RewriteContext(model, protected)
        run(context)
        remove_unused(model)
        applied[name] += context.applied
        declined[name] = context.declined
    return tuple(
        SpeedRewrite(name, count, dict(declined[name])) for name, count in applied.items() if count or declined[name]
    )
