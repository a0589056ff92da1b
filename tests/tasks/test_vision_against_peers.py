"""Holds image answers to transformers' pipelines on trained models, and YOLO's to torchvision's NMS."""

from importlib import resources

import numpy as np
import onnx
import pytest
import torch
import transformers
from PIL import Image

from modelgym_cli import Pipeline

pytestmark = pytest.mark.slow


@pytest.fixture
def photos():
    """Return scikit-image's photos, and one of them stored on its side with an EXIF orientation."""
    pytest.importorskip("skimage")
    pytest.importorskip("torchvision")
    paths = [str(resources.files("skimage") / "data" / name) for name in ("chelsea.png", "coffee.png", "astronaut.png")]
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(paths[1]).rotate(90, expand=True).save("sideways.jpg", exif=exif)
    return [*paths, "sideways.jpg"]


def peer(task, name):
    # transformers' other back end, torchvision, resizes with coarser weights.
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    return transformers.pipeline(task, name, image_processor=processor, device="cpu")


@pytest.mark.hub
def test_resnet_18(mgym, photos):
    mgym("export", "microsoft/resnet-18", "-o", "m.onnx")
    with Pipeline("m.onnx") as classify:
        answers = classify(photos)
    for answer, (best, *_) in zip(answers, peer("image-classification", "microsoft/resnet-18")(photos), strict=True):
        assert (answer.label, answer.score) == (best["label"], pytest.approx(best["score"], abs=1e-4))


@pytest.mark.hub
def test_detr_with_a_dynamic_image_size(mgym, photos):
    pytest.importorskip("timm")
    mgym("export", "facebook/detr-resnet-50", "-o", "m.onnx", "--dynamic-image-size")
    with Pipeline("m.onnx", batch_size=2) as detect:
        answers = detect(photos)
    for found, expected in zip(answers, peer("object-detection", "facebook/detr-resnet-50")(photos), strict=True):
        expected.sort(key=lambda one: -one["score"])
        assert expected
        assert [one.label for one in found] == [one["label"] for one in expected]
        np.testing.assert_allclose([one.score for one in found], [one["score"] for one in expected], atol=1e-3)
        # transformers cuts a box's corners to whole numbers.
        corners = [list(one["box"].values()) for one in expected]
        np.testing.assert_allclose([one.box for one in found], corners, atol=1.01)


class Yolo(torch.nn.Module):
    """A seeded head with a box, and scores for three classes, at each 8x8 cell of a 160x160 image."""

    def __init__(self, has_objectness):
        super().__init__()
        torch.manual_seed(0)
        self.has_objectness = has_objectness
        self.conv = torch.nn.Conv2d(3, 7 + has_objectness, 8, 8)
        self.cells = torch.cartesian_prod(torch.arange(20.0), torch.arange(20.0)).flip(1).T

    def forward(self, images):
        values = (4 * self.conv(images - 0.5)).sigmoid().flatten(2)
        output = torch.cat([(values[:, :2] + self.cells) * 8, values[:, 2:4] * 120, values[:, 4:]], dim=1)
        return output.transpose(1, 2) if self.has_objectness else output


def yolo_by_torchvision(model, path, iou):
    from torchvision import io, ops

    image = io.decode_image(path, "RGB", apply_exif_orientation=True)[None] / 255
    height, width = image.shape[2:]
    ratio = 160 / max(height, width)
    size = round(height * ratio), round(width * ratio)
    top, left = ((160 - edge) // 2 for edge in size)
    boxed = torch.full((1, 3, 160, 160), 114 / 255)
    boxed[..., top : top + size[0], left : left + size[1]] = torch.nn.functional.interpolate(
        image, size, mode="bilinear"
    )
    rows = model(boxed)[0] if model.has_objectness else model(boxed)[0].T
    scores, classes = (rows[:, 5:] * rows[:, 4:5] if model.has_objectness else rows[:, 4:]).max(dim=1)
    boxes = ops.box_convert(rows[:, :4], "cxcywh", "xyxy")
    kept = ops.batched_nms(boxes, scores, classes, iou)
    kept = kept[scores[kept] > 0.25]
    assert 3 < len(kept) < (scores > 0.25).sum()
    boxes = (boxes[kept] - torch.tensor([left, top] * 2)) * torch.tensor([width / size[1], height / size[0]] * 2)
    return ops.clip_boxes_to_image(boxes, (height, width)), scores[kept], classes[kept]


@pytest.mark.parametrize(("has_objectness", "iou"), [(False, 0.7), (True, 0.45)])
def test_a_seeded_yolo(photos, has_objectness, iou):
    model = Yolo(has_objectness).eval().requires_grad_(False)
    torch.onnx.export(model, (torch.zeros(1, 3, 160, 160),), "m.onnx", output_names=["output0"], dynamo=False)
    proto = onnx.load("m.onnx")
    onnx.helper.set_model_props(proto, {"names": "['a', 'b', 'c']", "stride": "8"})
    onnx.save(proto, "m.onnx")
    with Pipeline("m.onnx") as detect:
        for path, found in zip(photos, detect(photos), strict=True):
            boxes, scores, classes = yolo_by_torchvision(model, path, iou)
            assert [one.score for one in found] == sorted((one.score for one in found), reverse=True)
            # Scores that nearly tie may come in either order, so each box is paired with its nearest.
            nearest = torch.cdist(boxes, torch.tensor([one.box for one in found])).argmin(dim=1).tolist()
            assert sorted(nearest) == list(range(len(found)))
            found = [found[index] for index in nearest]
            assert [one.label for one in found] == ["abc"[number] for number in classes]
            np.testing.assert_allclose([one.score for one in found], scores, atol=1e-4)
            np.testing.assert_allclose([one.box for one in found], boxes, atol=0.05)
