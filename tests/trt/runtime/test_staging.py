from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from modelgym_cli.trt.runtime import staging

IMAGES = np.random.default_rng(0).integers(1, 256, (31, 223, 225, 3), np.uint8)


@pytest.mark.parametrize("array", [IMAGES, IMAGES[:1], IMAGES[:0], IMAGES[..., ::-1], IMAGES[0, 0, 0, 0, ...]])
def test_every_value_arrives(array, monkeypatch):
    monkeypatch.setattr(staging, "_MOST_PARTS", 4)
    pinned = np.zeros(array.shape, np.uint8)
    staging.stage(pinned, array)
    np.testing.assert_array_equal(pinned, array)


def test_it_works_while_the_interpreter_shuts_down(monkeypatch):
    with ThreadPoolExecutor(1) as closed:
        monkeypatch.setattr(staging, "_copiers", closed)
    monkeypatch.setattr(staging, "_MOST_PARTS", 4)
    pinned = np.zeros_like(IMAGES)
    staging.stage(pinned, IMAGES)
    np.testing.assert_array_equal(pinned, IMAGES)
