"""The options of a `Pipeline`, which `run` and `package --raw` share."""

from typing import Annotated, Any

from modelgym_cli.cli.groups import Options
from modelgym_cli.cli.options import option
from modelgym_cli.settings.tasks import TaskName


def answer_options(
    batch_size: Annotated[
        int | None, option(None, "--batch-size", metavar="N", help="The most samples in one run.")
    ] = None,
    task: Annotated[
        str | None,
        option("Answers", "--task", metavar="NAME", help=f"One of {', '.join(TaskName)}.", default="the model's"),
    ] = None,
    output_name: Annotated[
        str | None,
        option("Answers", "--output-name", metavar="NAME", help="The output to use, if the model has several."),
    ] = None,
    pooling: Annotated[
        str | None,
        option("Answers", "--pooling", metavar="MODE", help="Pool token vectors into an embedding: mean, cls or max."),
    ] = None,
    normalize: Annotated[bool, option("Answers", "--normalize", help="Scale embeddings to length 1.")] = False,
    threshold: Annotated[
        float | None, option("Answers", "--threshold", metavar="X", help="The lowest score of a detection to keep.")
    ] = None,
    iou: Annotated[
        float | None, option("Answers", "--iou", metavar="X", help="The overlap above which NMS drops a detection.")
    ] = None,
    seq_len: Annotated[
        int | None, option("Data", "--seq-len", metavar="N", help="Cut texts to N tokens.", default="the model's limit")
    ] = None,
) -> dict[str, Any]:
    """Collect the flags that say how to answer, by the names of `Pipeline`'s arguments."""
    return {
        "batch_size": batch_size,
        "task": task,
        "output_name": output_name,
        "pooling": pooling,
        "normalize": normalize,
        "threshold": threshold,
        "iou": iou,
        "max_tokens": seq_len,
    }


AnswerFlags = Annotated[dict[str, Any], Options(answer_options)]
