from pathlib import Path

import pytest
from torch import nn

from modelgym_cli import OnnxExporter, ToolError
from tests.export.helpers import Forward, shapes


def test_a_feature_axis_stays_fixed():
    assert shapes(OnnxExporter().export(nn.Linear(4, 2), "a.onnx", (1, 4)).inputs) == {"input": ("batch", 4)}


def test_a_batch_size_in_the_code_is_refused():
    with pytest.raises(ToolError, match="fixes the batch size"):
        OnnxExporter().export(Forward(lambda x: x.reshape(2, 2, 2)), "a.onnx", (2, 4))
    assert not list(Path().iterdir())
