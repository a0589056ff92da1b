import os

import pytest

from modelgym_cli.errors import ToolError
from modelgym_cli.jobs.cluster import connected
from modelgym_cli.jobs.map_workers import Workers


@pytest.mark.slow
def test_an_item_that_crashes_every_worker_ends_the_run(ray_cluster):
    def start(_):
        return lambda item: os._exit(1) if item == "poison" else item.upper()

    with connected(ray_cluster.address):
        from modelgym_cli.jobs.ray_map import ordered_map

        with ordered_map(Workers(count=1), {}, start) as ask_workers:
            assert list(ask_workers("ab")) == ["A", "B"]
            with pytest.raises(ToolError, match="4 times on the same samples"):
                list(ask_workers(["poison"]))
