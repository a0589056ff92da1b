from pathlib import Path
from unittest.mock import Mock

from modelgym_cli.graph.source import Source
from modelgym_cli.tuning.sensitivity import nodes_to_keep
from tests.support import graphs
from tests.support.graphs import normal
from tests.tuning.helpers import cancelling

FEED = {"x": normal(8, 64)}


def test_it_finds_the_few_nodes_that_lose_accuracy():
    cancelling("m.onnx")
    kept = nodes_to_keep(Path("m.onnx"), [FEED], 0.01)[0]
    plain_error, _ = graphs.error_of("m.onnx", FEED)
    mixed_error, report = graphs.error_of("m.onnx", FEED, keep_fp32=kept)
    assert plain_error > 0.03
    assert mixed_error < 0.01
    assert report.nodes.get("fp16", 0) >= 3


def test_the_model_is_read_once(monkeypatch):
    cancelling("m.onnx")
    monkeypatch.setattr(Source, "open", Mock(wraps=Source.open))
    nodes_to_keep(Path("m.onnx"), [FEED], 0.01)
    assert Source.open.call_count == 1
