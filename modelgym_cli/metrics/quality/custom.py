"""Makes a metric of a user's own function."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelgym_cli.errors import InputError
from modelgym_cli.files.user_code import explaining_errors, importing_beside, load_function
from modelgym_cli.metrics.quality.metric import Metric, WeightedScore
from modelgym_cli.tensors.feeds import Array


def custom_metric(file: Path, name: str) -> Metric:
    """Load `function(labels, answers) -> float`. Higher is better, unless it has `lower_is_better` set."""
    with importing_beside(file), explaining_errors(file):
        function = load_function(file, name)

    def prepare(labels: Sequence[Any], answers: Sequence[Any]) -> WeightedScore:
        def score(weights: Array) -> float:
            drawn = np.repeat(np.arange(len(labels)), weights).tolist()
            with importing_beside(file), explaining_errors(file):
                value = function([labels[index] for index in drawn], [answers[index] for index in drawn])
            try:
                return float(value)
            except (TypeError, ValueError):
                raise InputError(f"{file}:{name} returned a {type(value).__name__}.", "Return one number.") from None

        return score

    is_loss = bool(getattr(function, "lower_is_better", False))
    return Metric(name=f"{file}:{name}", description=name, prepare=prepare, lower_is_better=is_loss)
