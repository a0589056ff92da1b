import json
import subprocess
import sys
from pathlib import Path

import pytest

from modelgym_cli.jobs.job import Job
from tests.jobs import worker_for_tests


def run_worker():
    return subprocess.run([sys.executable, worker_for_tests.__file__, "job.json"], capture_output=True, text=True)


def test_stdout_holds_one_document_whatever_the_step_prints():
    Job(step="chatter", arguments={}).save(Path("job.json"))
    finished = run_worker()
    assert json.loads(finished.stdout) == {"value": 1}
    for line in ("from Python", "from native code", "a warning", "a logged warning"):
        assert line in finished.stderr


def test_a_job_file_is_written_with_its_version():
    Job(step="succeed", arguments={"value": 3}).save(Path("job.json"))
    written = json.loads(Path("job.json").read_text())
    assert written == {"format_version": 1, "step": "succeed", "arguments": {"value": 3}}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format_version": 2}', "has job format 2; this mgym reads up to 1"),
        ('{"step": "succeed"}', "it has no 'arguments'"),
        ("[1, 2", "Cannot read the job file job.json"),
        ('{"step": "suceed", "arguments": {}}', "'suceed' is not a step"),
        ('{"step": "succeed", "arguments": {"valu": 1}}', "unexpected keyword argument 'valu'"),
    ],
)
def test_a_bad_job_file_is_refused_in_a_document(text, cause):
    Path("job.json").write_text(text)
    finished = run_worker()
    assert finished.returncode == 2
    assert cause in json.loads(finished.stdout)["error"]["message"]
