"""Prepares a weakly typed build, in which the graph stays as it is and TensorRT 10 chooses the types."""

from dataclasses import replace

from modelgym_cli.errors import InputError
from modelgym_cli.formats.rewrite_report import KeptNode, PrecisionReport
from modelgym_cli.formats.tables.reading import read_table
from modelgym_cli.formats.tables.table import Table
from modelgym_cli.graph.analysis.weight_layers import find_weight_layers
from modelgym_cli.graph.precision.mixed import matching_nodes
from modelgym_cli.graph.source import Source
from modelgym_cli.rewriting.calibration.ranges import measure_table
from modelgym_cli.rewriting.pipeline import rewrite
from modelgym_cli.rewriting.quantization import quantizable_layers, table_scales
from modelgym_cli.settings.precision import CalibrationMethod, Precision, PrecisionSettings
from modelgym_cli.tensors.profiles import Profile
from modelgym_cli.trt.builder.weak_typing import WeakTyping

_STRONG = "Drop --weakly-typed, and mgym puts that into the graph itself."


def prepare_weak(source: Source, settings: PrecisionSettings, profile: Profile) -> tuple[WeakTyping, PrecisionReport]:
    report, _ = rewrite(source, PrecisionSettings(Precision.NONE, optimize=False))
    precision, has_qdq = settings.precision, report.quantization is not None
    calibrates = precision == Precision.INT8 and not has_qdq
    if settings.weights_only or (precision == Precision.FP8 and not has_qdq):
        raise InputError("A weakly typed build has no --weights-only, and FP8 only for a file with Q/DQ.", _STRONG)
    if settings.has_ranges and not calibrates:
        raise InputError("A weakly typed build uses a table or data only for int8, on a file without Q/DQ.", _STRONG)
    table = _table(source, settings, profile) if calibrates else None
    globs = matching_nodes(source.model, settings.keep_fp32)
    kept = tuple(KeptNode(node.name or "", node.op_type, "fp32", f"--keep-fp32 {glob}") for node, glob in globs.items())
    if has_qdq:
        precision = Precision(report.effective)
    least = {Precision.NONE: report.effective, Precision.FP32: report.effective, Precision.BF16_FP16: "bf16"}
    note = "Weakly typed: TensorRT chooses each layer's type, so the node counts describe only the file."
    report = replace(report, effective=least.get(precision, precision.value), kept=kept, notes=(*report.notes, note))
    return WeakTyping(precision, table, {node.name for node in kept}), report


def _table(source: Source, settings: PrecisionSettings, profile: Profile) -> Table:
    if settings.calib_table is not None:
        table = read_table(settings.calib_table)
        # For its refusal: TensorRT would build a float engine from a table that matches nothing.
        table_scales(find_weight_layers(source.model), table.scales, settings.calib_table)
        return table
    if settings.calib_data is None:
        raise InputError(
            "--precision int8 needs to know the activations' ranges.", "Add --calib-table or --calib-data."
        )
    products = quantizable_layers(source.model)
    samples = source.reader(settings.data_options, profile).read(settings.calib_data)
    return measure_table(
        source.model,
        source.signature,
        samples,
        products,
        settings.calib_method or CalibrationMethod.MSE,
        skip_sensitive=False,
    )[0]
