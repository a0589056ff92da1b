"""Takes a source graph to the graph that TensorRT is given. `build` and `verify` both go through here."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from modelgym_cli import progress
from modelgym_cli.data.synthetic import generate
from modelgym_cli.errors import InputError, MgymError, ToolError, listing
from modelgym_cli.formats.rewrite_report import (
    KeptNode,
    Measurements,
    PrecisionReport,
    QuantizationReport,
    SdkCapabilities,
    SpeedRewrite,
)
from modelgym_cli.formats.tables.reading import read_table
from modelgym_cli.graph.analysis.attention import find_attention
from modelgym_cli.graph.analysis.signature import read_signature
from modelgym_cli.graph.analysis.weight_layers import CALIBRATION_NAME, WeightLayer, find_weight_layers
from modelgym_cli.graph.checking import checker_error
from modelgym_cli.graph.editing import all_values, inputs_of, opset_of
from modelgym_cli.graph.precision.batchnorm import fold_batch_norms
from modelgym_cli.graph.precision.cast import float_slots
from modelgym_cli.graph.precision.foreign_qdq import legalize_qdq, unsupported_qdq_layers
from modelgym_cli.graph.precision.mixed import convert_floats, matching_nodes
from modelgym_cli.graph.precision.qdq import FP8, INT8
from modelgym_cli.graph.precision.retype import to_fp32, widen_inside
from modelgym_cli.graph.precision.summary import (
    count_float_types,
    effective_precision,
    source_precision,
    source_quantization,
)
from modelgym_cli.graph.repair.normalize import has_unknown_operators, normalize, remove_unused
from modelgym_cli.graph.repair.opset import OpsetError, convert_opset
from modelgym_cli.graph.source import Source
from modelgym_cli.graph.speed.pipeline import optimize, prepare
from modelgym_cli.rewriting.calibration.observe import observe
from modelgym_cli.rewriting.calibration.ranges import count_macs, measure_ranges
from modelgym_cli.rewriting.quantization import QuantizationPlan, QuantizationScheme, quantizable_layers, table_scales
from modelgym_cli.settings.precision import CalibrationMethod, Precision, PrecisionSettings
from modelgym_cli.tensors.feeds import Feed
from modelgym_cli.tensors.profiles import Profile

_log = logging.getLogger(__name__)

_FP32, _FP16, _BF16 = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16
# The type to compute in, and the one for values that do not fit it.
_TARGETS = {Precision.FP16: (_FP16, _FP32), Precision.BF16: (_BF16, _FP32), Precision.BF16_FP16: (_FP16, _BF16)}
# The first opsets in which Q/DQ takes fp16 scales and FP8, and in which Conv takes bf16.
_QDQ_OPSET, _BF16_OPSET = 19, 22
_OUR_FAULT = "This is a fault in mgym. Try --no-optimize, and then --precision none too."


def rewrite(
    source: Source,
    settings: PrecisionSettings,
    *,
    profile: Profile | None = None,
    forms: SdkCapabilities | None = None,
    measured: Measurements | None = None,
) -> tuple[PrecisionReport, Measurements]:
    """Rewrite `source.model` in place.

    `forms` is what the target SDK runs correctly. `measured` repeats an earlier rewrite in place of
    reading its table and data again.
    """
    return _Rewrite(source, settings, profile, forms or SdkCapabilities(), measured).run()


class _Rewrite:
    def __init__(
        self,
        source: Source,
        settings: PrecisionSettings,
        profile: Profile | None,
        forms: SdkCapabilities,
        measured: Measurements | None,
    ) -> None:
        self._source, self._model = source, source.model
        self._settings, self._profile, self._forms, self._measured = settings, profile, forms, measured
        self._notes: list[str] = []
        self._kept: list[KeptNode] = []
        self._rewrites: tuple[SpeedRewrite, ...] = ()

    def run(self) -> tuple[PrecisionReport, Measurements]:
        model, precision = self._model, self._settings.precision
        normalize(model)
        self._notes += _narrow_unsupported_types(model) + legalize_qdq(model)
        if self._settings.optimize:
            prepare(model)
        globs = matching_nodes(model, self._settings.keep_fp32)
        keep = {node.name or "": f"--keep-fp32 {glob}" for node, glob in globs.items()}
        own = source_precision(model)
        quantization = None
        if precision.is_quantized and own != "Q/DQ":
            quantization = self._quantize(keep, own)
        elif precision in _TARGETS and own is None:
            self._convert(keep)
        else:
            self._leave_types(own)
            self._optimize(keep, {})
            quantization = source_quantization(model)
        remove_unused(model)
        if [value.name for value in model.graph.outputs] != [spec.name for spec in self._source.signature.outputs]:
            raise ToolError("mgym's rewritten graph has other outputs than the model.", _OUR_FAULT)
        if not has_unknown_operators(model) and (fault := checker_error(model)):
            raise ToolError(f"mgym's rewritten graph fails the ONNX checker: {fault}", _OUR_FAULT)
        for note in self._notes:
            _log.warning("%s", note)
        effective, counts = effective_precision(model), count_float_types(model)
        kept, notes, attention = tuple(self._kept), tuple(self._notes), len(find_attention(model.graph))
        report = PrecisionReport(effective, dict(counts), kept, notes, quantization, self._rewrites, attention)
        return report, self._measured or Measurements()

    def _samples(self) -> Iterator[Feed]:
        settings = self._settings
        assert settings.calib_data is not None
        reader = self._source.reader(settings.data_options, self._profile)
        # In the graph's types of now, since float64 has been narrowed.
        return replace(reader, signature=read_signature(self._model)).read(settings.calib_data)

    def _measure_peaks(self) -> Mapping[str, float]:
        if self._settings.calib_data is None:
            return {}
        return observe(self._model, self._source.signature, self._samples()).extreme_amax()

    def _optimize(self, keep: Iterable[str], peaks: Mapping[str, float]) -> None:
        """Nodes that may need fp32 stay as the file has them, so that what was measured still applies."""
        if not self._settings.optimize:
            return
        near_limits = [
            node.name or ""
            for node in self._model.graph
            if any(value.name in peaks for value in [*inputs_of(node), *node.outputs])
        ]
        with progress.task("Rewriting the graph for speed"):
            self._rewrites = optimize(self._model, {*keep, *near_limits}, self._settings.precision.is_quantized)

    def _convert(self, keep: Mapping[str, str]) -> None:
        model, precision = self._model, self._settings.precision
        target, overflow_type = _TARGETS[precision]
        fold_batch_norms(model)
        remove_unused(model)
        self._measured = self._measured or Measurements(self._measure_peaks())
        peaks = self._measured.peaks
        self._optimize(keep, peaks)
        with progress.task(f"Converting the graph to {precision}"):
            if target == _BF16 or (overflow_type == _BF16 and peaks):
                _raise_opset_for_bf16(model)
                if not self._forms.bf16_conv_transpose:
                    lacking = [node.name or "" for node in model.graph.all_nodes() if node.op_type == "ConvTranspose"]
                    keep = {**dict.fromkeys(lacking, "this SDK has no bf16 ConvTranspose"), **keep}
            self._kept = convert_floats(model, target, overflow_type=overflow_type, keep=keep, peaks=peaks)

    def _quantize(self, keep: Mapping[str, str], own: str | None) -> QuantizationReport:
        model, settings = self._model, self._settings
        scheme = QuantizationScheme(
            INT8 if settings.precision == Precision.INT8 else FP8, self._forms, settings.weights_only
        )
        if self._measured is None and not settings.has_ranges:
            raise InputError(
                f"--precision {settings.precision} needs to know the activations' ranges.",
                "Add --calib-table FILE or --calib-data SAMPLES. Or --weights-only, which needs neither.",
            )
        if own:
            widen_inside(model)
        if opset_of(model) < _QDQ_OPSET:
            convert_opset(model, _QDQ_OPSET)
            normalize(model)
        products = quantizable_layers(model)
        if not products:
            raise InputError("The model has no Conv, Gemm or MatMul weights to quantize.", "Use --precision fp16.")
        is_repeat = self._measured is not None
        self._measured = measured = self._measured or self._measure(products, scheme, keep)
        for product in products:
            product.node.meta[CALIBRATION_NAME] = product.tensor
        self._optimize(keep, measured.peaks)
        products = find_weight_layers(model)
        # A repeated rewrite has no use for the shares, which cost a run of the model.
        work = count_macs(model, products, None) if is_repeat else self._work(products)
        with progress.task(f"Converting the graph to {settings.precision}"):
            plan = QuantizationPlan(products, scheme, measured)
            self._kept = convert_floats(model, _FP16, keep=keep, peaks=measured.peaks)
            report, warnings = plan.apply(model, {node.name: node.reason for node in self._kept}, work)
        self._notes += warnings
        return report

    def _measure(
        self, products: list[WeightLayer], scheme: QuantizationScheme, keep: Mapping[str, str]
    ) -> Measurements:
        settings = self._settings
        if settings.calib_table is not None:
            table = read_table(settings.calib_table)
            scales = table_scales(products, table.scales, settings.calib_table)
            return Measurements({**table.large_ranges(), **self._measure_peaks()}, scales)
        eligible = [product for product in products if not scheme.skip_reason(product) and product.name not in keep]
        if not eligible:
            return Measurements(self._measure_peaks())
        # FP8 keeps its accuracy over a wide range, so clipping could only cost.
        method = settings.calib_method or (
            CalibrationMethod.MSE if scheme.storage == INT8 else CalibrationMethod.MINMAX
        )
        signature = self._source.signature
        return measure_ranges(self._model, signature, self._samples(), eligible, method, scheme.storage, smooth=True)[0]

    def _work(self, products: list[WeightLayer]) -> Mapping[str, int]:
        if self._profile is not None:
            signature = read_signature(self._model)
            shapes = {name: bounds.opt for name, bounds in self._profile.items()}
            try:
                return count_macs(self._model, products, generate(signature, shapes, np.random.default_rng(0)))
            except MgymError as error:
                _log.debug("%s", error.message)
                self._notes.append("The model cannot run on the CPU, so shares of the work go by weight size.")
        return count_macs(self._model, products, None)

    def _leave_types(self, own: str | None) -> None:
        settings = self._settings
        if settings.precision == Precision.FP32 and own in ("fp16", "bf16"):
            widen_inside(self._model)
            self._notes.append(f"The file is {own}. It now computes in fp32, with the weights it has.")
        elif settings.precision != Precision.NONE and own:
            self._notes.append(f"The file already has {own} nodes, so its types are left as they are.")
        flags = {
            "--keep-fp32": settings.keep_fp32 and own and settings.precision != Precision.FP32,
            "--calib-data": settings.calib_data is not None,
            "--calib-table": settings.calib_table is not None,
            "--weights-only": settings.weights_only,
        }
        self._notes += [f"{flag} has no effect, since no node is converted." for flag, given in flags.items() if given]
        for form, names in unsupported_qdq_layers(self._model, self._forms).items():
            self._notes.append(
                f"This SDK is known to fail or give wrong results for {form}, which the file has in "
                f"{listing(names[:3])}. Run mgym verify, or let mgym quantize the float model."
            )


def _raise_opset_for_bf16(model: ir.Model) -> None:
    opset = opset_of(model)
    if opset < _BF16_OPSET and any(
        float_slots(node, _BF16_OPSET, _BF16) and not float_slots(node, opset, _BF16)
        for node in model.graph.all_nodes()
    ):
        # Where that fails, the report names the nodes that stay in fp32 for want of it.
        with suppress(OpsetError):
            convert_opset(model, _BF16_OPSET)
            normalize(model)


def _narrow_unsupported_types(model: ir.Model) -> list[str]:
    for value in all_values(model):
        if value.dtype in (ir.DataType.STRING, ir.DataType.COMPLEX64, ir.DataType.COMPLEX128):
            raise InputError(
                f"The tensor '{value.name}' is of type {value.dtype.name.lower()}, which TensorRT lacks.",
                "Move that step (a tokenizer, say) out of the model and export it again.",
            )
    for value in [*model.graph.inputs, *model.graph.outputs]:
        if value.dtype in (ir.DataType.INT16, ir.DataType.UINT16, ir.DataType.UINT32, ir.DataType.UINT64):
            raise InputError(
                f"The tensor '{value.name}' is of type {value.dtype.name.lower()}, which TensorRT lacks.",
                "Make it int32 or int64 in the model.",
            )
        if value.is_graph_input() and value.is_graph_output():
            raise InputError(
                f"'{value.name}' is both an input and an output, and an engine cannot have two tensors of one name.",
                "Drop that output, or pass it through an Identity node with a name of its own.",
            )
    changed = to_fp32(model, {ir.DataType.DOUBLE})
    if not changed:
        return []
    edges = [value.name for value in changed if value in model.graph.inputs or value in model.graph.outputs]
    also = f", among them the engine's {listing(edges)}" if edges else ""
    return [f"TensorRT has no float64, so {len(changed)} such tensors are now float32{also}."]
