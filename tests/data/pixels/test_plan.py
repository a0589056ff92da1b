import numpy as np
import pytest
from PIL import Image

from modelgym_cli.data.pixels import simd
from modelgym_cli.data.pixels.plan import Plan


def test_skipping_cropped_columns_changes_no_pixel():
    """This rests on the order of Pillow's two passes, which its releases choose by the sizes."""
    random = np.random.default_rng(0)
    for _ in range(600):
        original, size = (tuple(random.integers(4, 120, 2).tolist()) for _ in range(2))
        resample = int(random.integers(6))
        image = Image.fromarray(random.integers(0, 256, (original[1], original[0], 3), np.uint8))
        pixels = Plan(size=original).resized(size, resample).window(1, 2, (size[0] - 3, size[1] - 3)).apply(image)
        assert np.array_equal(pixels, np.asarray(image.resize(size, resample))[2:-1, 1:-2]), (original, size, resample)


def test_cropping_first_moves_few_pixels_and_those_barely(monkeypatch):
    monkeypatch.setattr(simd, "IS_INSTALLED", False)
    random = np.random.default_rng(1)
    differences = []
    for _ in range(300):
        original, size = (tuple(random.integers(20, 200, 2).tolist()) for _ in range(2))
        image = Image.fromarray(random.integers(0, 256, (original[1], original[0], 3), np.uint8))
        plan = Plan(size=original).resized(size, int(random.integers(6))).centre_cropped((size[0] // 2, size[1] - 3))
        differences.append(np.abs(plan.apply(image).astype(int) - plan.cropping_first().apply(image)).ravel())
    assert np.concatenate(differences).max() <= 2
    assert np.count_nonzero(np.concatenate(differences)) < 0.002 * sum(map(len, differences))


@pytest.mark.skipif(not simd.IS_INSTALLED, reason="cykooz.resizer is not installed")
@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("resample", simd.FILTERS)
def test_simd_gives_pillows_pixels_to_within_two_levels(mode, resample):
    random = np.random.default_rng(2)
    differences = []
    for _ in range(100):
        original, size = (tuple(random.integers(4, 200, 2).tolist()) for _ in range(2))
        image = Image.fromarray(random.integers(0, 256, (original[1], original[0], 3), np.uint8)).convert(mode)
        left, top = random.integers(0, 3, 2).tolist()
        plan = Plan(size=original).resized(size, resample).window(left, top, (size[0] - left, size[1] - top))
        differences.append(np.abs(plan.apply(image).astype(int) - plan.cropping_first().apply(image)).ravel())
    assert np.concatenate(differences).max() <= 2
    assert np.concatenate(differences).mean() < 0.01
