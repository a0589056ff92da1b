import os
import socket
import sys
from pathlib import Path

import pytest

from modelgym_cli.errors import InputError, MissingDependencyError, UnavailableError
from modelgym_cli.jobs.cluster import GPU_TYPE_LABEL, connected
from tests.support.ray_cluster import GPU_TYPES, free_port


@pytest.mark.parametrize("address", ["", "local", "auto", "head", "ray://127.0.0.1:10001", "127.0.0.1:99999"])
def test_only_a_host_and_port_is_an_address(address):
    with pytest.raises(InputError, match="not HOST:PORT"), connected(address):
        pass


def test_a_closed_port_is_refused():
    with pytest.raises(UnavailableError, match="No Ray cluster answers"), connected(f"127.0.0.1:{free_port()}"):
        pass


@pytest.mark.slow
def test_a_port_that_is_not_rays_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(UnavailableError, match="Cannot join"), connected(address):
            pass


def test_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(MissingDependencyError, match="'ray' extra"), connected(f"127.0.0.1:{free_port()}"):
        pass


def test_nodes_have_their_labels_and_cannot_see_the_drivers_files(ray_cluster):
    file = Path("mine").absolute()
    file.touch()
    with connected(ray_cluster.address) as ray:
        look = ray.remote(lambda: (os.environ["TEST_NODE"], file.exists()))
        seen = ray.get([look.options(label_selector={GPU_TYPE_LABEL: each}).remote() for each in GPU_TYPES])
        with pytest.raises(InputError, match="is connected to"), connected(f"127.0.0.1:{free_port()}"):
            pass
    assert seen == [(each, False) for each in GPU_TYPES]
    assert not ray.is_initialized()
