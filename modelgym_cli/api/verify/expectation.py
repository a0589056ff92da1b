"""What a right engine should give: its precision, its limits, and its graph with the rounding simulated."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from modelgym_cli.api.verify.tolerances import Limits, limits_for
from modelgym_cli.api.verify.under_test import ModelUnderTest
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.errors import InputError, UnavailableError
from modelgym_cli.files.inputs import sha256_of
from modelgym_cli.formats.manifest import Manifest
from modelgym_cli.formats.rewrite_report import Measurements, PrecisionReport, SdkCapabilities
from modelgym_cli.graph.source import Source
from modelgym_cli.rewriting.pipeline import rewrite
from modelgym_cli.settings.precision import Precision, PrecisionSettings
from modelgym_cli.tensors.profiles import Profile
from modelgym_cli.trt.sdk import load_sdk


@dataclass(frozen=True)
class Recipe:
    """Enough to make a rewritten graph again."""

    path: Path
    settings: PrecisionSettings
    profile: Profile
    forms: SdkCapabilities
    measured: Measurements | None = None

    def make(self) -> tuple[ir.Model, PrecisionReport, "Recipe"]:
        """Also returns a recipe that needs no table and no data."""
        source = Source.open(self.path)
        report, measured = rewrite(
            source, self.settings, profile=self.profile, forms=self.forms, measured=self.measured
        )
        return source.model, report, replace(self, measured=measured)

    def keeping_fp32(self, names: Sequence[str]) -> "Recipe":
        return replace(self, settings=replace(self.settings, keep_fp32=(*self.settings.keep_fp32, *names)))


@dataclass(frozen=True)
class Expectation:
    precision: str
    limits: Limits
    simulated: CpuModel | None = None
    recipe: Recipe | None = None
    """Set where `simulated` is the very graph that the engine came from, and not only one like it."""
    notes: tuple[str, ...] = ()


def expectation_for(
    source: Source,
    subject: ModelUnderTest | None,
    manifest: Manifest | None,
    given: PrecisionSettings | None,
    profile: Profile,
    sdk: str | None,
) -> Expectation:
    path, notes = source.files[0], []
    if subject and subject.onnx_precision:
        if given:
            raise InputError(
                "The precision flags do not apply to a second ONNX file.", "Drop them: it has its own types."
            )
        return _like(source, profile, subject.onnx_precision, False, [])
    if manifest is None:
        if subject and not (given and given.has_ranges):
            if given is None:
                notes.append("The engine has no manifest, so it is held to fp16's limits. --precision sets others.")
            settings = given or PrecisionSettings()
            return _like(source, profile, settings.precision, settings.tf32, notes)
        return _exactly(Recipe(path, given or PrecisionSettings(), profile, _installed_forms(sdk)), notes)
    built = PrecisionSettings.from_json(manifest.settings)
    if given and given.precision != built.precision:
        raise InputError(
            f"--precision is {given.precision}, but the engine was built at {built.precision}.",
            "Drop the precision flags: the engine's manifest supplies them.",
        )
    if given and replace(given, data_options=built.data_options) != built:
        notes.append("The precision flags have no effect: the engine's manifest supplies them.")
    is_foreign = manifest.source["sha256"] != sha256_of(source.files)
    if is_foreign:
        notes.append(f"The engine was built from another ONNX file than {path}.")
    if is_foreign or manifest.settings["weakly_typed"]:
        if subject is None:
            raise InputError(
                f"The engine's graph cannot be made again: it is weakly typed, or was not built from {path}.",
                "Drop --no-engine, or give the ONNX file that it was built from.",
            )
        return _like(source, profile, manifest.precision.effective, built.tf32, notes)
    return _exactly(Recipe(path, built, profile, manifest.forms, manifest.measurements), notes)


def _exactly(recipe: Recipe, notes: Sequence[str]) -> Expectation:
    model, report, recipe = recipe.make()
    limits = limits_for(report.effective, recipe.settings.tf32)
    return Expectation(report.effective, limits, CpuModel.rounded(model), recipe, tuple(notes))


def _like(source: Source, profile: Profile, precision: str, tf32: bool, notes: Sequence[str]) -> Expectation:
    """For an engine from elsewhere, mgym's own graph at that precision shows what the precision costs."""
    if Precision(precision).is_quantized:
        return Expectation(precision, limits_for(precision, tf32), notes=tuple(notes))
    settings = PrecisionSettings(Precision(precision), tf32=tf32)
    return replace(_exactly(Recipe(source.files[0], settings, profile, SdkCapabilities()), notes), recipe=None)


def _installed_forms(sdk: str | None) -> SdkCapabilities:
    try:
        return load_sdk(sdk).capabilities
    except UnavailableError:
        return SdkCapabilities()
