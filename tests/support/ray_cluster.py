"""A real Ray cluster on loopback, whose nodes cannot see the tests' files and contact nothing outside.

The GPUs are only declared. docs/clusters.md says what each setting turns off.
"""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from modelgym_cli.jobs.cluster import GPU_TYPE_LABEL

ROOT = Path(__file__).resolve().parents[2]
GPU_TYPES = ("L4", "H100")
NO_CONTACT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # With reporting off, the head still reports that it is off. An empty URL fails before any connection.
    "RAY_USAGE_STATS_REPORT_URL": "",
    # Despite its name, this holds on Linux: a node takes 127.0.0.1, and does not look for its route to 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
# A process reads its token once, so all the clusters that it starts share one.
OWN_TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]
HIDE_THEN_RUN = 'mount -t tmpfs hidden "$0" && exec "$@"'
START_SECONDS = 120

# For the nodes, and for every driver: Ray reads some of these as it is imported.
os.environ.update(NO_CONTACT | OWN_TOKEN)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


class Cluster:
    """Nodes, of which the first is the head. `hidden` is an empty folder to all of them."""

    def __init__(self, hidden):
        self.hidden = hidden
        # A socket's path has at most 107 bytes, which rules out pytest's folders.
        self.folder = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))
        self.address = f"127.0.0.1:{free_port()}"
        self.nodes = {}

    def scratch(self, name):
        """Return a node's TMPDIR."""
        return self.folder / name / "tmp"

    def add_node(self, name, gpu_type, *, gpus=1, cpus=2, **variables):
        """Start a node, with no GPU if `gpu_type` is None. Its tasks find its name in TEST_NODE."""
        home = self.folder / name
        self.scratch(name).mkdir(parents=True)
        # Without this file, the head asks the metadata addresses of Azure, Google and AWS which cloud it is in.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        environment = {**os.environ, "HOME": str(home), "TMPDIR": str(self.scratch(name))}
        environment |= {"RAY_TMPDIR": str(home), "MGYM_CACHE": str(home / "cache"), "TEST_NODE": name}
        environment["RAY_raylet_start_wait_time_s"] = str(START_SECONDS)
        environment |= {"PYTHONUNBUFFERED": "1", "PYTHONPATH": os.environ.get("PYTHONPATH", str(ROOT)), **variables}
        log = home / "start.log"
        with log.open("wb") as output:
            node = self.nodes[name] = subprocess.Popen(
                [*OWN_MOUNTS, "sh", "-c", HIDE_THEN_RUN, self.hidden, *self._command(gpu_type, gpus, cpus)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=home,
                env=environment,
                start_new_session=True,
            )
        deadline = time.monotonic() + START_SECONDS
        while "Ray runtime started" not in log.read_text():
            assert node.poll() is None and time.monotonic() < deadline, log.read_text() + self._raylet_errors()
            time.sleep(0.1)

    def _raylet_errors(self):
        return "".join(file.read_text()[:2000] for file in self.folder.glob("r/session_latest/logs/raylet*.err"))

    def _command(self, gpu_type, gpus, cpus):
        # A node that finds a TPU asks Google's metadata server about it.
        resources = {"TPU": 0} | ({f"accelerator_type:{gpu_type}": 1} if gpu_type else {})
        labels = {GPU_TYPE_LABEL: gpu_type} if gpu_type else {}
        shared = {"node_ip_address": "127.0.0.1", "num_cpus": cpus, "num_gpus": gpus if gpu_type else 0}
        shared |= {"object_store_memory": 200 * 2**20, "dashboard_agent_listen_port": 0}
        shared |= {"min_worker_port": 0, "max_worker_port": 0, "include_log_monitor": False}
        if self.nodes:
            fields = {**shared, "resources": resources, "labels": labels, "gcs_address": self.address}
            return [sys.executable, "-m", "tests.support.ray_node", json.dumps(fields)]
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in shared.items()]
        flags += [f"--resources={json.dumps(resources)}", *(f"--labels={key}={labels[key]}" for key in labels)]
        flags += [f"--port={self.address.rpartition(':')[2]}", f"--temp-dir={self.folder / 'r'}"]
        flags += ["--include-dashboard=false", "--disable-usage-stats", "--no-monitor"]
        return [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block", *flags]

    def steps(self, command):
        """Return the node, the process id and the words of each `mgym COMMAND` that a node is running now."""
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                words = (process / "cmdline").read_text(errors="replace").split("\0")
                pid = int(process.name)
                # A build forks, and its copy has the same words. The command is the child of the job's own process.
                if words[1:4] == ["-m", "modelgym_cli", command] and parent_of(pid) == os.getsid(pid):
                    folder = (process / "cwd").readlink()
                    nodes = [each.name for each in self.folder.iterdir() if folder.is_relative_to(each)]
                    found += [(node, pid, words) for node in nodes]
        return found

    def kill_node(self, name):
        """End a node as a power cut would. Its workers end with it."""
        node = self.nodes.pop(name)
        with suppress(ProcessLookupError):
            os.killpg(node.pid, signal.SIGKILL)
        node.wait()

    def stop(self):
        for name in reversed(list(self.nodes)):
            self.kill_node(name)
        shutil.rmtree(self.folder, ignore_errors=True)


@contextmanager
def running_cluster(hidden, gpu_types=GPU_TYPES, **variables):
    """Give a cluster with a node for each GPU type, named after it. `variables` are added to the nodes' environment."""
    if subprocess.run([*OWN_MOUNTS, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no mount namespace, so the nodes would see the driver's files")
    cluster = Cluster(hidden)
    try:
        for gpu_type in gpu_types:
            cluster.add_node(gpu_type, gpu_type, **variables)
        yield cluster
    finally:
        cluster.stop()
