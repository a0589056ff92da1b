"""The file that keeps TensorRT-RTX's compiled kernels."""

from pathlib import Path

import numpy as np
import pytest

from modelgym_cli import Engine, TensorRTBuilder
from modelgym_cli.trt.sdk import load_sdk
from tests.support import graphs
from tests.support.graphs import normal

pytestmark = pytest.mark.gpu


def test_the_runtime_cache_is_written_and_a_damaged_one_is_replaced():
    if not load_sdk().compiles_at_load:
        pytest.skip("only TensorRT-RTX has a runtime cache")
    built = TensorRTBuilder().build(graphs.mlp("m.onnx"))
    x = normal(2, 64)
    results = []
    for damage in (False, True, False):
        with Engine(built, runtime_cache="kernels") as engine:
            results.append(engine.run({"x": x})["logits"])
            assert list(Path("kernels").iterdir()), "a process that is killed never closes its engine"
        (file,) = Path("kernels").iterdir()
        assert file.stat().st_size > 1000
        if damage:
            file.write_bytes(file.read_bytes()[:500])
    for result in results[1:]:
        np.testing.assert_array_equal(result, results[0])
