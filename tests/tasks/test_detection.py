import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from modelgym_cli import InputError, Pipeline

ULTRALYTICS = {"names": "{0: 'cat', 1: 'dog'}", "stride": "32", "task": "detect", "imgsz": "[64, 64]"}
# Centre, size and two class scores. The second box is the first again, and the third is of the other class.
ANCHORS = np.array(
    [[20, 30, 16, 8, 0.9, 0.1], [21, 30, 16, 8, 0.8, 0.1], [20, 30, 16, 8, 0.1, 0.7], [60, 20, 16, 16, 0.3, 0.1]]
    + [[5, 5, 2, 2, 0.1, 0.1]] * 6
)
LAYOUTS = {
    "v8": ANCHORS.T,
    "v8 transposed": ANCHORS,
    "v5": np.insert(ANCHORS * [1, 1, 1, 1, 1 / 0.9, 1 / 0.9], 4, 0.9, axis=1).round(9),
    "end to end": [[12, 26, 28, 34, 0.9, 0], [12, 26, 28, 34, 0.7, 1], [52, 12, 68, 28, 0.3, 0], [0] * 6],
}


def constant_model(outputs, metadata=None, size=(64, 64)):
    """Write a model that gives these outputs for any image."""
    nodes, infos = [], []
    for name, value in outputs.items():
        tensor = numpy_helper.from_array(np.array(value, np.float32)[None])
        nodes.append(helper.make_node("Constant", [], [name], value=tensor))
        infos.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, tensor.dims))
    images = helper.make_tensor_value_info("images", TensorProto.FLOAT, [1, 3, *size])
    graph = helper.make_graph(nodes, "detector", [images], infos)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, "m.onnx")
    return "m.onnx"


def detect(model, image, **options):
    with Pipeline(model, **options) as pipeline:
        return [(found.label, round(found.score, 3), np.round(found.box, 3).tolist()) for found in pipeline(image)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_yolo_boxes_are_in_the_pixels_of_the_upright_original(layout):
    # Stored 64x128 and turned by EXIF, it is 128x64: halved, with 16 rows of grey above.
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (64, 128)).save("a.jpg", exif=exif)
    assert detect(constant_model({"output0": LAYOUTS[layout]}, ULTRALYTICS), "a.jpg") == [
        ("cat", 0.9, [24, 20, 56, 36]),
        ("dog", 0.7, [24, 20, 56, 36]),
        ("cat", 0.3, [104, 0, 128, 24]),
    ]


def test_thresholds_on_a_file_with_no_metadata(mgym):
    Image.new("RGB", (64, 64)).save("a.png")
    model = constant_model({"out": ANCHORS.T})
    flags = ["--task", "detection", "--threshold", 0.75, "--iou", 0.95]
    found = json.loads(mgym("run", model, "--data", "a.png", "-o", "-", *flags).stdout)["detections"]
    assert [(one["label"], one["box"]) for one in found] == [
        ("LABEL_0", [12, 26, 28, 34]),
        ("LABEL_0", [13, 26, 29, 34]),
    ]


@pytest.mark.parametrize(
    ("output", "metadata"),
    [(np.ones((9, 20)), ULTRALYTICS), (np.vstack([ANCHORS.T, np.full((32, 10), -2)]).repeat(9, 1), {})],
)
def test_a_head_with_masks_or_keypoints_is_refused(output, metadata):
    with pytest.raises(InputError) as error:
        detect(constant_model({"output0": output}, metadata), Image.new("RGB", (9, 9)), task="detection")
    assert "--task raw" in error.value.hint


def test_an_engine_gets_the_names_in_the_metadata():
    from modelgym_cli import DataOptions
    from modelgym_cli.api.build.processor import processor_files
    from modelgym_cli.graph.source import Source

    files = processor_files(Source.open(constant_model({"output0": ANCHORS.T}, ULTRALYTICS)), DataOptions())
    assert json.loads(files["config.json"])["id2label"] == {"0": "cat", "1": "dog"}
    assert json.loads(files["preprocessor_config.json"])["size"] == [64, 64]


@pytest.mark.parametrize(
    ("processor", "expected"),
    [("Detr", [("cat", 0.665)]), ("DeformableDetr", [("bird", 0.953), ("cat", 0.881), ("dog", 0.731)])],
)
def test_detr_scores_by_its_processor_and_warns_of_a_fixed_size(processor, expected, caplog):
    outputs = {"logits": [[2, 1, 0], [-1, -1, 3]], "pred_boxes": [[0.5, 0.5, 0.5, 0.2]] * 2}
    settings = {"image_processor_type": f"{processor}ImageProcessor", "size": 64}
    Path("preprocessor_config.json").write_text(json.dumps(settings))
    Path("config.json").write_text(json.dumps({"id2label": {0: "cat", 1: "dog", 2: "bird"}}))
    found = detect(constant_model(outputs), Image.new("RGB", (200, 100)), task="detection")
    assert found == [(label, score, [50, 40, 150, 60]) for label, score in expected]
    assert "128x64" in caplog.text
    assert "--dynamic-image-size" in caplog.text
