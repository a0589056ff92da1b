"""A right engine must pass on any GPU, so each graph has to be far from its limits and from any tie."""

import numpy as np
import onnx
import pytest

from modelgym_cli import verify
from modelgym_cli.api.selftest import steps
from modelgym_cli.api.selftest.graphs import GRAPHS
from modelgym_cli.api.verify import expectation
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.graph.source import Source
from modelgym_cli.trt.sdk import Sdk

RTX = Sdk("rtx", "1.6.1", None)
FULL = Sdk("tensorrt", "10.16.1", None)


@pytest.mark.slow
@pytest.mark.parametrize(("sdk", "seed"), [(RTX, 0), (RTX, 1), (RTX, 2), (RTX, 3), (FULL, 0), (FULL, 4)], ids=str)
@pytest.mark.parametrize("graph", GRAPHS)
def test_every_precision_is_well_inside_its_limit(graph, sdk, seed, tmp_path, monkeypatch, record_property):
    monkeypatch.setattr(expectation, "load_sdk", lambda _: sdk)
    model = tmp_path / "m.onnx"
    onnx.save(GRAPHS[graph].make(seed), model)
    for precision in GRAPHS[graph].precisions:
        if (graph, precision, sdk) == ("convolutional", "fp8", RTX):
            continue
        for rewrites in (False, True):
            settings = steps.settings_for(model, graph, precision, rewrites, seed)
            result = verify(model, no_engine=True, precision=settings, shapes=GRAPHS[graph].shapes, seed=seed)
            outputs = [output for stage in result.stages for output in stage.outputs]
            share = max(output.relative_l2 / output.limit for output in outputs)
            record_property(f"{precision}-{rewrites}", share)
            assert result and share < 1 / 3, (precision, rewrites)
            assert {output.agreement for output in outputs} <= {None, 1}


@pytest.mark.parametrize("seed", range(5))
def test_the_decoders_answers_have_no_near_ties(seed, tmp_path):
    model = tmp_path / "m.onnx"
    onnx.save(GRAPHS["decoder"].make(seed), model)
    reference = CpuModel(Source.open(model).model)
    for feed in steps.feeds_at(model, "decoder", seed, ["opt", "min"] * 4):
        logits = np.sort(reference.run(feed)["logits"])
        assert (logits[..., -1] - logits[..., -2]).min() > 2 * logits.std()
