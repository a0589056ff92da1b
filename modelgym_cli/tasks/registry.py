"""Lists the class that answers each task, and finds out which task a model is for."""

from modelgym_cli.data.processor import Processor
from modelgym_cli.data.sentence_config import read_modules
from modelgym_cli.settings.tasks import TaskName, task_of_export
from modelgym_cli.tasks.ctc import Ctc
from modelgym_cli.tasks.detection import ObjectDetection
from modelgym_cli.tasks.embedding import Embedding
from modelgym_cli.tasks.image_classification import ImageClassification
from modelgym_cli.tasks.raw import Raw
from modelgym_cli.tasks.reranking import Reranking
from modelgym_cli.tasks.task import Task
from modelgym_cli.tasks.text_classification import TextClassification
from modelgym_cli.tasks.token_classification import TokenClassification
from modelgym_cli.tensors.signature import Signature

TASKS: dict[TaskName, type[Task]] = {
    TaskName.EMBEDDING: Embedding,
    TaskName.RERANKING: Reranking,
    TaskName.TEXT_CLASSIFICATION: TextClassification,
    TaskName.TOKEN_CLASSIFICATION: TokenClassification,
    TaskName.IMAGE_CLASSIFICATION: ImageClassification,
    TaskName.DETECTION: ObjectDetection,
    TaskName.CTC: Ctc,
    TaskName.RAW: Raw,
}

# How the names of transformers' classes end.
_HEADS = {
    "ForSequenceClassification": TaskName.TEXT_CLASSIFICATION,
    "ForTokenClassification": TaskName.TOKEN_CLASSIFICATION,
    "ForImageClassification": TaskName.IMAGE_CLASSIFICATION,
    "ForObjectDetection": TaskName.DETECTION,
    "ForCTC": TaskName.CTC,
}


def detect_task(recorded: str | None, signature: Signature, processor: Processor) -> TaskName:
    """Return the task that `export` recorded, or else the one that the files beside a foreign model state."""
    task = task_of_export(recorded) if recorded else _task_of_foreign_model(signature, processor)
    # transformers has no class of its own for a reranker: it is a classifier with one score.
    if task is TaskName.TEXT_CLASSIFICATION and signature.outputs[0].axes[1:] == (1,):
        return TaskName.RERANKING
    return task


def _task_of_foreign_model(signature: Signature, processor: Processor) -> TaskName:
    outputs = {spec.name for spec in signature.outputs}
    if "sentence_embedding" in outputs:
        return TaskName.EMBEDDING
    if outputs & {"last_hidden_state", "token_embeddings"} and "Pooling" in read_modules(processor):
        return TaskName.EMBEDDING
    if processor.config().get("model_type") == "yolo":
        return TaskName.DETECTION
    # A config.json may lie beside a file that was exported without the head.
    if "logits" in outputs:
        for architecture in processor.config().get("architectures") or ():
            for ending, task in _HEADS.items():
                if architecture.endswith(ending):
                    return task
    return TaskName.RAW
