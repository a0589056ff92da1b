"""`evaluate`, the public function: it reads its arguments, scores both models and writes the reports."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from modelgym_cli.api.evaluate.choosing import AskedMetric, at_most, scorer_for
from modelgym_cli.api.evaluate.comparison import Scored, changed_answers, check_source
from modelgym_cli.api.evaluate.models import Answering, open_candidate, reference_runner
from modelgym_cli.api.evaluate.report import write_eval_junit, write_eval_report
from modelgym_cli.api.evaluate.results import EvalResult
from modelgym_cli.api.verify.request import VerifyRequest
from modelgym_cli.api.verify.run import default_engine
from modelgym_cli.data.frozen import check_frozen_arrays
from modelgym_cli.data.labelled.reading import read_labelled
from modelgym_cli.data.processor import PROCESSOR_FILES
from modelgym_cli.errors import MgymError
from modelgym_cli.files.inputs import StrPath
from modelgym_cli.files.outputs import check_outputs
from modelgym_cli.formats.manifest import manifest_path
from modelgym_cli.graph.randomness import seed_random_nodes
from modelgym_cli.graph.source import Source
from modelgym_cli.metrics.quality.metric import paired_interval
from modelgym_cli.settings.data import DataOptions, data_files
from modelgym_cli.settings.engine import EngineOptions
from modelgym_cli.settings.gate import Gate
from modelgym_cli.settings.precision import Precision, PrecisionSettings
from modelgym_cli.settings.shapes import ShapeSettings
from modelgym_cli.settings.tasks import AnswerOptions
from modelgym_cli.tensors.runner import Runner

_log = logging.getLogger(__name__)


def evaluate(
    model: StrPath,
    engine: StrPath | Runner | None = None,
    *,
    data: StrPath,
    metric: str | None = None,
    max_drop: float | None = None,
    label_column: str | None = None,
    no_engine: bool = False,
    data_options: DataOptions | None = None,
    samples: int | None = None,
    seed: int = 0,
    task: str | None = None,
    output_name: str | None = None,
    pooling: str | None = None,
    precision: PrecisionSettings | Precision | str | None = None,
    shapes: ShapeSettings | None = None,
    junit: StrPath | None = None,
    report: StrPath | None = None,
    sdk: str | None = None,
    device: int = 0,
    plugins: Sequence[StrPath] = (),
    allow_host_code: bool = False,
) -> EvalResult:
    """Score the source and a candidate on the same labelled samples, by the task's own metric.

    A candidate that loses more than `max_drop`, or that gives NaN, gives a result that is false.

    Args:
        model: The source ONNX file.
        engine: An engine's path, a second ONNX file, or any `Runner`. The default is the engine beside the model.
        data: Labelled rows or .npz arrays, a folder for each class, recordings with transcripts, COCO's JSON, or a
            BEIR folder.
        metric: accuracy, f1, spearman, ndcg, recall, map, wer or `file.py:function`. The default is the task's.
        max_drop: By how much the candidate may be worse, in the metric's own units.
        label_column: The column, key or array that holds the labels. The default is `label`, or another usual name.
        no_engine: Score the rewritten graph, simulated on the CPU, in the engine's place.
        data_options: The text's column, and how texts and images become the model's inputs.
        samples: Score only this many samples, chosen at random.
        seed: The seed for that choice and for the interval.
        task: What the model answers, for a file that does not say.
        output_name: The output to use, of a model that has several.
        pooling: How to make an embedding of token vectors, such as 'mean' or 'cls'.
        precision: The precision of the graph that `no_engine` makes, where no manifest says it. The default is fp16.
        shapes: The shapes that it is made for. Their longest sequence is where both models' texts are cut.
        junit: Where to write a JUnit report.
        report: Where to write an HTML report.
        sdk: 'tensorrt', 'rtx' or 'auto'. The default is MGYM_SDK, or else 'auto'.
        device: The index of the GPU.
        plugins: The plugin libraries that the engine needs.
        allow_host_code: Let native code that the engine embeds run.
    """
    if precision is not None and not isinstance(precision, PrecisionSettings):
        precision = PrecisionSettings(Precision(precision), data_options=data_options or DataOptions())
    candidate = Path(engine) if isinstance(engine, str | os.PathLike) else engine
    if reports := [Path(path) for path in (junit, report) if path]:
        check_outputs(reports, [*_files_read(Path(model), candidate, metric, data_options), *data_files(data)])
    title = f"{model} on {data}"
    try:
        if candidate is None:
            candidate = default_engine(Path(model), no_engine=no_engine, has_precision=bool(precision))
        request = VerifyRequest(
            model=Path(model),
            engine=candidate,
            no_engine=no_engine,
            data_options=data_options or DataOptions(),
            samples=samples,
            seed=seed,
            precision=precision,
            shapes=shapes or ShapeSettings(),
            engine_options=EngineOptions(
                sdk=sdk, device=device, plugins=tuple(plugins), allow_host_code=allow_host_code
            ),
        )
        gate = Gate(max_drop=max_drop, metric=metric, label_column=label_column)
        result = _compare(request, Path(data), gate, task, AnswerOptions(output_name=output_name, pooling=pooling))
    except MgymError as error:
        # An earlier run's report must not stand for one that could not run.
        _write_reports(error, junit, report, title)
        raise
    _write_reports(result, junit, report, title)
    return result


def _files_read(
    model: Path, candidate: Path | Runner | None, metric: str | None, options: DataOptions | None
) -> list[Path]:
    """Return the files of both models, of the processor and of a user's metric."""
    engine = candidate if isinstance(candidate, Path) else model.with_suffix(".engine")
    files = [model, engine, manifest_path(engine)]
    if metric and ":" in metric:
        files.append(Path(metric.rpartition(":")[0]))
    # A model that does not open is reported later, in the reports too.
    with suppress(MgymError):
        source = Source.open(model)
        places = source.processor(options or DataOptions()).places
        files += [*source.files, *(Path(place, name) for place in places for name in PROCESSOR_FILES)]
    return files


def _compare(request: VerifyRequest, data: Path, gate: Gate, task: str | None, options: AnswerOptions) -> EvalResult:
    asked = AskedMetric(gate.metric)
    source = Source.open(request.model).as_built(request.engine)
    check_frozen_arrays(data_files(data), source.removed)
    seed_random_nodes(source.model, request.seed)
    answering = Answering.of(source, task, request.data_options, options)
    labelled = read_labelled(data, answering.task, source.signature, request.data_options.column, gate.label_column)
    with ExitStack() as cleanup:
        candidate = open_candidate(request, source, cleanup)
        reference = reference_runner(source)
        limits = [answering.token_limit(runner, candidate.profile) for runner in (reference, candidate.runner)]
        max_tokens = min(filter(None, limits), default=None)
        source_model, candidate_model = (
            cleanup.enter_context(answering.pipeline(runner, candidate.profile, max_tokens))
            for runner in (reference, candidate.runner)
        )
        # Both get the same texts, and the candidate's warning says how to keep more.
        source_model.warns_of_truncation = max_tokens is None
        chosen = at_most(labelled, request.samples, request.seed)
        scorer = scorer_for(answering, source_model, chosen, asked, request.seed)
        metric = asked.of(scorer, answering.task)
        before = Scored.of(scorer.answers(source_model, "Running the source"), scorer, metric)
        at_chance = check_source(before, scorer, metric, request.seed)
        after = Scored.of(scorer.answers(candidate_model, "Running the candidate"), scorer, metric)

    drop = metric.drop(before.score, after.score)
    interval = paired_interval(metric, before.weighted, after.weighted, len(scorer.labels), request.seed)
    not_finite = after.where_not_finite(scorer)
    notes = [at_chance, *candidate.notes, _note_on_interval(interval, gate.max_drop)]
    if gate.max_drop is not None and not (metric.lower_is_better or asked.custom) and gate.max_drop >= 1:
        notes.append(f"--max-drop {gate.max_drop:g} allows the whole score to be lost. One point is 0.01.")
    if candidate_model.truncated and max_tokens:
        notes.append(f"{candidate_model.truncated} of the texts were cut to {max_tokens} tokens, for both models.")
    if at_chance:
        _log.warning("The source is not clearly above chance, so this evaluation shows little.")
    return EvalResult(
        task=str(answering.task),
        metric=metric.name,
        description=metric.description,
        lower_is_better=metric.lower_is_better,
        samples=len(scorer.labels),
        source=before.score,
        candidate=after.score,
        drop=drop,
        interval=interval,
        max_drop=gate.max_drop,
        problem=f"it {not_finite}" if not_finite else gate.miss(metric.description, drop),
        source_at_chance=at_chance is not None,
        candidate_name=candidate.name,
        engine_ran=candidate.is_engine,
        truncated=candidate_model.truncated,
        seed=request.seed,
        changed=tuple(changed_answers(scorer, before, after)),
        notes=tuple(filter(None, notes)),
    )


def _note_on_interval(interval: tuple[float, float], max_drop: float | None) -> str | None:
    low, high = interval
    if max_drop is not None and low <= max_drop < high:
        return "The limit lies inside the interval, so other samples could give the other verdict. More would tell."
    return None


def _write_reports(outcome: EvalResult | Exception, junit: StrPath | None, report: StrPath | None, title: str) -> None:
    if junit:
        write_eval_junit(Path(junit), outcome)
    if report:
        write_eval_report(Path(report), outcome, title)
