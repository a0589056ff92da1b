"""Opens the user's ONNX file, and finds the means to read samples for it."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir

from modelgym_cli.compat.python import Self
from modelgym_cli.data.pixels.foreign import ultralytics_files
from modelgym_cli.data.processor import Processor
from modelgym_cli.data.samples import SampleReader
from modelgym_cli.errors import InputError
from modelgym_cli.files.inputs import StrPath
from modelgym_cli.formats.export_metadata import ExportMetadata
from modelgym_cli.formats.manifest import recorded_edits
from modelgym_cli.graph.analysis.signature import read_signature
from modelgym_cli.graph.cloning import clone_model
from modelgym_cli.graph.io.loading import load_model
from modelgym_cli.graph.repair.normalize import normalize
from modelgym_cli.settings.data import DataOptions
from modelgym_cli.settings.edits import ModelEdits
from modelgym_cli.settings.shapes import AxisRange, ShapeSettings
from modelgym_cli.tensors.batching import CPU_BATCH
from modelgym_cli.tensors.engine_io import EngineIo
from modelgym_cli.tensors.frozen import RemovedInputs
from modelgym_cli.tensors.profiles import Profile, axis_ranges
from modelgym_cli.tensors.resolving import known_ranges
from modelgym_cli.tensors.signature import Signature


@dataclass(frozen=True)
class Source:
    """The user's model, as its file has it but for the cuts and the frozen inputs that they asked for."""

    model: ir.Model
    files: tuple[Path, ...]
    """The ONNX file, then any external weights files."""
    signature: Signature
    """The inputs and outputs before any rewrite."""
    edits: ModelEdits = field(default_factory=ModelEdits)
    removed: RemovedInputs = field(default_factory=RemovedInputs)
    """The file's inputs that the edits took away."""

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

    def edited(self, edits: ModelEdits) -> Self:
        """Return a copy of the file's model that is frozen and cut, or this very one if there are no edits."""
        if not edits:
            return self
        # ONNX's evaluator, which freezing uses, is slow to load.
        from modelgym_cli.graph.edits.apply import apply_edits

        model = self.clone().model
        removed = apply_edits(model, self.signature, edits)
        return replace(self, model=model, signature=read_signature(model), edits=edits, removed=removed)

    def as_built(self, engine: object) -> Self:
        """Return the model with the edits that an engine was built with. Only a path with a manifest tells of any."""
        return self.edited(recorded_edits(engine)) if isinstance(engine, Path) else self

    def refuse_edits(self, flag: str) -> None:
        """Refuse a flag that runs the PyTorch model, if this is only a part of that."""
        if self.edits:
            raise InputError(
                f"{flag} runs the whole PyTorch model, and the engine was built with {self.edits.to_flags()[0]}.",
                f"Drop {flag}.",
            )

    def without_removed(self, shapes: ShapeSettings) -> ShapeSettings:
        """Return the shape settings without those that only concern inputs which the edits took away."""
        names = {spec.name for spec in self.removed.specs}
        axes = {axis for spec in self.removed.specs for axis in spec.dynamic_axes().values()}
        axes -= {axis for spec in self.signature.inputs for axis in spec.dynamic_axes().values()}
        return replace(
            shapes,
            dims={axis: sizes for axis, sizes in shapes.dims.items() if axis not in axes},
            profiles=tuple(profile for profile in shapes.profiles if profile.input_name not in names),
        )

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
            ranges = known_ranges(self.signature, self.without_removed(fit or ShapeSettings()))
        else:
            ranges = axis_ranges(self.signature.inputs, fit)
        return SampleReader(
            signature=self.signature,
            processor=self.processor(options),
            options=options,
            ranges=ranges,
            batch=batch,
            io=io or EngineIo(),
            removed=self.removed,
        )
