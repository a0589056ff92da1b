import numpy as np


def assert_close(actual, expected, **options):
    """`assert_allclose(strict=True)`, which NumPy 1 lacks: the shapes and the types must be the same too."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), options.get("err_msg")
    np.testing.assert_allclose(actual, expected, **options)
