"""What an evaluation found."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ChangedAnswer:
    """A sample that the candidate answers differently from the source."""

    place: str
    """Where the sample is in the data: a file and line, a file, or a query's id."""
    text: str
    """The start of the sample, if it is a text."""
    label: str
    """The right answer."""
    source: str
    """The source's answer."""
    candidate: str
    """The candidate's answer."""
    effect: str
    """'worse', 'better' or 'neither', by the task's own metric on this sample alone."""


@dataclass(frozen=True, kw_only=True)
class EvalResult:
    """The scores of the source and the candidate. It is true if the candidate passed."""

    task: str
    """The task whose answers were scored."""
    metric: str
    """The metric's name, as `--metric` takes it."""
    description: str
    """Which metric of that name it is, such as 'nDCG@10'."""
    lower_is_better: bool
    """Whether the metric counts errors."""
    samples: int
    """How many samples were scored. For retrieval, they are the queries."""
    source: float
    """The source's score."""
    candidate: float
    """The candidate's score. It is NaN if its outputs were not finite."""
    drop: float
    """By how much the candidate is worse. It is negative if the candidate is better."""
    interval: tuple[float, float]
    """The drop's 95% interval, from a paired bootstrap over the samples."""
    max_drop: float | None
    """The limit on the drop, if one was set."""
    problem: str | None
    """Why the candidate failed, or None if it passed."""
    source_at_chance: bool
    """Whether the source scores not clearly better than with shuffled labels, so that a pass shows little."""
    candidate_name: str
    """What was scored as the candidate."""
    engine_ran: bool
    """Whether that was an engine, and not a graph on the CPU."""
    truncated: int
    """How many texts were cut to the longest sequence, for both models alike."""
    seed: int
    """The seed of the resamples, and of the choice of samples."""
    changed: tuple[ChangedAnswer, ...]
    """Every sample whose answer changed, those that got worse first."""
    notes: tuple[str, ...]
    """What else the user should know."""

    @property
    def passed(self) -> bool:
        """Whether the candidate has a score, and lost no more than `max_drop`."""
        return self.problem is None

    def __bool__(self) -> bool:
        return self.passed

    def count(self, effect: str) -> int:
        """Return how many of the changed answers have this `effect`."""
        return sum(change.effect == effect for change in self.changed)

    def to_json(self) -> dict[str, Any]:
        """Return the result as `mgym eval --json` prints it."""
        return {"passed": self.passed, **asdict(self)}
