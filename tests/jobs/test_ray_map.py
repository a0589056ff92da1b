import os
from pathlib import Path

import pytest

from modelgym_cli.errors import ToolError
from modelgym_cli.jobs.cluster import connected
from modelgym_cli.jobs.map_workers import Workers


@pytest.mark.slow
def test_an_item_that_crashes_every_worker_ends_the_run_and_leaves_no_files(ray_cluster):
    Path("sent").write_text("weights")

    def start(_):
        return lambda item: os._exit(1) if item == "poison" else item.upper()

    with connected(ray_cluster.address):
        from modelgym_cli.jobs.ray_map import ordered_map

        with ordered_map(Workers(count=1), {Path("copy-of-sent"): Path("sent")}, start) as ask_workers:
            assert list(ask_workers("ab")) == ["A", "B"]
            assert len(list(ray_cluster.folder.glob("*/tmp/*/copy-of-sent"))) == 1
            with pytest.raises(ToolError, match="4 times on the same samples"):
                list(ask_workers(["poison"]))
    assert list(ray_cluster.folder.glob("*/tmp/*/copy-of-sent")) == []
