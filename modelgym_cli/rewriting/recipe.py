"""A rewrite as a value, so that `verify` and `tune` can make the very graph that `build` made."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from modelgym_cli.compat.python import Self
from modelgym_cli.formats.manifest import Manifest
from modelgym_cli.formats.rewrite_report import Measurements, PrecisionReport, SdkCapabilities
from modelgym_cli.graph.precision.io_types import set_io_types
from modelgym_cli.graph.precision.summary import source_precision
from modelgym_cli.graph.source import Source
from modelgym_cli.rewriting.packing import pack, refuse_unpackable_settings
from modelgym_cli.rewriting.pipeline import rewrite
from modelgym_cli.rewriting.repairs import Repaired, repair_source
from modelgym_cli.settings.precision import PrecisionSettings
from modelgym_cli.tensors.engine_io import EngineIo
from modelgym_cli.tensors.profiles import Profile


@dataclass(frozen=True, kw_only=True)
class RewrittenGraph:
    """The graph that TensorRT is given, with the account of how it was made."""

    model: ir.Model
    report: PrecisionReport
    measurements: Measurements
    repaired: Repaired = field(default_factory=Repaired)
    precision_of_file: str | None = None
    """'Q/DQ', 'fp16' or 'bf16', if the file's author chose one and the repairs have left it."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Everything that decides what becomes of a source graph."""

    settings: PrecisionSettings
    profile: Profile | None = None
    """The shapes that samples are fitted to, and at which MACs are counted."""
    capabilities: SdkCapabilities = field(default_factory=SdkCapabilities)
    """What the target SDK runs correctly. A manifest and `rewrite` call this `forms`."""
    measurements: Measurements | None = None
    """What an earlier rewrite took from its table and data. With these, neither is read again."""
    row_length: int | None = None
    """The tokens in a row, if the graph is to be packed."""
    io: EngineIo = field(default_factory=EngineIo)
    """The inputs and outputs that the graph gets in place of the source's. `profile` is still the source's."""

    @classmethod
    def from_manifest(cls, manifest: Manifest, profile: Profile) -> Self:
        """Return the recipe of the graph that an engine was built from."""
        return cls(
            settings=PrecisionSettings.from_json(manifest.settings),
            profile=profile,
            capabilities=manifest.forms,
            measurements=manifest.measurements,
            row_length=manifest.packing.row_length if manifest.packing else None,
            io=manifest.io,
        )

    def keeping_fp32(self, globs: Sequence[str]) -> Self:
        """Return this recipe with more nodes kept in fp32."""
        return replace(self, settings=replace(self.settings, keep_fp32=(*self.settings.keep_fp32, *globs)))

    def apply(self, source: Source) -> RewrittenGraph:
        """Rewrite a clone of the source, which itself stays as it is."""
        if self.row_length is not None:
            refuse_unpackable_settings(self.settings)
        clone, profile = source.clone(), self.profile
        repaired = repair_source(clone, self.capabilities.repairs, profile, check=self.measurements is None)
        precision_of_file = source_precision(clone.model)
        if self.row_length is not None:
            # The profile is of the padded inputs, and only calibration has a use for one.
            clone, profile = pack(clone, self.row_length), None
        report, measurements = rewrite(
            clone,
            self.settings,
            profile=profile,
            forms=self.capabilities,
            measured=self.measurements,
            io=self.io,
            repaired=repaired,
        )
        if self.io:
            set_io_types(clone.model, self.io)
        return RewrittenGraph(
            model=clone.model,
            report=report,
            measurements=measurements,
            repaired=repaired,
            precision_of_file=precision_of_file,
        )
