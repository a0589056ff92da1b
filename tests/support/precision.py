"""Helpers for the tests of 16-bit conversion, quantization and calibration."""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from modelgym_cli.formats.rewrite_report import SdkCapabilities
from modelgym_cli.formats.tables.table import Table
from modelgym_cli.graph.io.loading import load_model
from modelgym_cli.graph.precision.cast import apply_types
from modelgym_cli.graph.repair.normalize import normalize
from tests.support.graphs import f32, normal, run_rounded, write

FP16 = ir.DataType.FLOAT16
FP32 = ir.DataType.FLOAT
RTX_1_6 = SdkCapabilities(int8_conv=False, fp8_conv=False, per_channel_matmul=False)


def normalized(path):
    model = load_model(path).model
    normalize(model)
    return model


def naive_fp16(path, **feed):
    """Run with every node in fp16, which gives the result that each test's graph must be able to spoil."""
    model = normalized(path)
    apply_types(model, dict.fromkeys(model.graph, FP16))
    with np.errstate(over="ignore"):
        return run_rounded(model, **feed)["y"]


def node(model, name):
    return next(each for each in model.graph.all_nodes() if each.name == name)


def nodes(model, op):
    return [node for node in model.graph if node.op_type == op]


def feeder(model, name, slot):
    """Return the node that makes this input of the named node."""
    return node(model, name).inputs[slot].producer()


def table(**amax):
    """Write a TensorRT cache with these ranges, and return its path."""
    Path("c.cache").write_bytes(Table("", {name: value / 127 for name, value in amax.items()}).to_cache())
    return "c.cache"


def outlier_model():
    """One channel is 300 times the rest, and its weights are as much smaller."""
    gain = f32([300] + [1] * 63)
    text = """g (float[batch, 64] x) => (float[batch, 64] y) {
        wide = MatMul(x, w0) active = Tanh(wide) narrow = MatMul(active, w1)
        spiky = Mul(narrow, gain) y = MatMul(spiky, w2) }"""
    weights = {"w0": normal(64, 256, scale=0.1), "w1": normal(256, 64, seed=1, scale=0.1)}
    return write("m.onnx", text, gain=gain, w2=normal(64, 64, seed=2) / gain[:, None], **weights)
