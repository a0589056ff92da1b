"""What a search tried, and what it chose."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from modelgym_cli.compat.python import StrEnum
from modelgym_cli.settings.budget import Budget

DEFAULT_MAX_ERROR = 0.01


class CandidateStatus(StrEnum):
    """Where a candidate stands. No candidate of a finished search is pending."""

    PENDING = "pending"
    WON = "won"
    SLOWER = "slower"
    INACCURATE = "inaccurate"
    FAILED = "failed"
    SKIPPED = "skipped"


@dataclass
class Candidate:
    """One build that a search tried, with what was measured of it. A measurement that was not made is None."""

    name: str
    """Such as 'fp16 pinned'."""
    flags: tuple[str, ...]
    """The flags of `mgym build` that set it apart from the other candidates."""
    status: CandidateStatus = CandidateStatus.PENDING
    """Whether it won, or how it lost. 'skipped' means that the time limit came first."""
    reason: str = ""
    """Why it lost."""
    error: float | None = None
    """The worst sample's relative L2 error."""
    agreement: float | None = None
    """The share of top classes in the first output that are unchanged."""
    latency_ms: float | None = None
    """The mean GPU time for one of the data's batches."""
    bytes: int | None = None
    """The size of its engine."""
    throughput: Mapping[str, float] = field(default_factory=dict)
    """Samples per second of GPU time, by batch size."""
    sample_errors: tuple[float, ...] = ()
    """Each sample's relative L2 error in the worst output."""
    resumed: bool = False
    """Whether its engine was there from an earlier run."""
    cosine: float | None = None
    """The worst sample's cosine similarity."""
    score: float | None = None
    """Its score on the labelled data."""
    drop: float | None = None
    """By how much that is worse than the source's."""

    def lose(self, status: CandidateStatus, reason: str) -> None:
        """Take the candidate out of the search.

        Args:
            status: How it lost.
            reason: Why, as a clause such as 'it takes 1.30 times as long'.
        """
        self.status = status
        self.reason = reason

    def to_json(self) -> dict[str, Any]:
        """Return the candidate as `mgym tune --json` prints it."""
        record = asdict(self)
        record["status"] = str(self.status)
        del record["sample_errors"]
        return record


@dataclass(frozen=True)
class TuneResult:
    """What a search found. It is true if some candidate fits the budget."""

    model: Path
    """The ONNX file that was tuned."""
    budget: Budget
    """The accuracy that was asked for."""
    candidates: tuple[Candidate, ...]
    """Every candidate, in the order tried."""
    engine: Path | None
    """The winner's engine, or None if nothing fits the budget."""
    command: str | None
    """The `mgym build` line that makes the winner again."""
    calibration_samples: int
    """How many samples were used to calibrate."""
    checked_samples: int
    """How many other samples the accuracy was measured on."""
    batch: int
    """The number of rows in the batches that were timed."""
    notes: tuple[str, ...] = ()
    """What else the user should know about the search."""
    max_drop: float | None = None
    """The limit on the drop of the metric on labelled data, if one was set."""
    metric: str | None = None
    """That metric, such as 'accuracy' or 'nDCG@10'."""
    source_score: float | None = None
    """The source's score by it."""

    @property
    def limits(self) -> str:
        """The budget and the limit on the drop, in words."""
        gate = "" if self.max_drop is None else f"a drop in {self.metric} of up to {self.max_drop:g}"
        return " and ".join(filter(None, [str(self.budget), gate]))

    @property
    def winner(self) -> Candidate | None:
        """The fastest candidate within the budget, if there is one."""
        return next((each for each in self.candidates if each.status == CandidateStatus.WON), None)

    @property
    def nearest(self) -> Candidate | None:
        """The candidate with the least drop, else the least error, or the best agreement if that is the only limit."""
        if scored := [each for each in self.candidates if each.drop is not None]:
            return min(scored, key=lambda each: each.drop or 0)
        measured = [each for each in self.candidates if each.error is not None]
        if self.budget.max_error is None:
            return min(measured, key=lambda each: (-(each.agreement or 0), each.error), default=None)
        return min(measured, key=lambda each: each.error or 0, default=None)

    @property
    def passed(self) -> bool:
        """Whether some candidate fits the budget."""
        return self.winner is not None

    def __bool__(self) -> bool:
        return self.passed

    def to_json(self) -> dict[str, Any]:
        """Return the result as `mgym tune --json` prints it."""
        return {
            "passed": self.passed,
            **asdict(self),
            "model": str(self.model),
            "engine": str(self.engine) if self.engine else None,
            "winner": self.winner.name if self.winner else None,
            "nearest": self.nearest.name if self.nearest and not self.winner else None,
            "candidates": [each.to_json() for each in self.candidates],
        }
