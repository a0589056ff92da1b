"""Jobs on a cluster: how files travel, and that a timing has its node to itself."""

import hashlib
import os
import sys
import tracemalloc
from pathlib import Path

import pytest

from modelgym_cli.jobs.cluster import connected
from modelgym_cli.jobs.job import Job
from modelgym_cli.jobs.needs import Needs
from modelgym_cli.jobs.pools import survey
from tests.support.ray_cluster import running_cluster

pytestmark = pytest.mark.slow
WORKER = """
import shutil, time
from pathlib import Path
from modelgym_cli.jobs.worker import serve

def copy(source, output, fails=False):
    Path(output).parent.mkdir(exist_ok=True)
    shutil.copy(source, output)
    assert not fails, output
    return {}

def append(file, word):
    Path(file).write_text(Path(file).read_text() + word)
    return {}

def wait(number):
    start = time.time()
    time.sleep(6)
    return {"span": [start, time.time()]}

serve({"copy": copy, "append": append, "wait": wait})
"""


def run(jobs, needs, at_once=None):
    from modelgym_cli.jobs.cluster_runner import ClusterRunner

    runner = ClusterRunner(folder=Path("jobs"), worker=(sys.executable, "-c", WORKER), timeout=120, needs=needs)
    return runner.run("Testing", jobs, at_once=at_once or len(jobs))


def copy(source, output, **more):
    source, output = Path(source).absolute(), Path(output).absolute()
    job = Job(step="copy", arguments={"source": str(source), "output": str(output), **more})
    return run([job], lambda job: Needs(inputs={str(source): [source]}, outputs=[str(output)]))[0]


def test_a_file_larger_than_rays_store_goes_and_returns_in_little_memory(ray_cluster):
    block = os.urandom(10**6 + 1)
    digest = hashlib.sha256()
    with Path("large").open("wb") as file:
        for _ in range(500):
            file.write(block)
            digest.update(block)
    with connected(ray_cluster.address):
        tracemalloc.start()
        outcome = copy("large", "made/copy")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert outcome.failure is None
    assert peak < 100 * 2**20
    returned = hashlib.sha256()
    with Path("made/copy").open("rb") as file:
        while part := file.read(2**20):
            returned.update(part)
    assert returned.digest() == digest.digest()


def test_a_failed_job_brings_no_output_and_names_the_drivers_paths(ray_cluster):
    Path("new").write_text("new")
    Path("old").write_text("old")
    with connected(ray_cluster.address):
        assert copy("new", "old", fails=True).failure.endswith(f"AssertionError: {Path('old').absolute()}")
        assert copy("missing", "old").failure.startswith("Cannot read")
    assert Path("old").read_text() == "old"


def test_a_later_job_gets_what_an_earlier_one_added_to_a_shared_file(ray_cluster):
    cache = Path("t [é].cache").absolute()
    cache.write_text("a")
    jobs = [Job(step="append", arguments={"file": str(cache), "word": word}) for word in "bc"]
    with connected(ray_cluster.address):
        run(jobs, lambda job: Needs(inputs={str(cache): [cache]}, outputs=[str(cache)]), at_once=1)
    assert cache.read_text() == "abc"


@pytest.fixture(scope="module")
def two_gpus(tmp_path_factory):
    with running_cluster(tmp_path_factory.getbasetemp(), []) as cluster:
        cluster.add_node("L4", "L4", gpus=2, cpus=8)
        yield cluster


@pytest.mark.parametrize("is_alone", [False, True])
def test_a_timing_has_a_node_with_two_gpus_to_itself(two_gpus, is_alone):
    with connected(two_gpus.address) as ray:
        needs = Needs(inputs={}, pool=survey(ray).named(None, "gpus"), is_alone=is_alone)
        outcomes = run([Job(step="wait", arguments={"number": number}) for number in range(2)], lambda job: needs)
    first, second = sorted(outcome.result["span"] for outcome in outcomes)
    assert (first[1] < second[0]) == is_alone
