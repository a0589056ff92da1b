"""Follows the guides with the trained models that they name, and holds the output that they show to what is printed."""

import csv
import itertools
import re
import shutil
from importlib import resources
from pathlib import Path

import pytest
from PIL import Image

from tests.docs import supplies
from tests.docs.pages import PAGES, blocks
from tests.docs.runner import Reader, run_bash, run_mgym
from tests.support import ROOT, answering

GUIDES = [page for page in PAGES if page == "docs/getting-started.md" or page.startswith("docs/guides/")]
PHOTOS = ("chelsea.png", "coffee.png")
# Model-labelled, as positive or negative.
VERDICTS = {"is a joy": 1, "is warm and clever": 1, "is a tedious mess": 0, "never comes close to being funny": 0}
SUBJECTS = ("The film", "This story for children", "Her second feature", "The script, like the acting,")


def reviews():
    return [(f"{subject} {verdict}.", VERDICTS[verdict]) for subject, verdict in itertools.product(SUBJECTS, VERDICTS)]


def labelled_reviews(name):
    with Path(name).open("w") as file:
        csv.writer(file).writerows([("text", "label"), *reviews()])


def picture(name):
    pytest.importorskip("skimage")
    return resources.files("skimage") / "data" / name


def photos(name):
    Path(name).mkdir()
    for photo in PHOTOS:
        shutil.copy(picture(photo), name)


def crops(name, corners):
    Path(name).mkdir()
    for photo, corner in itertools.product(PHOTOS, corners):
        Image.open(picture(photo)).crop((corner, 0, corner + 300, 300)).save(f"{name}/{corner}-{photo}")


def old_cache(name):
    """No TensorRT 10 runs here, so mgym's own cache for TensorRT stands in for a calibrator's."""
    supply("resnet.onnx")
    supply("images")
    supplies.calibration_cache(name)


MAKERS = {
    "sst2.onnx": lambda name: run_mgym("export", supplies.CLASSIFIER, "-o", name),
    "resnet.onnx": lambda name: run_mgym("export", "microsoft/resnet-18", "-o", name),
    "calibration.cache": old_cache,
    "sentences.txt": lambda name: answering.write_lines(name, [text for text, _ in reviews()]),
    "dev.csv": labelled_reviews,
    "photos": photos,
    "images": lambda name: crops(name, (0, 50, 100, 150)),
    "samples": lambda name: crops(name, (25, 125)),
}


def supply(name):
    if name in MAKERS and not Path(name).exists():
        MAKERS[name](name)


def outline(text):
    """Return the lines without what differs between machines: numbers, and the widths of columns."""
    lines = (" ".join(re.sub(r"\d[\d.e+-]*|─+", "#", line).split()) for line in text.splitlines())
    return [line for line in lines if line]


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("page", GUIDES)
def test_a_guide_works_with_trained_models_and_shows_their_output(page):
    if page.endswith("detector.md"):
        pytest.importorskip("timm")
    printed = Reader(supply).follow(ROOT / page)
    print(*printed.values(), sep="\n")
    assert printed
    for before, block in itertools.pairwise(blocks(ROOT / page)):
        if block.language == "text":
            missing = [line for line in outline(block.text) if line not in outline(printed[before.place])]
            assert missing == [], block.place


@pytest.mark.slow
@pytest.mark.hub
def test_resnet_50_fails_with_a_scale_for_every_tensor_and_passes_once_calibrated_again(mgym):
    mgym("export", "microsoft/resnet-50", "-o", "resnet.onnx")
    supply("calibration.cache")
    supply("samples")
    check = ("verify", "resnet.onnx", "--data", "samples", *supplies.IMAGENET, "--no-engine", "--int8", "--calib-table")
    assert "The precision loses too much" in mgym(*check, "calibration.cache", code=1).stdout
    mgym("calibrate", "resnet.onnx", "--data", "images", *supplies.IMAGENET, "--method", "entropy", "-o", "new.cache")
    assert mgym(*check, "new.cache", "--json").json["passed"]


@pytest.mark.slow
def test_the_release_script_publishes_a_whole_engine_with_and_without_a_baseline():
    page = ROOT / "docs/guides/release-gate.md"
    (project,) = (block for block in blocks(page) if block.file)
    (script,) = (block for block in blocks(page) if block.not_run)
    Path(project.file).write_text(project.text)
    supplies.supply("sst2.onnx")
    supplies.supply("dev.csv")
    for _ in range(2):
        shutil.rmtree("release", ignore_errors=True)
        run_bash("STATE=state\n" + script.text.replace("mgym make", "mgym make --no-engine"), script.place)
        assert list(Path("release").glob("model.engine.processor-*/tokenizer.json"))
