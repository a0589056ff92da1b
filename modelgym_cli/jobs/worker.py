"""The child's side of a job: runs the step that a job file names, and prints one JSON document."""

import inspect
import itertools
import json
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn, TextIO

from modelgym_cli.errors import InputError, MgymError, choices_hint
from modelgym_cli.jobs.failures import explain_failure
from modelgym_cli.jobs.job import TASK_LINE, Job, Outcome
from modelgym_cli.jobs.process import PARENT_VARIABLE, die_with_parent
from modelgym_cli.progress import Reporter, reporting_to

# A step takes JSON values as keywords. It returns its result, or an Outcome if it chooses its own exit code.
Step = Callable[..., Mapping[str, Any] | Outcome]


def serve(steps: Mapping[str, Step]) -> NoReturn:
    """Run the job file that the command line names, print its result, and end the process."""
    if PARENT_VARIABLE in os.environ:
        die_with_parent(int(os.environ[PARENT_VARIABLE]))
    with _reserve_stdout() as output:
        try:
            outcome = _run(steps, sys.argv[1:])
        except MgymError as error:
            outcome = Outcome.of_error(error)
        except Exception as error:
            traceback.print_exception(error)
            outcome = Outcome.of_error(explain_failure(error, "The job's log has the traceback."))
        output.write(json.dumps(outcome.result))
    sys.stdout.flush()
    sys.stderr.flush()
    # Libraries' exit handlers can only add crashes: everything of ours is closed by now.
    os._exit(outcome.exit_code)


def _reserve_stdout() -> TextIO:
    """Return the real stdout, and from now on send what Python or native code prints to stderr."""
    output = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return output


def _run(steps: Mapping[str, Step], command_line: list[str]) -> Outcome:
    if len(command_line) != 1:
        raise InputError("A worker runs one job.", "Give the path of one job file.")
    job = Job.load(Path(command_line[0]))
    if job.step not in steps:
        raise InputError(f"'{job.step}' is not a step.", choices_hint(job.step, steps, "Steps"))
    step = steps[job.step]
    signature = inspect.signature(step)
    try:
        signature.bind(**job.arguments)
    except TypeError as error:
        raise InputError(
            f"The step '{job.step}' cannot take these arguments: {error}.",
            f"It takes: {', '.join(signature.parameters)}.",
        ) from error
    with reporting_to(_TaskLog()):
        result = step(**job.arguments)
    return result if isinstance(result, Outcome) else Outcome(result=result)


class _TaskLog(Reporter):
    """Writes the current task to stderr, where the runner finds it if this process dies."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._running: dict[int, str] = {}

    def start(self, description: str, total: int | None, *, minor: bool = False) -> int:
        task = next(self._numbers)
        if not minor:
            self._running[task] = description
            self._write()
        return task

    def finish(self, task: int) -> None:
        if self._running.pop(task, None) is not None:
            self._write()

    def _write(self) -> None:
        newest = next(reversed(self._running.values()), "")
        print(f"{TASK_LINE}{newest}", file=sys.stderr, flush=True)
