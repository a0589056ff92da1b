"""Chooses what to suggest after a failed export, so that no hint offers a flag that was given or does not apply."""

from collections.abc import Collection

from modelgym_cli.export.components import has_several_towers
from modelgym_cli.export.job import ExportJob

_FLAG_THAT_FIXES = {
    "batch": "--no-dynamic-batch",
    "sequence": "--no-dynamic-seq",
    "encoder_sequence": "--no-dynamic-seq",
}


def after_tracing_failed(job: ExportJob, dynamic_axes: Collection[str]) -> str:
    """Return the hint for a model that PyTorch could not trace with these axes dynamic."""
    sentences = [
        "A branch or a size that depends on a tensor's values cannot be traced: use torch.where or torch.cond."
    ]
    if flags := _flags_that_fix(job, dynamic_axes):
        sentences.append(f"Fixed shapes may help: {', '.join(flags)}.")
    if job.component is None and has_several_towers(job.module):
        sentences.append("--component exports one tower alone.")
    return " ".join([*sentences, "-v shows PyTorch's own log."])


def after_mismatch(job: ExportJob, dynamic_axes: Collection[str]) -> str:
    """Return the hint for a graph whose results are not PyTorch's."""
    sentences = []
    if dynamic_axes:
        remedies = [*_flags_that_fix(job, dynamic_axes), "other limits for an axis with --dynamic-axis"]
        sentences.append(f"The trace may have frozen a size. Try {', or '.join(remedies)}.")
    sentences.append("The model may be random, or need particular inputs.")
    # mgym makes the examples for a model that has a task.
    if job.task is None:
        sentences.append("Give it real samples as its example inputs.")
    return " ".join(sentences)


def _flags_that_fix(job: ExportJob, dynamic_axes: Collection[str]) -> list[str]:
    """Return the flags that would fix these axes. One that the user stated as dynamic cannot be fixed too."""
    free = set(dynamic_axes) - job.stated_axes.keys()
    return sorted({flag for axis, flag in _FLAG_THAT_FIXES.items() if axis in free})
