"""Chooses the scorer that suits a task and its data, and the metric that the user asked for."""

import random
from collections.abc import Sequence
from dataclasses import replace

from modelgym_cli.api.evaluate.classes import OneClass, SeveralClasses, class_scores
from modelgym_cli.api.evaluate.detections import Detections
from modelgym_cli.api.evaluate.entities import Entities
from modelgym_cli.api.evaluate.models import Answering
from modelgym_cli.api.evaluate.plain import Outputs, Transcripts
from modelgym_cli.api.evaluate.retrieval import Retrieval
from modelgym_cli.api.evaluate.scorer import Scorer
from modelgym_cli.api.evaluate.scores import Scores
from modelgym_cli.api.pipeline.pipeline import Pipeline
from modelgym_cli.data.labelled.classes import numbered_names
from modelgym_cli.data.labelled.sets import Collection, Example, LabelledData
from modelgym_cli.errors import InputError, listing
from modelgym_cli.metrics.quality.custom import custom_metric
from modelgym_cli.metrics.quality.metric import Metric
from modelgym_cli.settings.gate import RANKING_METRICS, metric_named
from modelgym_cli.settings.tasks import TaskName


class AskedMetric:
    """The value of `--metric`. A user's function is loaded at once, so that a mistake shows before any model runs."""

    def __init__(self, text: str | None) -> None:
        choice = metric_named(text)
        self.name, self.depth = choice.name, choice.depth
        self.custom = custom_metric(choice.file, choice.function) if choice.file else None

    def of(self, scorer: Scorer, task: TaskName) -> Metric:
        """Return the metric that was asked for, or the task's own."""
        if self.custom:
            return self.custom
        if self.name is None:
            return next(iter(scorer.metrics.values()))
        if self.name not in scorer.metrics or (self.depth and not isinstance(scorer, Retrieval)):
            raise InputError(
                f"--metric {self.name} does not suit the task {task} with this data.",
                f"Use one of: {listing(scorer.metrics)}.",
            )
        metric = scorer.metrics[self.name]
        return replace(metric, name=f"{self.name}@{self.depth}") if self.depth else metric


def at_most(data: LabelledData, samples: int | None, seed: int) -> LabelledData:
    """Return a random choice of the samples, in their order. The first ones might all be of one class."""
    total = len(data.queries if isinstance(data, Collection) else data)
    if samples is None or samples >= total:
        return data
    chosen = sorted(random.Random(seed).sample(range(total), samples))
    if isinstance(data, Collection):
        queries = list(data.queries.items())
        return replace(data, queries=dict(queries[index] for index in chosen))
    return [data[index] for index in chosen]


def scorer_for(answering: Answering, model: Pipeline, data: LabelledData, asked: AskedMetric, seed: int) -> Scorer:
    """Match the data's labels with what the model answers."""
    task = answering.task
    if isinstance(data, Collection):
        if task not in (TaskName.EMBEDDING, TaskName.RERANKING):
            raise InputError(
                f"A BEIR folder is for an embedder or a reranker, and this model's task is {task}.",
                "Give labelled rows, or say what the model is with --task.",
            )
        return Retrieval.from_collection(data, task, asked.depth, seed)
    match task:
        case TaskName.EMBEDDING | TaskName.RERANKING:
            return _pair_scorer(task, data, asked)
        case TaskName.TOKEN_CLASSIFICATION:
            return Entities(data, _tags(model))
        case TaskName.DETECTION:
            return Detections(data, model.labels)
        case TaskName.CTC:
            return Transcripts(data)
        case TaskName.RAW if asked.custom:
            return Outputs(data)
    config = answering.source.processor(answering.data_options).config()
    classes = class_scores(model([data[0].sample])[0]).size
    if classes == 1 or asked.name == "spearman":
        return Scores(data)
    names = model.labels or numbered_names(classes)
    is_multi_label = task is not TaskName.RAW and config.get("problem_type") == "multi_label_classification"
    return SeveralClasses(data, names) if is_multi_label else OneClass(data, names)


def _pair_scorer(task: TaskName, examples: Sequence[Example], asked: AskedMetric) -> Scorer:
    are_pairs = all(isinstance(example.sample, tuple) for example in examples)
    if are_pairs and asked.name in RANKING_METRICS:
        return Retrieval.from_pairs(examples, asked.depth)
    if are_pairs or task is TaskName.RERANKING:
        return Scores(examples)
    if asked.custom:
        return Outputs(examples)
    raise InputError(
        "An embedder is scored on pairs of texts, and the data has single samples.",
        "Give a BEIR folder, or rows with a similarity and --column A,B.",
    )


def _tags(model: Pipeline) -> Sequence[str]:
    if not model.labels or model.labels == numbered_names(len(model.labels)):
        raise InputError(
            "The model does not name its tags, so its entities cannot be matched with the data's.",
            "Add --processor with a Hub id or a folder whose config.json has id2label.",
        )
    return model.labels
