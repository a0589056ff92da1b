from pathlib import Path

import numpy as np
import pytest
from torch import nn

from modelgym_cli import CheckFailedError, OnnxExporter
from tests.export.helpers import Forward


def test_a_kernel_sets_the_least_length():
    net = nn.Sequential(nn.Embedding(9, 4), Forward(lambda x: x.transpose(1, 2)), nn.Conv1d(4, 4, 5))
    assert OnnxExporter().export(net, "b.onnx", (1, 32)).metadata.axis_limits["sequence"].min in (5, 6)


def test_a_graph_that_differs_from_pytorch_is_not_written():
    with pytest.raises(CheckFailedError, match="does not match PyTorch"):
        OnnxExporter().export(Forward(lambda x: x + np.random.rand() + np.random.rand()), "a.onnx", (2, 4))
    assert not list(Path().iterdir())


def test_a_recurrent_layers_output_has_a_dynamic_length():
    result = OnnxExporter().export(nn.GRU(8, 8, batch_first=True), "a.onnx", (1, 10, 8))
    assert result.outputs[0].shape == ("batch", "sequence", 8)
