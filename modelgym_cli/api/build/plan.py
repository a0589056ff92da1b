"""Rewrites a model and compiles it, which gives a plan in memory and its manifest."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from modelgym_cli.api.build.packed import PackedBuild
from modelgym_cli.api.build.refusals.branches import offering_to_freeze
from modelgym_cli.api.build.refusals.inquiry import explaining
from modelgym_cli.api.build.weakly_typed import prepare_weakly_typed
from modelgym_cli.api.compile import compile_model
from modelgym_cli.compat.python import Self
from modelgym_cli.errors import InputError
from modelgym_cli.formats.export_metadata import ExportMetadata
from modelgym_cli.formats.manifest import Manifest, describe_plan
from modelgym_cli.graph.analysis.signature import read_signature
from modelgym_cli.graph.io.saving import save_model
from modelgym_cli.graph.source import Source
from modelgym_cli.rewriting.io import refuse_measured_overflow, resolve_io
from modelgym_cli.rewriting.recipe import Recipe, RewrittenGraph
from modelgym_cli.settings.build import BuildSpec
from modelgym_cli.settings.shapes import AUTO_PIN
from modelgym_cli.tensors.engine_io import FP16_IO_PLAN_NAME
from modelgym_cli.tensors.ladder import LADDER_PLAN_NAME
from modelgym_cli.tensors.multiples import plan_words
from modelgym_cli.tensors.profiles import Profile
from modelgym_cli.tensors.resolving import resolve_profiles
from modelgym_cli.tensors.signature import Signature
from modelgym_cli.trt.builder.compiler import Compiler
from modelgym_cli.trt.sdk import Sdk, load_sdk

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Preparation:
    """What a build works out from its settings before it rewrites the model."""

    sdk: Sdk
    recipe: Recipe
    profiles: Sequence[Profile]
    """The profiles for the source's inputs, before packing or uint8 images change those."""
    packing: PackedBuild | None

    @classmethod
    def of(cls, spec: BuildSpec, source: Source) -> Self:
        """Resolve the settings for this model and the installed SDK."""
        profiles = resolve_profiles(source.signature, source.without_removed(spec.shapes))
        sdk = load_sdk(spec.sdk)
        precision = spec.precision
        if spec.builder.dla_core is not None:
            # The speed rewrites suit a GPU, and would move layers off the DLA.
            precision = replace(precision, optimize=False)
        io = resolve_io(spec.io, source, precision.data_options, profiles[0])
        # Calibration samples are fitted to the first profile, which has the ranges. The others are pinned shapes.
        recipe = Recipe(settings=precision, profile=profiles[0], capabilities=sdk.capabilities, io=io)
        packing = PackedBuild.of(spec, io.engine_signature(source.signature), profiles) if spec.shapes.pack else None
        if packing:
            recipe = replace(recipe, row_length=packing.row_length)
        return cls(sdk=sdk, recipe=recipe, profiles=profiles, packing=packing)

    def engine_profiles(self, rewritten: Signature) -> list[Profile]:
        """Return the profiles for the graph that the recipe gives."""
        if self.packing:
            return self.packing.plan_profiles(rewritten)
        return list(self.recipe.io.engine_profiles(self.profiles))


def build_plan(
    spec: BuildSpec, source: Source, *, source_hash: str = "", save_onnx: Path | None = None, logger: Any = None
) -> tuple[memoryview, Manifest]:
    """Return the plan and its manifest. `save_onnx` also saves the graph that TensorRT is given."""
    prepared = Preparation.of(spec, source)
    sdk, recipe, packing = prepared.sdk, prepared.recipe, prepared.packing
    precision, io = recipe.settings, recipe.io
    # If a block fails, trial builds look for the node at fault. They get the SDK's name, since resolving 'auto'
    # starts CUDA, which the process that forks them must not do.
    diagnose_failure = partial(explaining, replace(spec, sdk=sdk.name), source.files[0])

    # The compiler is opened first, so that a setting which it refuses costs no calibration.
    with Compiler(sdk, spec.builder, tf32=precision.tf32, device=spec.device, logger=logger) as compiler:
        compiler.check_target(precision.precision)
        compiler.check_profiles(prepared.profiles)
        if compiler.is_weak and io:
            raise InputError(f"{spec.io.to_flags()[0]} does not work in a weakly typed build.", "Drop one of the two.")
        if compiler.is_weak:
            graph, weak_typing = prepare_weakly_typed(source, recipe)
        else:
            with diagnose_failure():
                graph, weak_typing = recipe.apply(source), None
        # A file that already has 16-bit or Q/DQ nodes keeps them, so the GPU must support that precision too.
        if graph.report.effective != precision.precision:
            compiler.check_target(graph.report.effective)
        if save_onnx:
            save_model(graph.model, save_onnx)
        signature = read_signature(graph.model)
        if io.fp16:
            refuse_measured_overflow(signature, graph.measurements.peaks)
        profiles = prepared.engine_profiles(signature)
        # The settings are shown if a builder flag was given, and otherwise only with -v.
        level = logging.INFO if spec.builder.to_flags() else logging.DEBUG
        _log.log(level, "Building with %s: %s", sdk, _settings_text(graph.report.effective, compiler.effective))
        _warn_of_known_sdk_bugs(compiler, graph, precision.weights_only)
        name = _plan_name(spec, replace(signature, axis_limits=source.signature.axis_limits))
        diagnosing = nullcontext() if compiler.is_weak else diagnose_failure(graph.measurements)
        with offering_to_freeze(source, graph.model.graph), diagnosing:
            plan = compile_model(compiler, graph.model, profiles, weak_typing, name)
    compiler.fallbacks.warn()

    exported = ExportMetadata.from_properties(source.model.metadata_props)
    non_floats = {tensor.name for tensor in source.signature.inputs if not tensor.is_float}
    manifest = Manifest(
        source={"path": str(source.files[0]), "sha256": source_hash},
        engine=describe_plan(plan),
        sdk=sdk.to_json(),
        gpu=compiler.gpu.to_json() if compiler.gpu else None,
        settings={**precision.to_json(), **compiler.effective, **compiler.fallbacks.to_json()},
        inputs=signature.inputs,
        outputs=signature.outputs,
        profiles=tuple(profiles),
        precision=graph.report,
        measurements=graph.measurements,
        forms=sdk.capabilities,
        meta=spec.meta,
        io=io,
        edits=source.edits,
        axis_limits=source.signature.axis_limits,
        task=exported.task if exported else None,
        value_ranges={name: values for name, values in source.signature.value_ranges.items() if name in non_floats},
        mean=precision.data_options.mean,
        std=precision.data_options.std,
    )
    return plan, packing.as_padded(manifest) if packing else manifest


def _plan_name(spec: BuildSpec, signature: Signature) -> str:
    """Return the name to store in the plan. Its tags tell `Engine` how to run it, even with no manifest."""
    tags = []
    if AUTO_PIN in spec.shapes.pins:
        tags.append(LADDER_PLAN_NAME)
    if spec.io.io_dtype is not None:
        tags.append(FP16_IO_PLAN_NAME)
    tags += plan_words(signature.inputs, signature.axis_limits)
    return " ".join(tags)


def _warn_of_known_sdk_bugs(compiler: Compiler, graph: RewrittenGraph, weights_only: bool) -> None:
    caveat = None
    if weights_only and compiler.sdk.weights_only_caveat:
        caveat = compiler.sdk.weights_only_caveat
    elif graph.report.quantization and graph.report.attention:
        caveat = compiler.sdk.quantized_attention_caveat(compiler.gpu)
    elif graph.report.effective == "fp32" and any(node.op_type == "Conv" for node in graph.model.graph.all_nodes()):
        caveat = compiler.sdk.fp32_convolution_caveat(compiler.gpu)
    if caveat:
        _log.warning("%s", caveat)


def _settings_text(precision: str, effective: Mapping[str, Any]) -> str:
    """Describe the builder's settings in a line. Switches that are off and empty lists are left to the manifest."""
    parts = [f"precision={precision}"]
    for name, value in effective.items():
        if name == "no_effect" or value is False or value is None or value == []:
            continue
        if value is True:
            parts.append(name)
        elif isinstance(value, list):
            parts.append(f"{name}={'+'.join(value)}")
        else:
            parts.append(f"{name}={value}")
    return ", ".join(parts)
