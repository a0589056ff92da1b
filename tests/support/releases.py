"""A skip for what the oldest supported ONNX Runtime cannot do as a reference."""

import onnxruntime
import pytest


def skip_on_old_onnx_runtime(when=True):
    if when and onnxruntime.__version__.startswith("1.23."):
        pytest.skip("ONNX Runtime 1.23, the last for Python 3.10, cannot make or run this source")
