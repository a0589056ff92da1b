"""Connects to a Ray cluster that is already running. Ray is imported here, and only once a cluster is asked for."""

import logging
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from modelgym_cli.errors import InputError, UnavailableError, first_line, require
from modelgym_cli.jobs.ray_noise import muting_native_log, without_cluster_events

# The node label in which Ray names a node's kind of GPU, such as H100.
GPU_TYPE_LABEL = "ray.io/accelerator-type"

_ADDRESS = re.compile(r"(?P<host>[\w.-]+|\[[0-9a-fA-F:]+\]):(?P<port>\d{1,5})", re.ASCII)
_HIGHEST_PORT = 65535
_CONNECT_SECONDS = 5
# Ray reads these once, as it is imported.
_DRIVER_SETTINGS = {
    # Left alone, Ray spends many minutes on an address that is not a cluster's.
    "RAY_NUM_REDIS_GET_RETRIES": "1",
    "RAY_py_gcs_connect_timeout_s": "5",
    "RAY_gcs_server_request_timeout_seconds": "10",
    # Despite its name, this holds on Linux. Without it, Ray looks for this machine's route to 8.8.8.8, and puts that
    # address in the place of 127.0.0.1. A driver has no use for it, since it takes its node's address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@contextmanager
def connected(address: str) -> Iterator[ModuleType]:
    """Join the cluster whose head is at HOST:PORT, and give the `ray` module. Leaving ends the tasks started meanwhile.

    A connection that the calling program has made to the same cluster is used, and left open.
    """
    host, port = _split(address)
    ray = _import_ray()
    if ray.is_initialized():
        _check_same_cluster(ray.get_runtime_context().gcs_address, address)
        yield ray
        return
    _check_listening(host, port, address)
    with without_cluster_events():
        try:
            with muting_native_log():
                _join(ray, address)
            yield ray
        finally:
            ray.shutdown()


def _import_ray() -> ModuleType:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    added = {name: value for name, value in _DRIVER_SETTINGS.items() if name not in os.environ}
    os.environ.update(added)
    try:
        return require("ray", "ray", "--ray")
    finally:
        # They would be wrong for a node that the calling program starts.
        for name in added:
            del os.environ[name]


def _split(address: str) -> tuple[str, int]:
    # Ray would take "local" or nothing as a wish for a new cluster.
    match = _ADDRESS.fullmatch(address)
    if match is None or int(match["port"]) > _HIGHEST_PORT:
        raise InputError(
            f"--ray is '{address}', which is not HOST:PORT.",
            "Give the address that `ray start --head` printed, such as 10.0.0.5:6379.",
        )
    return match["host"].strip("[]"), int(match["port"])


def _check_same_cluster(current: str, address: str) -> None:
    if current != address:
        raise InputError(
            f"This program is connected to the Ray cluster at {current}, not {address}.",
            "Give that address, or call ray.shutdown() first.",
        )


def _check_listening(host: str, port: int, address: str) -> None:
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise UnavailableError(
            f"No Ray cluster answers at {address}: {first_line(error)}.",
            "Check the address, or start a cluster with `ray start --head`.",
        ) from error


def _join(ray: ModuleType, address: str) -> None:
    from ray.exceptions import RayError

    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, RuntimeError, RayError) as error:
        cause = " ".join(str(error.__cause__ or error).split()).rstrip(".")
        raise UnavailableError(
            f"Cannot join a Ray cluster at {address}: {cause}.",
            "The port must be the head's own, 6379 by default. This machine must be a node, with the same Ray and "
            f"Python: ray start --address={address} --num-cpus=0 --num-gpus=0",
        ) from error
