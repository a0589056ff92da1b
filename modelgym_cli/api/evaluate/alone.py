"""Scores one model by itself, so that `tune` runs the source once for all of its candidates."""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from modelgym_cli.api.evaluate.choosing import AskedMetric, scorer_for
from modelgym_cli.api.evaluate.comparison import Scored, check_source
from modelgym_cli.api.evaluate.models import Answering, open_candidate, reference_runner
from modelgym_cli.api.verify.request import VerifyRequest
from modelgym_cli.data.labelled.reading import read_labelled
from modelgym_cli.graph.source import Source
from modelgym_cli.settings.gate import Gate
from modelgym_cli.settings.tasks import AnswerOptions
from modelgym_cli.tensors.resolving import resolve_profiles


@dataclass(frozen=True, kw_only=True)
class ModelScore:
    """One model's score. The field names are the JSON keys of the `score` step's result."""

    metric: str
    """The metric's description, such as 'nDCG@10'."""
    lower_is_better: bool
    samples: int
    score: float | None
    """None if the model's outputs were not finite, or the metric has no value for them."""
    at_chance: str | None = None
    """For the source, a note if it scores no better than with shuffled labels."""


def score_alone(request: VerifyRequest, data: Path, gate: Gate) -> ModelScore:
    """Score the request's engine or, if it has none, the source with its samples fitted to the request's shapes."""
    asked = AskedMetric(gate.metric)
    source = Source.open(request.model).as_built(request.engine)
    answering = Answering.of(source, None, request.data_options, AnswerOptions())
    labelled = read_labelled(data, answering.task, source.signature, request.data_options.column, gate.label_column)
    profile = resolve_profiles(source.signature, request.shapes)[0]
    with ExitStack() as cleanup:
        reference = reference_runner(source)
        max_tokens = answering.token_limit(reference, profile)
        runner = reference if request.engine is None else open_candidate(request, source, cleanup).runner
        model = cleanup.enter_context(answering.pipeline(runner, profile, max_tokens))
        scorer = scorer_for(answering, model, labelled, asked, request.seed)
        metric = asked.of(scorer, answering.task)
        scored = Scored.of(scorer.answers(model, "Running the labelled samples"), scorer, metric)
    return ModelScore(
        metric=metric.description,
        lower_is_better=metric.lower_is_better,
        samples=len(scorer.labels),
        score=scored.score if math.isfinite(scored.score) else None,
        at_chance=check_source(scored, scorer, metric, request.seed) if request.engine is None else None,
    )
