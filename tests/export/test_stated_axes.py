from pathlib import Path

import pytest
import torch
from torch import nn

from modelgym_cli import InputError, OnnxExporter, ToolError
from tests.export.helpers import Forward, shapes


class Masked(nn.Module):
    def forward(self, x, mask):
        return (x * mask[..., None]).unflatten(1, (-1, 4)).sum(2)


def export(axes, **settings):
    example = (torch.randn(1, 16, 3), torch.ones(1, 16))
    return OnnxExporter(**settings).export(Masked(), "m.onnx", dummy_inputs=example, dynamic_axes=axes)


def test_torchs_dict_names_the_axes_of_every_input_that_shares_them():
    result = export({"x": {0: "rows", 1: "frames:8:64"}, "output": {0: "rows"}})
    assert shapes(result.inputs) == {"x": ("rows", "frames", 3), "mask": ("rows", "frames")}
    assert str(result.metadata.axis_limits["frames"]) == "8 to 64, in multiples of 4"


def test_the_batch_may_be_the_second_axis():
    net = Forward(lambda x: x.cumsum(0))
    result = OnnxExporter().export(net, "m.onnx", (5, 1, 3), dynamic_axes=["x:0=time", "x:1=batch"])
    assert shapes(result.inputs) == {"x": ("time", "batch", 3)}


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        (["masks:1=n"], "Did you mean 'mask'"),
        (["x:3=n"], "has no axis 3"),
        (["x:1=n", "x:-2=m"], "given twice"),
        (["x:1=n", "x:2=n"], "share their size"),
        (["x:1=n:4:8", "mask:1=n:4:16"], "two sets of limits"),
        (["x:1=n:8:64:2"], "Use --dynamic-axis x:1=n:8:64:4"),
    ],
)
def test_an_axis_that_cannot_be_met_is_refused(axes, message):
    with pytest.raises(InputError, match=message):
        export(axes)
    assert not list(Path().iterdir())


def test_a_stated_axis_is_never_fixed_in_silence():
    with pytest.raises(ToolError, match="only one size of the axis 'features'"):
        OnnxExporter().export(nn.Linear(4, 2), "m.onnx", (1, 4), dynamic_axes={"input": {1: "features"}})
    with pytest.raises(InputError, match="--no-dynamic-batch"):
        export(["x:0=batch"], dynamic_batch=False)
