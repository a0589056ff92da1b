import shlex
from unittest import mock

import pytest

from modelgym_cli import PrecisionSettings, ShapeSettings, verify
from modelgym_cli.api.verify.cases import Case
from modelgym_cli.api.verify.locate import Failure, Locator, simulate
from modelgym_cli.graph.io import loading
from modelgym_cli.graph.source import Source
from modelgym_cli.metrics.scorecard import Criteria
from modelgym_cli.metrics.tolerances import tolerances_for
from modelgym_cli.rewriting.recipe import Recipe
from modelgym_cli.tensors.resolving import resolve_profiles
from tests.support import graphs


def test_locate_finds_an_overflow_in_12_layers_and_its_suggestion_fixes_it(mgym):
    graphs.encoder("m.onnx", layers=12, gains={7: 5e4})
    flags = ("--no-engine", "--max-batch", 4, "--seq-len", 32)
    found = mgym("verify", "m.onnx", *flags, "--locate", "--json", code=1).json["location"]
    assert found["node"] == "node_up7"
    assert found["mends"]
    assert not found["hidden"]
    assert found["trials"] <= 10
    mgym("verify", "m.onnx", *flags, *shlex.split(found["suggestion"]))


@pytest.mark.parametrize("fused", [False, True])
def test_locate_in_an_engine_and_a_fault_that_exposing_hides(fused):
    source = Source.open(graphs.encoder("m.onnx", layers=4))
    profile = resolve_profiles(source.signature, ShapeSettings())[0]

    def engine(model, feed):
        """Gets one ReLU wrong in fp16. If `fused`, only while the tensors around it stay inside the kernel."""
        node = next(each for each in model.graph if each.name == "node_act2")
        is_split = any(value.is_graph_output() for value in [*node.inputs, *node.outputs])
        if node.outputs[0].dtype.name == "FLOAT16" and not (fused and is_split):
            node.op_type = "Abs"
        return simulate(model, feed)

    recipe = Recipe(settings=PrecisionSettings(), profile=profile)
    failure = Failure(
        case=Case(name="", feed=graphs.samples("m.onnx", 2), batch=2),
        output="hidden",
        limit=2e-2,
        criteria=Criteria(tolerances=tolerances_for("fp16", tf32=True)),
    )
    found = Locator(source, recipe, engine, failure).locate_in_engine()
    assert found.hidden == fused
    assert found.mends
    assert "node_act2" in found.keep_fp32
    assert found.node in (("node_up2", "node_act2") if fused else ("node_act2",))


def test_locate_reads_the_model_from_disk_once(monkeypatch):
    graphs.encoder("m.onnx", layers=4, gains={2: 5e4})
    read_skeleton = mock.Mock(wraps=loading.read_skeleton)
    monkeypatch.setattr(loading, "read_skeleton", read_skeleton)
    result = verify("m.onnx", no_engine=True, locate=True, shapes=ShapeSettings(max_batch=2, seq_len=8))
    assert result.location.trials > 5
    assert read_skeleton.call_count == 1
