"""Writes the files that a check can leave behind: a failure to replay, and a JUnit report."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from modelgym_cli.api.verify.results import VerifyResult
from modelgym_cli.api.verify.stages import StageRun
from modelgym_cli.data.numpy_files import save_arrays
from modelgym_cli.files.outputs import atomic_write
from modelgym_cli.reports.junit import JunitCase, write_suite

FAILURE_FILES = ("inputs.npz", "expected.npz", "actual.npz", "repeat.sh")


def save_failure(folder: Path, run: StageRun, arguments: Sequence[str]) -> None:
    """Write a failing run's inputs and outputs, and a script that runs `mgym verify` with `arguments` on them."""
    inputs, expected, actual, script = (folder / name for name in FAILURE_FILES)
    save_arrays(inputs, run.case.feed)
    save_arrays(expected, run.expected)
    save_arrays(actual, run.actual)
    command = f'mgym verify {shlex.join(arguments)} --data "$(dirname "$0")/{inputs.name}" "$@"'
    with atomic_write(script) as file:
        file.write(f"#!/bin/sh\nexec {command}\n".encode())
    script.chmod(0o755)


def write_junit(path: Path, outcome: VerifyResult | Exception) -> None:
    """Write a test case for each output of each stage. A check that could not run is an error, never a gap."""
    if isinstance(outcome, Exception):
        cases = [JunitCase(group="verify", name="run", outcome="error", message=str(outcome))]
    else:
        cases = list(_test_cases(outcome))
    write_suite(path, "mgym verify", cases)


def _test_cases(result: VerifyResult) -> Iterator[JunitCase]:
    for stage in result.stages:
        for output in stage.outputs:
            message = f"{output.worst_case}: {output.problem}"
            yield JunitCase(
                group=stage.name, name=output.name, outcome=None if output.passed else "failure", message=message
            )
    if not result.engine_ran:
        yield JunitCase(group="engine", name="run", outcome="skipped", message="No engine was run.")
