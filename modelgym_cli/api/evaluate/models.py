"""Opens the source and the candidate as pipelines that see the same tokens and the same pixels."""

from contextlib import ExitStack
from dataclasses import dataclass

from modelgym_cli.api.evaluate.detections import LOWEST_SCORE
from modelgym_cli.api.pipeline.pipeline import Pipeline
from modelgym_cli.api.verify.expectation import expectation_for
from modelgym_cli.api.verify.pixels import expected_io
from modelgym_cli.api.verify.request import VerifyRequest
from modelgym_cli.api.verify.under_test import manifest_for_no_engine, open_under_test
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.data.processor import TOKENIZER
from modelgym_cli.data.text import takes_tokens, token_input
from modelgym_cli.errors import InputError
from modelgym_cli.files.inputs import sha256_of
from modelgym_cli.formats.export_metadata import ExportMetadata
from modelgym_cli.graph.source import Source
from modelgym_cli.settings.data import DataOptions
from modelgym_cli.settings.shapes import ShapeSettings
from modelgym_cli.settings.tasks import AnswerOptions, TaskName, task_named
from modelgym_cli.tasks.registry import detect_task
from modelgym_cli.tensors.batching import CPU_BATCH
from modelgym_cli.tensors.engine_io import AsSource
from modelgym_cli.tensors.profiles import Profile
from modelgym_cli.tensors.resolving import resolve_within
from modelgym_cli.tensors.runner import Runner, check_interface


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """The model that is compared with the source."""

    runner: Runner
    name: str
    profile: Profile | None
    """The shapes that it is limited to, in the source's terms. None means any."""
    is_engine: bool = False
    notes: tuple[str, ...] = ()


def open_candidate(request: VerifyRequest, source: Source, cleanup: ExitStack) -> Candidate:
    """Load an engine or a second ONNX file, or rewrite the source as a build would. `cleanup` closes it."""
    if request.no_engine or request.engine is None:
        return _rewritten_graph(request, source)
    under_test = open_under_test(request.engine, request.engine_options, request.seed, cleanup)
    runner, manifest = under_test.runner, under_test.manifest
    io = expected_io(source, manifest, request.data_options)
    check_interface(io.engine_signature(source.signature), runner, under_test.description)
    if request.precision and not (manifest and manifest.settings["precision"] == request.precision.precision):
        raise InputError(
            f"The precision flags do not apply to {under_test.description}, which has its own types.",
            "Drop them. To score the graph that they make, give --no-engine in its place.",
        )
    notes = []
    if manifest and manifest.source["sha256"] != sha256_of(source.files):
        notes.append(f"The engine is stale: it was not built from {source.files[0]} as that file is now.")
    built_for = manifest.source_profiles if manifest else runner.profiles
    is_limited = built_for or request.shapes != ShapeSettings()
    return Candidate(
        runner=AsSource(runner, io, source.signature) if io.image else runner,
        name=under_test.description,
        profile=resolve_within(source.signature, request.shapes, built_for)[0] if is_limited else None,
        is_engine=under_test.is_engine,
        notes=tuple(notes),
    )


def _rewritten_graph(request: VerifyRequest, source: Source) -> Candidate:
    manifest = manifest_for_no_engine(request.engine)
    profile = resolve_within(source.signature, request.shapes, manifest.source_profiles if manifest else ())[0]
    expectation = expectation_for(request, source, None, manifest, profile)
    assert expectation.simulation is not None
    name = f"the {expectation.precision} graph on the CPU"
    return Candidate(runner=expectation.simulation, name=name, profile=profile, notes=expectation.notes)


def reference_runner(source: Source) -> Runner:
    """Return the source on the CPU in fp32, as `verify` runs it."""
    return CpuModel.exact(source.clone().model)


@dataclass(frozen=True, kw_only=True)
class Answering:
    """How samples become answers. It is the source's way, for both models."""

    source: Source
    task: TaskName
    data_options: DataOptions
    options: AnswerOptions

    @classmethod
    def of(cls, source: Source, task: str | None, data_options: DataOptions, options: AnswerOptions) -> "Answering":
        """Use the task that was asked for, or else the source's own."""
        if task or options.pooling:
            name = task_named(task) if task else TaskName.EMBEDDING
        else:
            recorded = ExportMetadata.from_properties(source.model.metadata_props)
            name = detect_task(recorded.task if recorded else None, source.signature, source.processor(data_options))
        return cls(source=source, task=name, data_options=data_options, options=options)

    def pipeline(self, runner: Runner, profile: Profile | None, max_tokens: int | None) -> Pipeline:
        """Return a pipeline that cuts texts at `max_tokens`, and fits images and recordings to `profile`."""
        batch_size = None
        if profile and isinstance(runner, CpuModel | AsSource) and not takes_tokens(self.source.signature):
            runner.profiles = (profile,)
            batch_size = CPU_BATCH.max
        return Pipeline(
            runner,
            source=self.source.files[0],
            task=self.task,
            processor=self.data_options.processor,
            max_tokens=max_tokens,
            batch_size=batch_size,
            output_name=self.options.output_name,
            pooling=self.options.pooling,
            normalize=self.options.normalize,
            threshold=LOWEST_SCORE if self.task is TaskName.DETECTION else None,
            mean=self.data_options.mean,
            std=self.data_options.std,
        )

    def token_limit(self, runner: Runner, profile: Profile | None) -> int | None:
        """Return where to cut texts: where `run` would cut them for this runner, and within the profile."""
        signature = self.source.signature
        if not takes_tokens(signature) or not self.source.processor(self.data_options).file(TOKENIZER):
            return None
        with self.pipeline(runner, None, None) as unlimited:
            limit = unlimited.max_tokens
        return min(limit, profile[token_input(signature).name].max[1]) if limit and profile else limit
