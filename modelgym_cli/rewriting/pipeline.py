"""Takes a source graph to the graph that TensorRT is given.

Every graph is first normalized and repaired. It then takes one of three routes: it is quantized, converted to 16
bits, or left in its own types. Each route measures what it needs on the fp32 graph, applies the speed rewrites, and
only then changes types. The fitted GELU comes last, since its steps must stay in fp32.
"""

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
from modelgym_cli.graph.cloning import clone_model
from modelgym_cli.graph.editing import inputs_of, opset_of
from modelgym_cli.graph.precision.batchnorm import fold_batch_norms
from modelgym_cli.graph.precision.foreign_qdq import legalize_qdq, unsupported_qdq_layers
from modelgym_cli.graph.precision.mixed import convert_floats, matching_nodes
from modelgym_cli.graph.precision.operators import why_unsupported
from modelgym_cli.graph.precision.qdq import FP8, INT8
from modelgym_cli.graph.precision.retype import widen_inside
from modelgym_cli.graph.precision.summary import (
    count_float_types,
    effective_precision,
    source_precision,
    source_quantization,
)
from modelgym_cli.graph.repair.attention_operator import write_out_attention, write_out_fp32_attention
from modelgym_cli.graph.repair.dtypes import narrow_float64, refuse_unsupported_tensors
from modelgym_cli.graph.repair.normalize import has_unknown_operators, normalize, remove_unused
from modelgym_cli.graph.repair.opset import OpsetError, convert_opset
from modelgym_cli.graph.repair.recurrent import separate_casts_from_recurrent_layers
from modelgym_cli.graph.source import Source
from modelgym_cli.graph.speed.pipeline import nodes_on_one_token, optimize, prepare
from modelgym_cli.graph.speed.tanh_forms import Activation, find_activations, write_tanh_forms
from modelgym_cli.rewriting.calibration.observe import observe
from modelgym_cli.rewriting.calibration.ranges import count_macs, measure_ranges
from modelgym_cli.rewriting.calibration.widening import Widener, with_reasons
from modelgym_cli.rewriting.quantization import QuantizationPlan, QuantizationScheme, quantizable_layers, table_scales
from modelgym_cli.rewriting.repairs import Repaired, repair_source
from modelgym_cli.settings.precision import CalibrationMethod, Precision, PrecisionSettings
from modelgym_cli.tensors.engine_io import EngineIo
from modelgym_cli.tensors.feeds import Feed
from modelgym_cli.tensors.profiles import Profile

_log = logging.getLogger(__name__)

_FP32, _FP16, _BF16 = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16
# For each 16-bit precision: the type to compute in, and the type for values that do not fit it.
_FLOAT_TYPES = {
    Precision.FP16: (_FP16, _FP32),
    Precision.BF16: (_BF16, _FP32),
    Precision.BF16_FP16: (_FP16, _BF16),
}
# The first opset in which Q/DQ takes fp16 scales and FP8.
_QDQ_OPSET = 19
# The first opset in which Conv takes bf16.
_BF16_OPSET = 22
_MGYM_BUG_HINT = "This is a fault in mgym. Try --no-optimize, and then --precision none too."


def rewrite(
    source: Source,
    settings: PrecisionSettings,
    *,
    profile: Profile | None = None,
    forms: SdkCapabilities | None = None,
    measured: Measurements | None = None,
    io: EngineIo | None = None,
    repaired: Repaired | None = None,
) -> tuple[PrecisionReport, Measurements]:
    """Rewrite `source.model` in place, and return what was done and what was measured. `Recipe.apply` uses a clone.

    Args:
        source: The model.
        settings: The precision to convert to.
        profile: The shapes that samples are fitted to, and at which MACs are counted.
        forms: What the target SDK runs correctly. The default is what NVIDIA documents.
        measured: An earlier rewrite's measurements, which are used in place of the table and the data.
        io: The engine's tensors, in whose form the samples may also be. The graph keeps its own.
        repaired: What the repairs did, if the graph has had them already.
    """
    return _Pipeline(source, settings, profile, forms or SdkCapabilities(), measured, io).run(repaired)


class _Pipeline:
    """One rewrite of one graph. It gathers the parts of the report as the passes run."""

    def __init__(
        self,
        source: Source,
        settings: PrecisionSettings,
        profile: Profile | None,
        capabilities: SdkCapabilities,
        measured: Measurements | None,
        io: EngineIo | None,
    ) -> None:
        self._source = source
        self._model = source.model
        self._settings = settings
        self._profile = profile
        self._capabilities = capabilities
        self._measured = measured
        self._io = io
        reads_samples = measured is None and settings.calib_data is not None
        self._widener = Widener(source, tf32=settings.tf32) if reads_samples else None
        # The nodes that must stay in fp32, by name, each with the reason.
        self._keep_fp32: dict[str, str] = {}
        self._notes: list[str] = []
        self._kept: list[KeptNode] = []
        self._repaired = Repaired()
        self._rewrites: tuple[SpeedRewrite, ...] = ()
        self._activations: list[Activation] = []
        self._quantization: QuantizationReport | None = None

    def run(self, repaired: Repaired | None) -> tuple[PrecisionReport, Measurements]:
        # Measurements come from an earlier rewrite, which has checked the same repairs.
        self._repaired = repaired or repair_source(
            self._source, self._capabilities.repairs, self._profile, check=self._measured is None
        )
        self._notes += self._repaired.notes
        self._prepare()
        precision = self._settings.precision
        precision_of_file = source_precision(self._model)
        if precision.is_quantized and precision_of_file != "Q/DQ":
            self._quantize(file_is_16_bit=precision_of_file is not None)
        elif precision in _FLOAT_TYPES and precision_of_file is None:
            self._convert_to_16_bits()
        else:
            self._leave_types(precision_of_file)
        if not self._capabilities.fp32_attention:
            write_out_fp32_attention(self._model)
        if not self._capabilities.cast_into_recurrent:
            separate_casts_from_recurrent_layers(self._model)
        remove_unused(self._model)
        report = self._write_tanh_forms(self._report())
        self._check_result()
        for note in report.notes:
            _log.warning("%s", note)
        return report, self._measured or Measurements()

    def _prepare(self) -> None:
        """Do what all three routes need first, and resolve `--keep-fp32` against the nodes that result."""
        model = self._model
        refuse_unsupported_tensors(model)
        self._notes += narrow_float64(model)
        self._notes += legalize_qdq(model)
        write_out_attention(model)
        if self._settings.optimize:
            # This may raise the opset, which makes every node anew, so it comes before anything is measured.
            prepare(model)
        for node, glob in matching_nodes(model, self._settings.keep_fp32, self._repaired.aliases).items():
            self._keep_fp32[node.name or ""] = f"--keep-fp32 {glob}"

    def _convert_to_16_bits(self) -> None:
        model, precision = self._model, self._settings.precision
        fold_batch_norms(model)
        remove_unused(model)
        if self._measured is None:
            self._measured = Measurements(peaks=self._measure_extreme_amax())
        self._rewrite_for_speed(self._measured.peaks)
        if self._needs_bf16_opset():
            _raise_opset_for_bf16(model)
        self._widen(*_FLOAT_TYPES[precision])
        with progress.task(f"Converting the graph to {precision}"):
            self._kept = self._convert_floats(model, *_FLOAT_TYPES[precision])

    def _widen(self, target: ir.DataType, overflow_type: ir.DataType) -> None:
        """Keep in fp32 the nodes that the samples show to need it, or that they showed in an earlier rewrite."""
        assert self._measured is not None
        if self._widener is not None:
            widening = self._widener.widen(
                self._model, lambda trial, widened: self._convert_floats(trial, target, overflow_type, widened)
            )
            self._measured = replace(self._measured, widened=widening.nodes)
            self._notes += widening.notes
        self._keep_fp32 |= with_reasons(self._measured.widened)

    def _convert_floats(
        self, model: ir.Model, target: ir.DataType, overflow_type: ir.DataType, widened: Iterable[str] = ()
    ) -> list[KeptNode]:
        assert self._measured is not None
        return convert_floats(
            model,
            target,
            overflow_type=overflow_type,
            keep=self._keep_fp32 | with_reasons(widened),
            amax=self._measured.peaks,
            capabilities=self._capabilities,
        )

    def _needs_bf16_opset(self) -> bool:
        """Return whether a node that should run in bf16 can do so only at a newer opset."""
        precision = self._settings.precision
        if precision == Precision.FP16:
            return False
        gaining = _nodes_gaining_bf16(self._model, self._capabilities)
        if precision == Precision.BF16 or not gaining:
            return bool(gaining)
        # Under bf16_fp16 few nodes get bf16, if any, and only a trial conversion shows which.
        trial = clone_model(self._model)
        _raise_opset_for_bf16(trial)
        return any(node.type == "bf16" and node.name in gaining for node in self._convert_floats(trial, _FP16, _BF16))

    def _quantize(self, file_is_16_bit: bool) -> None:
        """Calibrate the fp32 graph, convert it to fp16, and then put Q/DQ around its weight layers."""
        model, settings = self._model, self._settings
        reuses_measurements = self._measured is not None
        if not reuses_measurements and not settings.has_ranges:
            raise InputError(
                f"--precision {settings.precision} needs to know the activations' ranges.",
                "Add --calib-data SAMPLES, or --calib-table with a cache from TensorRT or mgym calibrate. "
                "Or --weights-only, which needs neither.",
            )
        if file_is_16_bit:
            # Calibration and the conversion below both start from fp32.
            widen_inside(model)
        if opset_of(model) < _QDQ_OPSET:
            convert_opset(model, _QDQ_OPSET)
            normalize(model)
        layers = quantizable_layers(model)
        if not layers:
            raise InputError("The model has no Conv, Gemm or MatMul weights to quantize.", "Use --precision fp16.")
        storage = INT8 if settings.precision == Precision.INT8 else FP8
        scheme = QuantizationScheme(storage, self._capabilities, settings.weights_only)
        if self._measured is None:
            self._measured = self._calibrate(layers, scheme)
        measured = self._measured

        # The speed rewrites rename tensors, so each layer notes the name under which its range was measured.
        for layer in layers:
            layer.node.meta[CALIBRATION_NAME] = layer.calibration_name
        self._rewrite_for_speed(measured.peaks)
        # They also merge and replace layers, so these are found again.
        layers = find_weight_layers(model)
        self._widen(_FP16, _FP32)

        # Only the first report needs exact MACs, which cost a run of the model. With no feed, they go by weight size.
        macs = count_macs(model, layers, None) if reuses_measurements else self._count_macs(layers)
        with progress.task(f"Converting the graph to {settings.precision}"):
            plan = QuantizationPlan(layers, scheme, measured)
            self._kept = self._convert_floats(model, _FP16, _FP32)
            self._quantization, warnings = plan.apply(model, {node.name: node.reason for node in self._kept}, macs)
        self._notes += warnings

    def _calibrate(self, layers: list[WeightLayer], scheme: QuantizationScheme) -> Measurements:
        """Take the activations' ranges from the table, or measure them on the samples."""
        settings = self._settings
        if settings.calib_table is not None:
            table = read_table(settings.calib_table)
            scales = table_scales(layers, table.scales, settings.calib_table)
            return Measurements(peaks={**table.large_ranges(), **self._measure_extreme_amax()}, scales=scales)
        eligible = [layer for layer in layers if not scheme.skip_reason(layer) and layer.name not in self._keep_fp32]
        if not eligible:
            return Measurements(peaks=self._measure_extreme_amax())
        # FP8 keeps its accuracy over a wide range, so clipping could only cost.
        default_method = CalibrationMethod.MSE if scheme.storage == INT8 else CalibrationMethod.MINMAX
        method = settings.calib_method or default_method
        measured, _ = measure_ranges(
            self._model,
            self._source.signature,
            self._samples(),
            eligible,
            method,
            scheme.storage,
            smooth=True,
            negligible_nodes=nodes_on_one_token,
        )
        return measured

    def _count_macs(self, layers: list[WeightLayer]) -> Mapping[str, int]:
        """Count each layer's MACs at the profile's opt shape, or go by its weight's size if that cannot be run."""
        if self._profile is not None:
            shapes = {name: bounds.opt for name, bounds in self._profile.items()}
            try:
                feed = generate(read_signature(self._model), shapes, np.random.default_rng(0))
                return count_macs(self._model, layers, feed)
            except MgymError as error:
                _log.debug("%s", error.message)
                self._notes.append("The model cannot run on the CPU, so shares of the MACs go by weight size.")
        return count_macs(self._model, layers, None)

    def _leave_types(self, precision_of_file: str | None) -> None:
        """Apply only the speed rewrites, unless fp32 was asked of a 16-bit file."""
        precision = self._settings.precision
        if precision == Precision.FP32 and precision_of_file in ("fp16", "bf16"):
            widen_inside(self._model)
            self._notes.append(f"The file is {precision_of_file}. It now computes in fp32, with the weights it has.")
        elif precision != Precision.NONE and precision_of_file:
            self._notes.append(f"The file already has {precision_of_file} nodes, so its types are left as they are.")
        for flag in _ignored_flags(self._settings, file_is_reduced_precision=precision_of_file is not None):
            self._notes.append(f"{flag} has no effect, since no node is converted.")
        for form, names in unsupported_qdq_layers(self._model, self._capabilities).items():
            self._notes.append(
                f"This SDK is known to fail or give wrong results for {form}, which the file has in "
                f"{listing(names[:3])}. Run mgym verify, or let mgym quantize the float model."
            )
        self._rewrite_for_speed(extreme_amax={})
        self._quantization = source_quantization(self._model)

    def _samples(self) -> Iterator[Feed]:
        settings = self._settings
        assert settings.calib_data is not None
        assert self._widener is not None
        reader = self._source.reader(settings.data_options, self._profile, io=self._io)
        # The samples must have the graph's present types, since float64 has been narrowed.
        feeds = replace(reader, signature=read_signature(self._model)).read(settings.calib_data)
        return self._widener.sampling(feeds)

    def _measure_extreme_amax(self) -> Mapping[str, float]:
        """Return the amax of each tensor that comes near a 16-bit type's limits on the samples, if there are any."""
        if self._settings.calib_data is None:
            return {}
        return observe(self._model, self._source.signature, self._samples()).extreme_amax()

    def _rewrite_for_speed(self, extreme_amax: Mapping[str, float]) -> None:
        if not self._settings.optimize:
            return
        # Nodes that may need fp32 stay as the file has them, so that what was measured still applies.
        protected = set(self._keep_fp32)
        for node in self._model.graph:
            if any(value.name in extreme_amax for value in [*inputs_of(node), *node.outputs]):
                protected.add(node.name or "")
        with progress.task("Rewriting the graph for speed"):
            self._rewrites = optimize(self._model, protected, self._settings.precision.is_quantized)
        asked = self._settings.fitted_gelu
        if self._capabilities.fitted_gelu if asked is None else asked:
            self._activations = find_activations(self._model.graph)

    def _write_tanh_forms(self, report: PrecisionReport) -> PrecisionReport:
        """Write the fitted GELU, and add it to the report, which goes on counting each as the 16-bit nodes it was."""
        settings = self._settings
        is_16_bit = settings.precision != Precision.NONE and not report.nodes.keys().isdisjoint({"fp16", "bf16"})
        if settings.fitted_gelu and not (settings.optimize and is_16_bit):
            note = "--fitted-gelu has no effect: it needs the speed rewrites, and a precision that gives 16-bit nodes."
            return replace(report, notes=(*report.notes, note))
        if not is_16_bit or not self._activations:
            return report
        rewrites = write_tanh_forms(self._model, self._activations)
        remove_unused(self._model)
        return replace(report, rewrites=(*report.rewrites, *rewrites))

    def _check_result(self) -> None:
        model = self._model
        if [value.name for value in model.graph.outputs] != [spec.name for spec in self._source.signature.outputs]:
            raise ToolError("mgym's rewritten graph has other outputs than the model.", _MGYM_BUG_HINT)
        if not has_unknown_operators(model) and (problem := checker_error(model)):
            raise ToolError(f"mgym's rewritten graph fails the ONNX checker: {problem}", _MGYM_BUG_HINT)

    def _report(self) -> PrecisionReport:
        return PrecisionReport(
            effective=effective_precision(self._model),
            nodes=dict(count_float_types(self._model)),
            kept=tuple(self._kept),
            notes=tuple(self._notes),
            quantization=self._quantization,
            rewrites=self._rewrites,
            repairs=self._repaired.reports,
            attention=len(find_attention(self._model.graph)),
        )


def _ignored_flags(settings: PrecisionSettings, file_is_reduced_precision: bool) -> list[str]:
    """Return the flags that were given and that act only on a conversion."""
    flags = []
    # Where every node is fp32 or becomes so, --keep-fp32 has what it asks for.
    if settings.keep_fp32 and file_is_reduced_precision and settings.precision != Precision.FP32:
        flags.append("--keep-fp32")
    if settings.calib_data is not None:
        flags.append("--calib-data")
    if settings.calib_table is not None:
        flags.append("--calib-table")
    if settings.weights_only:
        flags.append("--weights-only")
    return flags


def _nodes_gaining_bf16(model: ir.Model, capabilities: SdkCapabilities) -> set[str | None]:
    """Return the names of the nodes that lack only a newer opset to run in bf16."""
    opset = opset_of(model)
    if opset >= _BF16_OPSET:
        return set()
    lacking = [node for node in model.graph.all_nodes() if why_unsupported(node, _BF16, opset, capabilities)]
    return {node.name for node in lacking if not why_unsupported(node, _BF16, _BF16_OPSET, capabilities)}


def _raise_opset_for_bf16(model: ir.Model) -> None:
    # Where this fails, the report names the nodes that stay in fp32 for want of it.
    with suppress(OpsetError):
        convert_opset(model, _BF16_OPSET)
        normalize(model)
