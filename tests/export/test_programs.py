from pathlib import Path

import numpy as np
import torch
from torch import nn

from tests.export.helpers import names
from tests.support.graphs import run_exact


class Mixer(nn.Module):
    def forward(self, x, *, scale=1.0, bias=None):
        return {"sum": x * scale + (0 if bias is None else bias), "parts": (x.sum(1), x.mean(1))}


def test_a_pt2_archive_keeps_its_dynamic_axes(mgym):
    batch = torch.export.Dim("b", max=16)
    x = torch.randn(2, 4)
    axes = {"x": {0: batch}, "scale": None, "bias": {0: batch}}
    torch.export.save(torch.export.export(Mixer(), (x,), {"scale": 3.0, "bias": x + 1}, dynamic_shapes=axes), "m.pt2")
    assert names(mgym("export", "m.pt2", "--json").json["outputs"]) == ["sum", "parts_0", "parts_1"]
    np.testing.assert_array_equal(run_exact("model.onnx", x=np.ones((5, 4)), bias=np.ones((5, 4)))["sum"], 4)
    assert mgym("build", "model.onnx", "--json").json["profiles"][0]["x"]["max"] == [16, 4]
    Path("m.pt2").write_bytes(Path("m.pt2").read_bytes()[:900])
    assert "cut short" in mgym("export", "m.pt2", code=2).stderr


class Patches(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Conv2d(3, 2, 8, 8)
        self.gain = torch.tensor([0.5], dtype=torch.bfloat16)

    def forward(self, pixels):
        return self.embed(pixels.permute(0, 3, 1, 2).to(torch.bfloat16)) * self.gain


def test_an_archive_in_bf16_with_channels_last_keeps_its_multiples(mgym):
    sizes = {1: 8 * torch.export.Dim("h", min=2, max=20), 2: 16 * torch.export.Dim("w", min=1, max=4)}
    example = torch.randint(256, (1, 32, 48, 3), dtype=torch.uint8)
    torch.export.save(torch.export.export(Patches().bfloat16(), (example,), dynamic_shapes=(sizes,)), "m.pt2")
    result = mgym("export", "m.pt2", "--json").json
    assert result["inputs"][0]["shape"] == [1, "height", "width", 3]
    assert result["outputs"][0]["dtype"] == "float32"
    limits = {axis: [limit[key] for key in ("min", "max", "multiple")] for axis, limit in result["axis_limits"].items()}
    assert limits == {"height": [16, 160, 8], "width": [16, 64, 16]}
