"""The report of `mgym doctor --self-test`."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from modelgym_cli.compat.python import StrEnum
from modelgym_cli.errors import InputError
from modelgym_cli.files.inputs import StrPath, read_head
from modelgym_cli.files.json_records import from_record
from modelgym_cli.files.outputs import atomic_write

FORMAT_VERSION = 1


class Status(StrEnum):
    """What became of one engine."""

    PASSED = "passed"
    FAILED = "failed"
    """It was wrong, or a step failed, crashed or hung."""
    BUILT = "built"
    """It was built and its graph is right, but there is no GPU to run it on."""
    SKIPPED = "skipped"
    """The GPU or the SDK lacks its precision."""


@dataclass(frozen=True)
class SelfTestRow:
    """One seeded graph in one precision, with or without the speed rewrites."""

    graph: str
    """'packed', 'decoder', 'encoder' or 'convolutional'."""
    precision: str
    """The precision that was asked for."""
    rewrites: bool
    """Whether the speed rewrites were applied."""
    status: Status
    """'passed', 'failed', 'skipped', or 'built' where there is no GPU."""
    engine_ran: bool = False
    """Whether the engine gave results, right or wrong."""
    error: float | None = None
    """The relative L2 error of the output that is nearest to its limit. If no engine ran, it is the graph's."""
    limit: float | None = None
    """The limit on that error."""
    gpu_ms: float | None = None
    """The median GPU time of one run."""
    detail: str = ""
    """Why it failed or was skipped, or which layers of an 8-bit engine compute in float."""

    @property
    def name(self) -> str:
        """A name such as 'encoder-fp16-rewritten' or 'decoder-int8-plain'."""
        return f"{self.graph}-{self.precision}-{'rewritten' if self.rewrites else 'plain'}"


@dataclass(frozen=True)
class SelfTestReport:
    """What a self-test found. It is true only if an engine ran and no row failed."""

    date: str
    """The day of the run, as YYYY-MM-DD."""
    platform: str
    """The operating system and the processor's architecture."""
    versions: Mapping[str, str]
    """The version of mgym, Python and each installed package that `doctor` lists."""
    sdk: Mapping[str, str]
    """The SDK's `name` and `version`."""
    gpu: Mapping[str, Any] | None
    """The GPU, if there is one."""
    seed: int
    """The seed of the weights and the inputs."""
    seconds: float
    """How long the whole test took."""
    rows: tuple[SelfTestRow, ...]
    """One row for each engine."""

    @property
    def engine_ran(self) -> bool:
        """Whether any engine gave results."""
        return any(row.engine_ran for row in self.rows)

    @property
    def passed(self) -> bool:
        """Whether an engine ran and no row failed."""
        return self.engine_ran and all(row.status != Status.FAILED for row in self.rows)

    def __bool__(self) -> bool:
        return self.passed

    def to_json(self) -> dict[str, Any]:
        """Return the content of a report file."""
        return {"format_version": FORMAT_VERSION, "passed": self.passed, "engine_ran": self.engine_ran, **asdict(self)}

    def save(self, path: StrPath) -> None:
        """Write the report to `path` as JSON, which `read_self_test` opens."""
        with atomic_write(Path(path)) as file:
            file.write(json.dumps(self.to_json(), indent=2, allow_nan=False).encode() + b"\n")


def read_self_test(path: StrPath) -> SelfTestReport:
    """Read a self-test's report.

    Args:
        path: A file that `mgym doctor --self-test -o` or `SelfTestReport.save` wrote.
    """
    read_head(Path(path), "self-test report")
    try:
        record = json.loads(Path(path).read_bytes())
        version = record["format_version"]
        if version <= FORMAT_VERSION:
            return from_record(record, SelfTestReport)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(
            f"{path} is not a self-test report ({error!r}).", "Make one with mgym doctor --self-test -o FILE.json."
        ) from error
    raise InputError(f"{path} has format {version}; this mgym reads up to {FORMAT_VERSION}.", "Upgrade mgym.")
