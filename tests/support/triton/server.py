"""Starts NVIDIA's own tritonserver, from the nvidia-pytriton wheel, on loopback and with no GPU."""

import os
import re
import shutil
import signal
import site
import socket
import subprocess
import sys
import sysconfig
import time
import venv
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from tests.support import ROOT

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
# The client's own requirements would replace libraries that mgym needs.
_CLIENT = "tritonclient geventhttpclient gevent greenlet zope.event zope.interface python-rapidjson brotli".split()  # noqa: SIM905


def install(folder):
    """Install the server, its client, and a Python that has this one's packages but NumPy 1, which the stub needs."""
    venv.create(folder / "python", symlinks=True)
    packages = folder / "python/lib" / f"python{_PYTHON}" / "site-packages"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target"]
    subprocess.run([*pip, folder / "wheels", "nvidia-pytriton==0.7.0", *_CLIENT], check=True)
    subprocess.run([*pip, packages, "numpy==1.26.4", "ml-dtypes==0.5.4"], check=True)
    (packages / "tested.pth").write_text("\n".join([str(ROOT), *site.getsitepackages()]))
    home = folder / "wheels/pytriton/tritonserver"
    shutil.copy(home / "python_backend_stubs" / _PYTHON / "triton_python_backend_stub", home / "backends/python")
    (home / "backends/tensorrt").mkdir()
    shutil.copy(Path(__file__).with_name("plan_backend.py"), home / "backends/tensorrt/model.py")
    return home, packages


@contextmanager
def running(home, folder, repository):
    """Yield a server that loads a model of the repository when it is asked to."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        *(home / "bin/tritonserver", f"--model-repository={repository}", f"--backend-directory={home}/backends"),
        *("--http-address=127.0.0.1", f"--http-port={port}", "--allow-grpc=false", "--allow-metrics=false"),
        *("--model-control-mode=explicit", "--backend-config=python,shm-default-byte-size=1048576"),
    ]
    paths = {
        "PATH": f"{folder}/python/bin:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{sysconfig.get_config_var('LIBDIR')}:{folder}/stand_in",
    }
    log = folder / "server.log"
    with log.open("w") as file:
        process = subprocess.Popen(command, env=os.environ | paths, stdout=file, stderr=file, start_new_session=True)
    try:
        server = Server(port, repository)
        deadline = time.monotonic() + 120
        while "Started HTTPService" not in log.read_text(errors="replace"):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text(errors="replace")
            time.sleep(0.1)
        yield server
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


class Server:
    """Talks to the server through tritonclient. Each call has its own connection, so threads can share this."""

    def __init__(self, port, repository):
        import tritonclient.http
        import tritonclient.utils

        self.http = tritonclient.http
        self.utils = tritonclient.utils
        self.error = tritonclient.http.InferenceServerException
        self.repository = repository
        self._url = f"127.0.0.1:{port}"

    def client(self):
        return self.http.InferenceServerClient(self._url, network_timeout=300, connection_timeout=300)

    def load(self, name):
        """Load a model as mgym wrote it, but for a CPU, on which Triton takes no list of profiles."""
        config = self.repository / name / "config.pbtxt"
        config.write_text(re.sub(r"  profile: .*\n", "", config.read_text().replace("KIND_GPU", "KIND_CPU")))
        with self.client() as client:
            client.load_model(name)
            self._warmups = self._batch_counts(name)
            return client.get_model_config(name)

    def infer(self, model, **feed):
        """Send arrays, or lists of texts or of bytes, and return the outputs by name."""
        inputs = []
        for name, values in feed.items():
            array = np.array(values, object)[:, None] if isinstance(values, list) else values
            tensor = self.http.InferInput(name, array.shape, self.utils.np_to_triton_dtype(array.dtype))
            inputs.append(tensor.set_data_from_numpy(array))
        with self.client() as client:
            result = client.infer(model, inputs)
        return {output["name"]: result.as_numpy(output["name"]) for output in result.get_response()["outputs"]}

    def batch_sizes(self, model):
        """Return the sizes of the batches that Triton has formed since the model was loaded and warmed up."""
        return set(self._batch_counts(model) - self._warmups)

    def _batch_counts(self, model):
        with self.client() as client:
            (statistics,) = client.get_inference_statistics(model)["model_stats"]
        return Counter({each["batch_size"]: each["compute_infer"]["count"] for each in statistics["batch_stats"]})
