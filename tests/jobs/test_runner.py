import sys
import time
from pathlib import Path

import pytest

from modelgym_cli import InputError, ToolError, UnavailableError
from modelgym_cli.jobs.job import Job
from modelgym_cli.jobs.runner import OUT_OF_TIME, JobRunner
from tests.jobs import worker_for_tests


def run(*jobs, timeout=600, **limits):
    runner = JobRunner(folder=Path("jobs"), worker=(sys.executable, worker_for_tests.__file__), timeout=timeout)
    return runner.run("", jobs, **limits)


def job(step, **fields):
    return Job(step=step, arguments={}, **fields)


def started():
    return Path("started").read_text().split()


def test_a_crash_and_a_hang_cost_one_job_each_and_finished_jobs_are_not_repeated():
    crash, hang, fine = run(job("crash"), job("hang"), job("succeed"), timeout=5, at_once=2)
    assert crash.failure == "it crashed with SIGFPE during: Building"
    assert hang.failure == "it was stopped after 5 s, taken for a hang"
    assert fine.result == {"value": None}
    Path("started").write_text("")
    crash_again, fine_again = run(job("crash"), job("succeed"), at_once=2)
    assert crash_again.is_resumed
    assert crash_again.failure == crash.failure
    assert fine_again.is_resumed
    assert started() == []


def test_a_hang_is_tried_again_only_with_more_time():
    first, same, longer = (run(job("hang"), timeout=seconds)[0] for seconds in (0.1, 0.1, 0.2))
    assert not first.is_resumed
    assert same.is_resumed
    assert same.failure == first.failure
    assert longer.failure == "it was stopped after 0.2 s, taken for a hang"


def test_the_deadline_stops_what_runs_and_starts_nothing_more():
    outcomes = run(job("hang"), job("succeed"), deadline=time.monotonic() + 1)
    assert [each.failure for each in outcomes] == [OUT_OF_TIME, OUT_OF_TIME]


@pytest.mark.parametrize(
    ("step", "kind", "cause", "runs"),
    [
        ("refuse", InputError, "That is wrong.", 1),
        ("raise_unexpectedly", ToolError, "Unexpected KeyError: 'oops'", 1),
        ("get_killed", UnavailableError, "most likely for want of memory", 2),
        ("run_out_of_memory", UnavailableError, "ran out of memory", 2),
        ("run_out_of_disk", UnavailableError, "no room to write m.engine", 2),
    ],
)
def test_a_failure_is_explained_and_is_tried_again_only_if_it_may_pass(step, kind, cause, runs):
    (outcome,) = run(job(step))
    error = outcome.to_error()
    assert type(error) is kind
    assert cause in error.message
    run(job(step))
    assert started() == [step] * runs


@pytest.mark.parametrize("again", [job("succeed", makes=Path("gone")), job("refuse", is_retried=True)])
def test_a_job_runs_again_if_its_output_is_gone_or_it_asks_to(again):
    run(again)
    run(again)
    assert started() == [again.step, again.step]
