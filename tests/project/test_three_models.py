"""Takes a project like the example's through a release, with seeded checkpoints and no network."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from modelgym_cli import make
from tests.support import checkpoints

PROJECT = """
[defaults]
max_batch = 8
bench = { batch_sizes = [1, 8], runs = 20 }

[models.embedder]
source = "embedder"
seq_len = 32
verify = { data = "queries.txt", min_cosine = 0.999 }

[models.reranker]
source = "reranker"
seq_len = 32
verify = { data = "pairs.csv", column = "query,passage" }

[models.images]
source = "resnet"
precision = ["fp16", "int8"]
uint8_images = true
calib_data = "calibration"
verify = { data = "held-out", max_error = 0.1 }
"""


def sentences(count, seed):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(checkpoints.WORDS[4:], rng.integers(1, 12))) for _ in range(count)]


def write_images(folder, seed, darkest=0, brightest=255):
    Path(folder).mkdir(exist_ok=True)
    blocks = np.random.default_rng(seed).integers(darkest, brightest, (16, 8, 8, 3), np.uint8, endpoint=True)
    for index, pixels in enumerate(blocks):
        Image.fromarray(pixels).resize((64, 64)).save(f"{folder}/{index}.png")


def save_reranker(**config):
    checkpoints.add_tokenizer(checkpoints.save("reranker", num_labels=1, **config))


@pytest.fixture
def project(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    embedder = checkpoints.save("embedder", model_class="BertModel")
    checkpoints.add_tokenizer(embedder)
    checkpoints.add_pooling(embedder, "pooling_mode_mean_tokens")
    save_reranker()
    processor = {"size": 64, "image_mean": 0.5, "image_std": 0.5}
    (checkpoints.save("resnet", "resnet", num_labels=10) / "preprocessor_config.json").write_text(json.dumps(processor))
    Path("queries.txt").write_text("\n".join(sentences(16, 0)), "utf-8")
    pairs = map(",".join, zip(sentences(16, 1), sentences(16, 2), strict=True))
    Path("pairs.csv").write_text("\n".join(["query,passage", *pairs]), "utf-8")
    write_images("calibration", 0)
    write_images("held-out", 1)
    Path("mgym.toml").write_text(PROJECT)


@pytest.mark.slow
@pytest.mark.parametrize(
    "no_engine", [pytest.param(True, id="graph"), pytest.param(False, id="engine", marks=pytest.mark.gpu)]
)
def test_a_project_builds_and_a_bad_calibration_leaves_the_old_engine(project, no_engine):
    checks = "verify" if no_engine else "verify bench"

    def changes():
        result = make(no_engine=no_engine)
        # pytest shows these if the test fails.
        print(*(f"{each.label}: {each.problem or each.error}" for each in result.targets), sep="\n")
        return {each.label: " ".join([each.status, *each.steps]) for each in result.targets if each.steps}

    def published():
        return {file: file.read_bytes() for file in Path("out/images/int8").rglob("*") if file.is_file()}

    labels = ["embedder/fp16", "reranker/fp16", "images/fp16", "images/int8"]
    assert changes() == dict.fromkeys(labels, f"built export build {checks}")
    for target in make(no_engine=no_engine).targets:
        assert (target.status, target.steps, target.engine_ran) == ("unchanged", (), not no_engine)
        assert 0 < target.error < 0.1
        assert list(target.latency_ms) == ([] if no_engine else ["1", "8"])

    save_reranker(initializer_range=0.07)
    assert changes() == {"reranker/fp16": f"built export build {checks}"}
    Path("queries.txt").write_text("\n".join(sentences(16, 3)), "utf-8")
    assert changes() == {"embedder/fp16": "built verify"}
    Path("mgym.toml").write_text(PROJECT.replace('source = "embedder"', 'source = "embedder"\nmax_batch = 16'))
    assert changes() == {"embedder/fp16": f"built build {checks}"}

    # Images that are all one grey give ranges that clip any real one. An fp16 build only looks for overflow in them.
    good = published()
    write_images("calibration", 0, darkest=127, brightest=128)
    assert changes() == {"images/fp16": f"built build {checks}", "images/int8": "failed build verify"}
    (failed,) = [target for target in make(no_engine=no_engine).targets if target.status != "unchanged"]
    assert (failed.label, failed.status, failed.steps) == ("images/int8", "failed", ("verify",))
    assert failed.error > 0.1
    assert Path(failed.engine) in good
    assert published() == good

    write_images("calibration", 0)
    assert make(no_engine=no_engine)
    assert published()[Path(failed.engine)] == good[Path(failed.engine)]
