"""Judges the values in a project file whose flags belong to no option group, as their commands would.

A command may find a wrong value only after it has loaded the model. Here that would cost every step before it.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from modelgym_cli.cli.bench import parse_batch_sizes
from modelgym_cli.cli.build import parse_meta
from modelgym_cli.errors import InputError
from modelgym_cli.export.tasks import tasks_named
from modelgym_cli.settings.bench import backend_names, check_batch_sizes
from modelgym_cli.settings.builder import KNOWN_CHOICES, check_known_choice
from modelgym_cli.settings.dynamic_axes import parse_dynamic_axes
from modelgym_cli.settings.export import OLDEST_OPSET, exporter_named
from modelgym_cli.settings.flags import check_at_least
from modelgym_cli.settings.gate import metric_named
from modelgym_cli.settings.precision import CalibrationMethod
from modelgym_cli.settings.tasks import AnswerOptions, task_named
from modelgym_cli.trt.sdk import sdk_choice

# By the name of a command's parameter, a function that raises InputError for a wrong value.
ValueChecks = Mapping[str, Callable[[Any], object]]

_LEAST = {"seq_len": 1, "samples": 1, "runs": 1, "seed": 0, "atol": 0, "rtol": 0, "opset": OLDEST_OPSET}


def _check_backends(texts: Sequence[str]) -> None:
    if "trt" not in backend_names(texts):
        raise InputError("It leaves out trt, so the engine would not be timed.", "Add trt, or drop the key.")


VALUE_CHECKS: ValueChecks = {
    **{name: partial(check_at_least, name, least=least) for name, least in _LEAST.items()},
    **{name: partial(check_known_choice, name) for name in KNOWN_CHOICES},
    "task": tasks_named,
    "exporter": exporter_named,
    "dynamic_axis": parse_dynamic_axes,
    "method": CalibrationMethod,
    "sdk": sdk_choice,
    "meta": parse_meta,
    "metric": metric_named,
    "pooling": lambda mode: AnswerOptions(pooling=mode),
    "backends": _check_backends,
    "batch_sizes": lambda texts: check_batch_sizes(parse_batch_sizes(texts)),
}
# `export` and `eval` know different tasks.
EVAL_VALUE_CHECKS: ValueChecks = {**VALUE_CHECKS, "task": task_named}
