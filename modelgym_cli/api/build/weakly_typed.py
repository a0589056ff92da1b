"""Prepares a weakly typed build, in which the graph keeps its types and TensorRT 10 chooses each layer's."""

from dataclasses import replace

from modelgym_cli.errors import InputError
from modelgym_cli.formats.rewrite_report import KeptNode
from modelgym_cli.formats.tables.reading import read_table
from modelgym_cli.formats.tables.table import Table
from modelgym_cli.graph.analysis.weight_layers import find_weight_layers
from modelgym_cli.graph.precision.mixed import matching_nodes
from modelgym_cli.graph.source import Source
from modelgym_cli.rewriting.quantization import calibrate_table, quantizable_layers, table_scales
from modelgym_cli.rewriting.recipe import Recipe, RewrittenGraph
from modelgym_cli.settings.precision import CalibrationMethod, Precision, PrecisionSettings
from modelgym_cli.trt.builder.weak_typing import WeakTyping

_STRONG_TYPING_HINT = "Drop --weakly-typed, and mgym puts that into the graph itself."
_WEAK_TYPING_NOTE = "Weakly typed: TensorRT chooses each layer's type, so the node counts describe only the file."


def prepare_weakly_typed(source: Source, recipe: Recipe) -> tuple[RewrittenGraph, WeakTyping]:
    """Return the graph with its types unchanged, and what TensorRT needs to choose narrower ones."""
    settings = recipe.settings
    # This recipe only normalizes and repairs the graph.
    graph = replace(recipe, settings=PrecisionSettings(Precision.NONE, optimize=False), row_length=None).apply(source)
    has_qdq = graph.report.quantization is not None
    needs_table = settings.precision == Precision.INT8 and not has_qdq
    if settings.weights_only or (settings.precision == Precision.FP8 and not has_qdq):
        raise InputError(
            "A weakly typed build has no --weights-only, and FP8 only for a file with Q/DQ.", _STRONG_TYPING_HINT
        )
    if settings.has_ranges and not needs_table:
        raise InputError(
            "A weakly typed build uses a table or data only for int8, on a file without Q/DQ.", _STRONG_TYPING_HINT
        )
    table = _calibration_table(replace(source, model=graph.model), recipe) if needs_table else None

    kept = tuple(
        KeptNode(node.name or "", node.op_type, "fp32", f"--keep-fp32 {glob}")
        for node, glob in matching_nodes(graph.model, settings.keep_fp32, graph.repaired.aliases).items()
    )
    precision = Precision(graph.report.effective) if has_qdq else settings.precision
    report = replace(
        graph.report,
        effective=_narrowest_type(precision, graph.report.effective),
        kept=kept,
        notes=(*graph.report.notes, _WEAK_TYPING_NOTE),
    )
    weak_typing = WeakTyping(precision=precision, table=table, fp32_nodes={node.name for node in kept})
    return replace(graph, report=report), weak_typing


def _narrowest_type(precision: Precision, type_of_file: str) -> str:
    """Return the least accurate type that TensorRT may choose."""
    if precision in (Precision.NONE, Precision.FP32):
        return type_of_file
    if precision == Precision.BF16_FP16:
        return "bf16"
    return str(precision)


def _calibration_table(source: Source, recipe: Recipe) -> Table:
    """Read the user's table, or measure one on their data."""
    settings = recipe.settings
    if settings.calib_table is not None:
        table = read_table(settings.calib_table)
        # This refuses a table that matches nothing, from which TensorRT would build a float engine.
        table_scales(find_weight_layers(source.model), table.scales, settings.calib_table)
        return table
    if settings.calib_data is None:
        raise InputError(
            "--precision int8 needs to know the activations' ranges.", "Add --calib-table or --calib-data."
        )
    layers = quantizable_layers(source.model)
    samples = source.reader(settings.data_options, recipe.profile).read(settings.calib_data)
    method = settings.calib_method or CalibrationMethod.MSE
    return calibrate_table(source.model, source.signature, samples, layers, method, skip_sensitive=False).table
