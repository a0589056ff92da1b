"""Lists the tasks that `export` knows, and detects which one a checkpoint was trained for."""

from dataclasses import dataclass
from typing import Any

from modelgym_cli.errors import InputError, choices_hint


@dataclass(frozen=True, kw_only=True)
class Task:
    """What a model is used for, which decides the class that loads it and the outputs that are exported."""

    name: str
    head: str = ""
    """What follows AutoModelFor in the name of transformers' class for it. It is empty for a model with no head."""
    outputs: tuple[str, ...] = ("logits",)
    """The outputs to export, as far as a model gives them."""
    class_suffixes: tuple[str, ...] = ()
    """The endings of class names that transformers does not list: older ones, and those of remote code."""

    @property
    def auto_class(self) -> Any:
        """The transformers class that loads a checkpoint for this task."""
        # `make` checks a task's name where transformers is not installed, or would take seconds to load.
        from transformers.models.auto import modeling_auto

        return getattr(modeling_auto, f"AutoModelFor{self.head}" if self.head else "AutoModel")

    def supports(self, config: Any) -> bool:
        """Return whether transformers has a class for this task and this kind of model."""
        return type(config) in self.auto_class._model_mapping

    def lists_class(self, class_name: str, model_type: str) -> bool:
        """Return whether transformers lists the class under this task, without importing it."""
        listed = self.auto_class._model_mapping._model_mapping.get(model_type, ())
        if isinstance(listed, str):
            return class_name == listed
        return class_name in listed


SENTENCE_EMBEDDING = Task(name="sentence-embedding", outputs=("last_hidden_state",))
FEATURES = Task(name="feature-extraction", outputs=("last_hidden_state", "pooler_output"), class_suffixes=("Model",))
TEXT_GENERATION = Task(name="text-generation", head="CausalLM", class_suffixes=("ForCausalLM", "LMHeadModel"))
IMAGE_TO_TEXT = Task(name="image-to-text", head="ImageTextToText")
IMAGE_TEXT_PAIRS = Task(
    name="zero-shot-image-classification",
    head="ZeroShotImageClassification",
    outputs=("logits_per_image", "image_embeds", "text_embeds"),
)
TEXT_TO_TEXT = Task(name="text2text-generation", head="Seq2SeqLM")
SPEECH_TO_TEXT = Task(name="speech-to-text", head="SpeechSeq2Seq")
_IMAGE_CLASSIFICATION = Task(
    name="image-classification", head="ImageClassification", class_suffixes=("ForImageClassification",)
)
_CTC = Task(name="ctc", head="CTC")
_SEGMENTATIONS = (
    Task(name="semantic-segmentation", head="SemanticSegmentation"),
    Task(name="panoptic-segmentation", head="ImageSegmentation", outputs=("logits", "pred_boxes", "pred_masks")),
    Task(
        name="universal-segmentation",
        head="UniversalSegmentation",
        outputs=("class_queries_logits", "masks_queries_logits"),
    ),
)
# A class that serves two tasks is taken for the first.
_TASKS = (
    SPEECH_TO_TEXT,
    IMAGE_TO_TEXT,
    TEXT_TO_TEXT,
    IMAGE_TEXT_PAIRS,
    Task(name="text-classification", head="SequenceClassification", class_suffixes=("ForSequenceClassification",)),
    Task(name="token-classification", head="TokenClassification", class_suffixes=("ForTokenClassification",)),
    Task(
        name="question-answering",
        head="QuestionAnswering",
        outputs=("start_logits", "end_logits"),
        class_suffixes=("ForQuestionAnswering",),
    ),
    Task(name="fill-mask", head="MaskedLM", class_suffixes=("ForMaskedLM", "ForPreTraining")),
    _IMAGE_CLASSIFICATION,
    Task(name="object-detection", head="ObjectDetection", outputs=("logits", "pred_boxes")),
    *_SEGMENTATIONS,
    Task(name="depth-estimation", head="DepthEstimation", outputs=("predicted_depth",)),
    Task(name="audio-classification", head="AudioClassification"),
    _CTC,
    TEXT_GENERATION,
    FEATURES,
    SENTENCE_EMBEDDING,
)
_ALIASES = {
    "causal-lm": TEXT_GENERATION.name,
    "image-feature-extraction": FEATURES.name,
    "image-text-to-text": IMAGE_TO_TEXT.name,
    "masked-lm": "fill-mask",
    "ner": "token-classification",
    "reranking": "text-classification",
    "sentence-similarity": SENTENCE_EMBEDDING.name,
    "sentiment-analysis": "text-classification",
    "seq2seq-lm": TEXT_TO_TEXT.name,
    "sequence-classification": "text-classification",
    "summarization": TEXT_TO_TEXT.name,
    "text-ranking": "text-classification",
    "text-to-text": TEXT_TO_TEXT.name,
    "translation": TEXT_TO_TEXT.name,
}
# The Hub's names for tasks that transformers splits by the kind of model.
_FAMILIES = {"automatic-speech-recognition": (SPEECH_TO_TEXT, _CTC), "image-segmentation": _SEGMENTATIONS}


def tasks_named(name: str) -> tuple[Task, ...]:
    """Return the tasks that a `--task` value can mean. Only a few of the Hub's names mean more than one."""
    spelling = name.lower().replace("_", "-")
    tasks: dict[str, tuple[Task, ...]] = {task.name: (task,) for task in _TASKS} | _FAMILIES
    if found := tasks.get(_ALIASES.get(spelling, spelling)):
        return found
    raise InputError(f"'{name}' is not a task that mgym exports.", choices_hint(spelling, tasks, "Tasks"))


def task_for(config: Any, asked: tuple[Task, ...], has_pooling: bool) -> Task:
    """Return the one of the `asked` tasks that suits the model, or with none asked the one it was trained for."""
    if asked:
        return next((task for task in asked if task.supports(config)), asked[0])
    # Pooling comes first: some sentence encoders claim a head that their checkpoint lacks.
    if has_pooling:
        return SENTENCE_EMBEDDING
    if config.model_type == "timm_wrapper":
        return _IMAGE_CLASSIFICATION if config.num_labels else FEATURES
    return _task_from_class_name(config)


def _task_from_class_name(config: Any) -> Task:
    class_name = config.architectures[0] if config.architectures else "Model"
    for task in _TASKS:
        if task.lists_class(class_name, config.model_type):
            return task
    has_remote_code = bool(getattr(config, "auto_map", None))
    for task in _TASKS:
        if class_name.endswith(task.class_suffixes):
            return task if task.supports(config) or has_remote_code else FEATURES
    raise InputError(
        f"mgym has no task for a {class_name}.",
        choices_hint("", [task.name for task in _TASKS], "Choose one with --task"),
    )
