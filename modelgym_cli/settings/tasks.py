"""What a model is used for, and how its outputs become answers."""

from dataclasses import dataclass

from modelgym_cli.compat.python import StrEnum
from modelgym_cli.errors import InputError, choices_hint


class TaskName(StrEnum):
    """The tasks whose answers mgym knows. Any other model gives its raw outputs."""

    EMBEDDING = "embedding"
    RERANKING = "reranking"
    TEXT_CLASSIFICATION = "text-classification"
    TOKEN_CLASSIFICATION = "token-classification"
    IMAGE_CLASSIFICATION = "image-classification"
    DETECTION = "object-detection"
    CTC = "ctc"
    RAW = "raw"


# The names that `export` and the Hub use.
_ALIASES = {
    "automatic-speech-recognition": TaskName.CTC,
    "detection": TaskName.DETECTION,
    "feature-extraction": TaskName.RAW,
    "ner": TaskName.TOKEN_CLASSIFICATION,
    "sentence-embedding": TaskName.EMBEDDING,
    "sentence-similarity": TaskName.EMBEDDING,
    "sentiment-analysis": TaskName.TEXT_CLASSIFICATION,
    "sequence-classification": TaskName.TEXT_CLASSIFICATION,
    "text-ranking": TaskName.RERANKING,
}
_TASKS = {task.value: task for task in TaskName} | _ALIASES

POOLING_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


def task_named(name: str) -> TaskName:
    """Return the task that a `--task` value means."""
    spelling = name.lower().replace("_", "-")
    if spelling not in _TASKS:
        raise InputError(f"'{name}' is not a task that mgym answers.", choices_hint(spelling, TaskName, "Tasks"))
    return _TASKS[spelling]


def task_of_export(recorded: str) -> TaskName:
    """Return the task that answers for a model which was exported for this one."""
    return _TASKS.get(recorded, TaskName.RAW)


@dataclass(frozen=True, kw_only=True)
class AnswerOptions:
    """The settings that turn a model's outputs into answers."""

    output_name: str | None = None
    """The output to use, of a model that has several."""
    pooling: str | None = None
    """How token vectors become an embedding, such as 'mean' or 'cls'. None follows the processor's modules.json."""
    normalize: bool = False
    """Whether to scale embeddings to length 1, even if the model does not."""
    threshold: float | None = None
    """The lowest score of a detection that is kept. None means the default of the detector's own library."""
    iou: float | None = None
    """The overlap above which NMS drops the worse of two detections. None means the default of that library."""

    def __post_init__(self) -> None:
        if self.pooling is not None and self.pooling not in POOLING_MODES:
            raise InputError(
                f"'{self.pooling}' is not a pooling mode.", choices_hint(self.pooling, POOLING_MODES, "Modes")
            )
        if self.threshold is not None and not 0 <= self.threshold <= 1:
            raise InputError(f"--threshold is {self.threshold}.", "Give a score from 0 to 1.")
        if self.iou is not None and not 0 <= self.iou <= 1:
            raise InputError(f"--iou is {self.iou}.", "Give an overlap from 0 to 1.")

    def check_used_by(self, task: TaskName) -> None:
        """Refuse a setting that this task would ignore."""
        users = {
            "--pooling": (self.pooling is not None, TaskName.EMBEDDING),
            "--normalize": (self.normalize, TaskName.EMBEDDING),
            "--threshold": (self.threshold is not None, TaskName.DETECTION),
            "--iou": (self.iou is not None, TaskName.DETECTION),
        }
        for flag, (is_given, user) in users.items():
            if is_given and task is not user:
                raise InputError(f"{flag} is for {user}, and the task is {task}.", f"Drop it, or add --task {user}.")
