import numpy as np
from PIL import Image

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
