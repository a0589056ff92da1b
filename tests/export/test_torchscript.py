import re
import shlex

import onnx
import pytest
import torch
from torch import nn

from modelgym_cli import InputError, OnnxExporter, ToolError, verify
from tests.export.helpers import Forward, shapes


def best_of_each(x):
    """A detector's ending: a list with a result for each sample, of a length that depends on the data."""
    kept = [row[row > -9].floor() for row in x]
    return [{"best": row.topk(3)[1], "any": row.sum() if row.shape[0] > 10 else row} for row in kept]


def test_auto_takes_what_torch_export_refuses(caplog):
    result = OnnxExporter(dynamic_seq=False).export(Forward(best_of_each), "m.onnx", (1, 64))
    assert result.exporter == "torchscript"
    assert shapes(result.inputs) == {"x": (1, 64)}
    assert "batch is fixed at 1" in caplog.text
    assert "TorchScript exporter was used" in caplog.text
    with pytest.raises(ToolError, match="could not export"):
        OnnxExporter(exporter="dynamo").export(Forward(best_of_each), "m.onnx", (1, 64))


def test_a_value_that_the_trace_freezes_is_reported(caplog):
    OnnxExporter(exporter="torchscript").export(Forward(lambda x: x * 2 if x.sum() < 1e9 else x), "m.onnx", (2, 4))
    assert "reads a tensor's values" in caplog.text


def test_nodes_are_named_after_their_modules():
    net = nn.Sequential(nn.Sequential(nn.Conv2d(3, 2, 1)), nn.ReLU())
    OnnxExporter(exporter="TorchScript").export(net, "m.onnx", (1, 3, 4, 4))
    assert [node.name for node in onnx.load("m.onnx").graph.node] == ["0.0/Conv", "1/Relu"]


def test_an_unknown_exporter_is_refused():
    with pytest.raises(InputError, match="Did you mean 'dynamo'"):
        OnnxExporter(exporter="dinamo")


@pytest.mark.slow
def test_torchvisions_ssdlite_exports_and_says_where_to_cut(mgym, monkeypatch):
    monkeypatch.delenv("MGYM_EXPLAIN_SECONDS")
    models = pytest.importorskip("torchvision.models")
    torch.manual_seed(0)
    net = models.detection.ssdlite320_mobilenet_v3_large(weights=None, weights_backbone=None)
    result = OnnxExporter().export(net, "m.onnx", dummy_inputs=torch.rand(1, 3, 320, 320))
    assert [spec.name for spec in result.outputs] == ["output_0_boxes", "output_0_scores", "output_0_labels"]
    refusal = mgym("build", "m.onnx", "--json", code=4).json
    flags = shlex.split(" ".join(re.findall(r"--cut-at[ =][\w./'-]*[\w']", str(refusal))))
    assert flags, refusal
    mgym("build", "m.onnx", *flags, "--verify", "--no-engine")


@pytest.mark.slow
def test_torchvisions_lraspp_exports_at_any_size_and_builds(mgym):
    models = pytest.importorskip("torchvision.models")
    torch.manual_seed(0)
    net = models.segmentation.lraspp_mobilenet_v3_large(weights=None, weights_backbone=None)
    result = OnnxExporter(dynamic_image_size=True).export(net, "m.onnx", (1, 3, 96, 128))
    assert shapes(result.outputs) == {"out": ("batch", 21, "height", "width")}
    mgym("build", "m.onnx", "--max-batch", "2")
    assert verify(result, "m.engine", no_engine=True).passed
