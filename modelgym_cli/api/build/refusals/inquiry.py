"""The build's side of explaining a refusal. The work is a job, since TensorRT may crash or hang on a trial."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from modelgym_cli.errors import InputError, MgymError, Refusal, ToolError
from modelgym_cli.files.outputs import scratch_folder
from modelgym_cli.formats.rewrite_report import Measurements
from modelgym_cli.jobs.job import Job
from modelgym_cli.jobs.process import LAST_WORDS
from modelgym_cli.jobs.runner import JobRunner
from modelgym_cli.settings.build import BuildSpec

LIMIT_VARIABLE = "MGYM_EXPLAIN_SECONDS"
_DEFAULT_SECONDS = 60
# The job may run this much over, as it has to start and to rewrite the model before its first trial.
_SECONDS_TO_START = 60
_WORKER = (sys.executable, "-m", "modelgym_cli.api.build.refusals.worker")


@contextmanager
def explaining(spec: BuildSpec, model: Path, measurements: Measurements | None = None) -> Iterator[None]:
    """Turn a refusal in the block into an error that names the user's own node, and flags that were seen to build.

    A block that compiles gives the `measurements` of its graph. It then leaves the job where the command's supervisor
    finds it, should TensorRT take this process down.
    """
    if not isinstance(spec.precision.calib_data, str | None):
        # An iterable cannot be passed on, and the measurements stand for it.
        spec = replace(spec, precision=replace(spec.precision, calib_data="samples"))
    arguments = {
        "model": str(model),
        "spec": spec.to_json(),
        "measurements": None if measurements is None else measurements.to_json(),
        "seconds": _time_limit(),
    }
    job = Job(step="explain", arguments=arguments)
    with scratch_folder() as folder:
        if measurements is not None and arguments["seconds"]:
            job.save(folder / LAST_WORDS)
        try:
            yield
        except MgymError as error:
            if error.refusal is None:
                raise
            raise _explained(job, error.refusal, type(error)) from None


def explain_crash(job_file: Path, signal: str) -> MgymError:
    """Return the error for a compile that ended in this signal, given the job that it left."""
    refusal = Refusal(
        lead=f"TensorRT crashed with {signal} while building",
        cause="",
        hint="Try another TensorRT version. -v shows its log.",
        may_be_precision=True,
        is_crash=True,
    )
    return _explained(Job.load(job_file), refusal, ToolError)


def _explained(job: Job, refusal: Refusal, kind: type[MgymError]) -> MgymError:
    """Run the job. If it fails too, the refusal stands as TensorRT gave it."""
    seconds = job.arguments["seconds"]
    if not seconds:
        return refusal.as_error(kind)
    job = replace(job, arguments={**job.arguments, "refusal": asdict(refusal)})
    with scratch_folder() as folder:
        runner = JobRunner(folder=folder, worker=_WORKER, timeout=seconds + _SECONDS_TO_START)
        [outcome] = runner.run("Finding the node at fault, and flags that build", [job])
    return refusal.as_error(kind) if outcome.failure else kind(outcome.result["message"], outcome.result["hint"])


def _time_limit() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or str(_DEFAULT_SECONDS)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise InputError(f"{LIMIT_VARIABLE} is '{text}'.", "Give a number of seconds, or 0 for no trial builds.")
    return seconds
