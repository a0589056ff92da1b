"""A config that was tuned by hand is refused only where Triton would refuse it, or fail good requests."""

import pytest

from modelgym_cli.formats.triton.config import PYTHON, TENSORRT, Batching, TritonConfig
from modelgym_cli.formats.triton.kept import KeptConfig
from modelgym_cli.settings.shapes import ShapeProfile
from modelgym_cli.tensors.signature import TensorSpec

X, H = 'input { name: "x" dims: 4 } ', 'input { name: "h" dims: 4 } '
Y, G = 'output { name: "y" dims: 4 } ', 'output { name: "g" dims: 4 } '
STATE = 'sequence_batching { state [{ input_name: "h" output_name: "g" }] } '
TEXT = 'input { name: "text" data_type: TYPE_STRING dims: 1 } '
SCORE = 'output { name: "score" data_type: TYPE_FP32 dims: 1 } '


def faults(text, backend, inputs, outputs, profiles=()):
    wanted = TritonConfig(name="m", backend=backend, inputs=inputs, outputs=outputs, batching=Batching())
    return "; ".join(KeptConfig(text, wanted, profiles).faults())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", ""),
        (X + H + Y + G, ""),
        ("max_batch_size: 0x2 later_field { a: -1.5 } # {\n" + X + H, ""),
        ((X + H + Y + G).replace("4", "[-1, -1]"), ""),
        (X.replace("4", "[2, 2] reshape { shape: 4 }") + H, ""),
        (X.replace("dims", "data_type: 11 dims") + H, ""),
        (STATE + X + Y, ""),
        (X + 'batch_input { target_name: "h" }', ""),
        (X + 'sequence_batching { control_input { name: "h" } }', ""),
        (X.replace("dims", "data_type: 8 dims") + H, "'x' is TYPE_INT32 there and TYPE_FP32 in the model"),
        (X + H.replace("4", "[-1, 4]"), "'h' is [-1, -1, 4] there and [batch, 4] in the model"),
        (STATE.replace('"h"', '"k"') + X, "the model has no input 'k'; it lacks the input 'h'"),
        # The TensorRT backend stops with "expected configuration for output".
        (X + H + Y, "it lacks the output 'g'"),
    ],
)
def test_a_plan(text, expected):
    x, h, y, g = (TensorSpec(name, "float32", ("batch", 4)) for name in "xhyg")
    profile = {name: ShapeProfile(name, (1, 4), (2, 4), (8, 4)) for name in "xh"}
    assert faults(text, TENSORRT, [x, h], [y, g], [profile]) == expected


def test_ragged_requests_and_a_shape_that_leaves_out_the_batch():
    inputs = [TensorSpec("x", "float32", ("n",)), TensorSpec("size", "int64", (3,), holds_shape=True)]
    profile = {"x": ShapeProfile("x", (1,), (8,), (64,)), "size": ShapeProfile("size", (1, 2, 2), (2, 2, 2), (8, 2, 2))}
    text = 'max_batch_size: 4 input [{ name: "x" dims: -1 allow_ragged_batch: true }, { name: "size" dims: 2 }]'
    assert faults(text, TENSORRT, inputs, [], [profile]) == ""
    assert "'x' is [-1, -1]" in faults(text.replace("true", "false"), TENSORRT, inputs, [], [profile])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("max_batch_size: 4 " + TEXT + SCORE, ""),
        ("max_batch_size: 4 " + TEXT + SCORE.replace("FP32", "FP16"), ""),
        ((TEXT + SCORE).replace("dims: 1", "dims: [-1, 1]"), ""),
        ("max_batch_size: 4 " + TEXT + SCORE.replace("FP32", "INT32"), "'score' is TYPE_INT32 there"),
        ("max_batch_size: 4 " + TEXT, "it lacks the output"),
        ("max_batch_size: 4 " + SCORE, "it lacks the input 'text'"),
    ],
)
def test_a_pipeline(text, expected):
    outputs = [TensorSpec("label", "bytes", ("batch", 1)), TensorSpec("score", "float32", ("batch", 1))]
    found = faults(text, PYTHON, [TensorSpec("text", "bytes", ("batch", 1))], outputs)
    assert expected in found if expected else not found
