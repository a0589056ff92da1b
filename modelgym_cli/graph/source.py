"""Opens the user's ONNX file, and finds the means to read samples for it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import onnx_ir as ir

from modelgym_cli.data.pixels.foreign import ultralytics_files
from modelgym_cli.data.processor import Processor
from modelgym_cli.data.samples import SampleReader
from modelgym_cli.files.inputs import StrPath
from modelgym_cli.formats.export_metadata import ExportMetadata
from modelgym_cli.graph.analysis.signature import read_signature
from modelgym_cli.graph.cloning import clone_model
from modelgym_cli.graph.io.loading import load_model
from modelgym_cli.graph.repair.normalize import normalize
from modelgym_cli.settings.data import DataOptions
from modelgym_cli.settings.shapes import AxisRange, ShapeSettings
from modelgym_cli.tensors.batching import CPU_BATCH
from modelgym_cli.tensors.engine_io import EngineIo
from modelgym_cli.tensors.profiles import Profile, axis_ranges, known_ranges
from modelgym_cli.tensors.signature import Signature


@dataclass(frozen=True)
class Source:
    """The user's model, as its file has it."""

    model: ir.Model
    files: tuple[Path, ...]
    """The ONNX file, then any external weights files."""
    signature: Signature
    """The inputs and outputs before any rewrite."""

    @classmethod
    def open(cls, path: StrPath) -> Self:
        """Read the graph, and leave the weights on disk."""
        loaded = load_model(path)
        try:
            return cls(loaded.model, loaded.files, read_signature(loaded.model))
        except (IndexError, TypeError, ValueError):
            # The graph has not been checked yet. If it is at fault, this says how.
            normalize(loaded.model)
            raise

    def clone(self) -> Self:
        """Return a copy that can be rewritten while this one stays as it is. The two share their lazy weights."""
        try:
            return replace(self, model=clone_model(self.model))
        except (RuntimeError, ValueError):
            # Cloning needs each tensor to be made before it is read. This sorts the nodes, or says what is invalid.
            normalize(self.model)
            return replace(self, model=clone_model(self.model))

    def processor(self, options: DataOptions) -> Processor:
        """Return the tokenizer or image processor that the options name, or else the one that `export` saved."""
        recorded = ExportMetadata.from_properties(self.model.metadata_props)
        embedded = ultralytics_files(self.model.metadata_props)
        if embedded and options.processor is None:
            return Processor([], embedded=embedded)
        located = Processor.locate(options.processor, self.files[0], recorded.processor if recorded else None)
        return replace(located, embedded=embedded)

    def reader(
        self,
        options: DataOptions,
        fit: Profile | ShapeSettings | None = None,
        batch: AxisRange = CPU_BATCH,
        io: EngineIo | None = None,
    ) -> SampleReader:
        """Return a reader that turns samples into batches of `batch` rows, with texts and images sized to `fit`.

        With an engine's `io`, the samples may also hold the uint8 pixels that the engine takes.
        """
        if fit is None or isinstance(fit, ShapeSettings):
            ranges = known_ranges(self.signature, fit or ShapeSettings())
        else:
            ranges = axis_ranges(self.signature.inputs, fit)
        return SampleReader(
            signature=self.signature,
            processor=self.processor(options),
            options=options,
            ranges=ranges,
            batch=batch,
            io=io or EngineIo(),
        )
