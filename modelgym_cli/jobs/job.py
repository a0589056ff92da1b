"""A job, its file and its outcome: what a runner and a worker pass each other."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelgym_cli.compat.python import Self
from modelgym_cli.errors import InputError, MgymError, ToolError, first_line
from modelgym_cli.files.outputs import atomic_write

FORMAT_VERSION = 1
# A worker logs this and its current task whenever that changes, so that a crash can be placed.
TASK_LINE = "Current task: "

_FORMAT_HINT = 'A job file holds {"step": NAME, "arguments": {...}}.'


@dataclass(frozen=True, kw_only=True)
class Job:
    """One step for a worker to run."""

    step: str
    arguments: Mapping[str, Any]
    """The step's keyword arguments, as JSON values."""
    depends_on: str = ""
    """A text that changes with the content of the files that the arguments name."""
    makes: Path | None = None
    """The job's output. If it is gone, the job runs again."""
    is_retried: bool = False
    """Whether the job runs again after it failed in an earlier run."""

    @property
    def key(self) -> str:
        """A file name that is the same for two jobs that give the same result."""
        text = json.dumps([self.step, self.arguments, self.depends_on], sort_keys=True)
        return f"{self.step}-{hashlib.sha256(text.encode()).hexdigest()[:16]}"

    def save(self, path: Path) -> None:
        """Write the job file, which holds all that a worker needs."""
        record = {"format_version": FORMAT_VERSION, "step": self.step, "arguments": self.arguments}
        with atomic_write(path) as file:
            file.write(json.dumps(record, indent=2).encode())

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a job file. One with no `format_version` has version 1."""
        try:
            record = json.loads(path.read_bytes())
            version = record.get("format_version", 1)
            if version <= FORMAT_VERSION:
                return cls(step=str(record["step"]), arguments={**record["arguments"]})
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            reason = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
            raise InputError(f"Cannot read the job file {path}: {reason}.", _FORMAT_HINT) from error
        raise InputError(f"{path} has job format {version}; this mgym reads up to {FORMAT_VERSION}.", "Upgrade mgym.")


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How a job ended."""

    result: Mapping[str, Any]
    """The JSON document that the job printed. It has `error` if the job failed."""
    exit_code: int = 0
    is_resumed: bool = False
    """Whether the result comes from an earlier run."""

    @classmethod
    def of_error(cls, error: MgymError) -> Self:
        """Return the outcome of a job that failed with this error."""
        return cls(result={"error": {"message": error.message, "hint": error.hint}}, exit_code=error.exit_code)

    @property
    def failure(self) -> str | None:
        """The error's message, or None if the job succeeded."""
        message: str | None = self.result.get("error", {}).get("message")
        return message

    def to_error(self) -> MgymError:
        """Return a failed job's error, in the class that has its exit code."""
        classes = {kind.exit_code: kind for kind in MgymError.__subclasses__()}
        error = self.result["error"]
        return classes.get(self.exit_code, ToolError)(error["message"], error["hint"])
