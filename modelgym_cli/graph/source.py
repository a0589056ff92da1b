"""A model file opened for work, with what its export recorded."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import onnx_ir as ir

from modelgym_cli.data.processor import Processor
from modelgym_cli.data.samples import SampleReader
from modelgym_cli.files.inputs import StrPath
from modelgym_cli.formats.export_metadata import ExportMetadata
from modelgym_cli.graph.analysis.signature import read_signature
from modelgym_cli.graph.io.loading import load_model
from modelgym_cli.graph.repair.normalize import normalize
from modelgym_cli.settings.data import DataOptions
from modelgym_cli.settings.shapes import AxisRange, ShapeSettings
from modelgym_cli.tensors.batching import CPU_BATCH
from modelgym_cli.tensors.profiles import Profile, axis_ranges, known_ranges
from modelgym_cli.tensors.signature import Signature


@dataclass(frozen=True)
class Source:
    model: ir.Model
    files: tuple[Path, ...]
    """The ONNX file, then any external weights files."""
    signature: Signature
    """As the file has it, before any rewrite."""

    @classmethod
    def open(cls, path: StrPath) -> Self:
        loaded = load_model(path)
        try:
            return cls(loaded.model, loaded.files, read_signature(loaded.model))
        except (IndexError, TypeError, ValueError):
            # The graph has not been checked yet. If it is at fault, this says how.
            normalize(loaded.model)
            raise

    def clone(self) -> Self:
        """Return a copy that can be rewritten while this one stays as it is. The two share their lazy weights."""
        return replace(self, model=self.model.clone())

    def processor(self, options: DataOptions) -> Processor:
        recorded = ExportMetadata.from_properties(self.model.metadata_props)
        return Processor.locate(options.processor, self.files[0], recorded.processor if recorded else None)

    def reader(
        self, options: DataOptions, fit: Profile | ShapeSettings | None = None, batch: AxisRange = CPU_BATCH
    ) -> SampleReader:
        """`fit` gives the sizes that text and images are fitted to."""
        if fit is None or isinstance(fit, ShapeSettings):
            ranges = known_ranges(self.signature, fit or ShapeSettings())
        else:
            ranges = axis_ranges(self.signature.inputs, fit)
        return SampleReader(self.signature, self.processor(options), options, ranges, batch)
