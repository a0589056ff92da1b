import numpy as np
import pytest
import torch
from torch import nn

from modelgym_cli import Engine, InputError, OnnxExporter, TensorRTBuilder, verify
from modelgym_cli.export.working_sizes import _multiple
from modelgym_cli.tensors.signature import AxisLimit, ValueRange
from tests.export.helpers import Forward, shapes
from tests.support import detectors
from tests.support.graphs import relative_l2


@pytest.mark.parametrize(
    ("works", "example", "multiple"),
    [
        (lambda size: True, 224, 1),
        (lambda size: size % 14 == 0, 224, 14),
        (lambda size: -size % 32 < 8, 250, 32),  # Strided layers that round up.
        (lambda size: -size % 64 < 8, 256, 64),
        (lambda size: size % 32 == 0 and size <= 640, 640, 32),
        (lambda size: size >= 5, 5, 1),
    ],
)
def test_the_multiple_is_found(works, example, multiple):
    assert _multiple(works, AxisLimit(), example) == multiple


def test_a_uint8_image_with_channels_last():
    net = nn.Sequential(Forward(lambda x: x.permute(0, 3, 1, 2) / 255), nn.Conv2d(3, 2, 3))
    black = torch.zeros(1, 40, 48, 3, dtype=torch.uint8)
    result = OnnxExporter(dynamic_image_size=True).export(net, "m.onnx", dummy_inputs=black)
    assert shapes(result.inputs) == {"input": ("batch", "height", "width", 3)}
    assert result.metadata.value_ranges.get("input", ValueRange(0, 255)).high == 255


def test_a_minimum_at_the_examples_size_is_reported(caplog):
    net = Forward(lambda x: x[:, :, 63] * 2)
    result = OnnxExporter(dynamic_image_size=True).export(net, "m.onnx", (1, 3, 64, 64))
    assert [result.metadata.axis_limits[axis].min for axis in ("height", "width")] == [64, 32]
    assert "'height' starts at the example's size" in caplog.text


@pytest.mark.parametrize("exporter", [pytest.param("dynamo", marks=pytest.mark.slow), "torchscript"])
def test_a_detector_takes_multiples_of_its_stride(exporter):
    net, example = detectors.yolo()
    result = OnnxExporter(dynamic_image_size=True, exporter=exporter).export(net, "m.onnx", dummy_inputs=example)
    assert result.metadata.axis_limits["width"] == AxisLimit(min=32, default=160, default_max=320, multiple=32)
    assert result.outputs[0].shape[0] == "batch"
    assert verify(result, no_engine=True).passed


@pytest.mark.gpu
@pytest.mark.real_gpu
@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_a_detectors_engine_is_right_at_several_sizes(exporter):
    net, example = detectors.yolo()
    axes = ["images:2=height:64:640:32", "images:3=width:64:640:32"]
    model = OnnxExporter(exporter=exporter).export(net, "m.onnx", dummy_inputs=example, dynamic_axes=axes)
    built = TensorRTBuilder(max_batch=4).build(model)
    assert verify(model, built).passed
    with Engine(built) as engine:
        for shape in ((1, 3, 64, 64), (3, 3, 96, 352), (2, 3, 480, 640), (4, 3, 640, 640)):
            images = torch.randn(shape)
            outputs = engine.run({"images": images.numpy()})
            for name, expected in net(images).items():
                assert relative_l2(outputs[name], expected.detach().numpy()) < 1e-2, (name, shape)
        with pytest.raises(InputError, match="224 or 256"):
            engine.run({"images": np.zeros((1, 3, 250, 320), np.float32)})
