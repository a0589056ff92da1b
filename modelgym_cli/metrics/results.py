"""The verdict on one output."""

from dataclasses import dataclass, field
from typing import Any

from modelgym_cli.metrics.expected import OutputKind


@dataclass(frozen=True)
class OutputResult:
    """How one output compared with its reference in one stage."""

    name: str
    """The output's name."""
    passed: bool
    """Whether it kept to its limits."""
    max_abs_error: float | None
    """The largest difference in any one value."""
    relative_l2: float | None
    """The worst sample's relative L2 error, in the part of the output where it is worst."""
    cosine: float | None
    """The worst sample's cosine similarity."""
    top1_agreement: float | None
    """The share of top classes that are the reference's, for an output that holds class scores."""
    limit: float | None
    """The limit on `relative_l2`. It is None where the comparison is exact, or goes by --atol and --rtol."""
    worst_case: str | None
    """The case and row that failed, or else that were furthest off."""
    problem: str | None
    """Why it failed."""
    sample_errors: tuple[float, ...] = field(default=(), repr=False)
    """Each sample's relative L2 error."""
    kind: OutputKind = OutputKind.VALUES
    """What the output was taken to be."""
    agreement: float | None = None
    """The share of answers that are the reference's: top classes, pairs in order, matched boxes or discrete values."""

    def to_json(self) -> dict[str, Any]:
        """Return the output as `mgym verify --json` prints it."""
        record = {key: value for key, value in vars(self).items() if key != "sample_errors"}
        return record | {"kind": str(self.kind)}
