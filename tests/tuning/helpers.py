"""Models, samples and a way to run job files, for the tests of a search."""

import json
import subprocess
import sys

import numpy as np

from tests.support import FIXTURES, graphs
from tests.support.graphs import normal

RELEASED_JOBS = FIXTURES / "jobs_v1"


def run_job(job_file, code=0):
    """Run a job file as a user would, insist on an exit code, and return the JSON document."""
    finished = subprocess.run(
        [sys.executable, "-m", "modelgym_cli.tuning.trial", job_file], capture_output=True, text=True
    )
    assert finished.returncode == code, finished.stdout + finished.stderr
    return json.loads(finished.stdout)


def texts(lengths, width=64):
    """Return a batch for `graphs.encoder` whose rows have these numbers of real tokens."""
    mask = (np.arange(width) < np.array(lengths)[:, None]).astype(np.int64)
    return {"input_ids": np.random.default_rng(0).integers(1, 100, mask.shape), "attention_mask": mask}


def cancelling(path):
    """Write a model that adds a large constant and takes it away again, which fp16 does not survive."""
    text = """g (float[batch, 64] x) => (float[batch, 64] y) { a = MatMul(x, w)\n b = Tanh(a)
        lifted = Add(b, big)\n lowered = Sub(lifted, big)\n c = MatMul(lowered, w)\n y = Tanh(c) }"""
    return graphs.write(path, text, w=normal(64, 64, scale=0.1), big=normal(64, scale=200))
