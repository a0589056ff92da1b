"""How much accuracy a user is willing to lose."""

import fnmatch
import math
from collections.abc import Sequence
from dataclasses import dataclass

from modelgym_cli.errors import InputError, choices_hint


@dataclass(frozen=True)
class Budget:
    """The limits that a user sets on an engine's accuracy. Each replaces the default that it names."""

    max_error: float | None = None
    """The limit on the worst sample's relative L2 error."""
    min_agreement: float | None = None
    """The share of answers, such as top classes or matched boxes, that must be the source's."""
    min_cosine: float | None = None
    """The limit on the worst sample's cosine similarity."""
    ignore_output: Sequence[str] = ()
    """Globs over the names of outputs that are not judged."""

    def __post_init__(self) -> None:
        globs = (self.ignore_output,) if isinstance(self.ignore_output, str) else tuple(self.ignore_output)
        object.__setattr__(self, "ignore_output", globs)
        if self.max_error is not None and not 0 < self.max_error < math.inf:
            raise InputError(f"--max-error is {self.max_error}.", "Give a positive number, such as 0.01.")
        if self.min_agreement is not None and not 0 < self.min_agreement <= 1:
            raise InputError(f"--min-agreement is {self.min_agreement}.", "Give a share up to 1, such as 0.99.")
        if self.min_cosine is not None and not 0 < self.min_cosine <= 1:
            raise InputError(f"--min-cosine is {self.min_cosine}.", "Give a number up to 1, such as 0.999.")

    def __str__(self) -> str:
        limits = []
        if self.max_error is not None:
            limits.append(f"error up to {self.max_error:g}")
        if self.min_cosine is not None:
            limits.append(f"cosine of {self.min_cosine:g}")
        if self.min_agreement is not None:
            limits.append(f"agreement of {self.min_agreement:.1%}")
        return " and ".join(limits)

    def miss(self, error: float, agreement: float | None, cosine: float | None = None) -> str | None:
        """Return how an engine misses the budget, or None if it is within it.

        Args:
            error: The worst sample's relative L2 error.
            agreement: The share of unchanged answers. None counts as 0.
            cosine: The worst sample's cosine similarity. None counts as 0.
        """
        if self.max_error is not None and error > self.max_error:
            return f"its error of {error:.2g} is over {self.max_error:g}"
        if self.min_cosine is not None and (cosine or 0) < self.min_cosine:
            return f"its cosine of {cosine or 0:.6f} is under {self.min_cosine:g}"
        if self.min_agreement is not None and (agreement or 0) < self.min_agreement:
            return f"it agrees on {agreement or 0:.1%}, under {self.min_agreement:.1%}"
        return None

    def judged_outputs(self, names: Sequence[str]) -> list[str]:
        """Return those of a model's output `names` that are not ignored. A glob must match one, and leave one."""
        ignored: set[str] = set()
        for glob in self.ignore_output:
            matches = [name for name in names if name == glob or fnmatch.fnmatchcase(name, glob)]
            if not matches:
                raise InputError(f"--ignore-output {glob} matches no output.", choices_hint(glob, names, "Outputs"))
            ignored.update(matches)
        judged = [name for name in names if name not in ignored]
        if ignored and not judged:
            raise InputError("--ignore-output leaves no output to check.", "Ignore fewer of them.")
        return judged

    def to_flags(self) -> list[str]:
        """Return the flags that give this budget."""
        limits = {"max-error": self.max_error, "min-cosine": self.min_cosine, "min-agreement": self.min_agreement}
        flags = [f"--{name}={value}" for name, value in limits.items() if value is not None]
        return flags + [f"--ignore-output={glob}" for glob in self.ignore_output]
