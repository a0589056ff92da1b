from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from modelgym_cli import InputError, OnnxExporter, ToolError
from tests.export.helpers import Forward
from tests.support.graphs import run_exact


def test_a_small_epsilon_survives():
    OnnxExporter().export(Forward(lambda x: x / (x.abs().sum(1, keepdim=True) + 1e-8)), "a.onnx", (1, 4))
    assert (run_exact("a.onnx", x=np.zeros((1, 4), np.float32))["output"] == 0).all()


@pytest.mark.parametrize("opset", [None, 14, 18, 20])
def test_the_opset_is_met_exactly(opset):
    tail = Forward(lambda x: sum(x.mean((2, 3)).chunk(2, dim=1)))
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Upsample(scale_factor=2), tail)
    result = OnnxExporter(opset=opset).export(net, "a.onnx", (1, 3, 8, 8))
    assert result.opset == onnx.load("a.onnx").opset_import[0].version == (opset or 17)
    onnx.checker.check_model("a.onnx", full_check=True)


def test_an_opset_too_low_is_refused_and_the_default_rises(caplog):
    net = Forward(lambda x: x & 6)
    ids = torch.arange(8).reshape(2, 4)
    with pytest.raises(InputError, match="BitwiseAnd"):
        OnnxExporter(opset=17).export(net, "a.onnx", dummy_inputs=ids)
    assert OnnxExporter().export(net, "a.onnx", dummy_inputs=ids).opset == 18
    assert "Writing opset 18" in caplog.text


def test_a_failed_trace_shows_the_models_own_line():
    with pytest.raises(ToolError, match=r"test_tracing\.py:\d+"):
        OnnxExporter().export(Forward(lambda x: x if x.sum() > 0 else -x), "a.onnx", (2, 4))
    assert not list(Path().iterdir())
