"""Small models, quantized by ONNX Runtime's own tools."""

from pathlib import Path

import onnx
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from tests.support.graphs import f32, i64, normal, samples, write


class Reader(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self.feeds = iter([feed])

    def get_next(self):
        return next(self.feeds, None)


def every_layer(path, opset=17):
    """Has each operator that the QOperator format has a form of, or lets 8-bit values through."""
    text = """g (float[batch, 3, 12, 12] x) => (float[batch, 6] y, float[batch, 4, 4] p) {
        c = Conv<pads = [1, 1, 1, 1]>(x, w0, b0)
        r = Relu(c)
        d = Conv<group = 8, pads = [1, 1, 1, 1]>(r, w1)
        leaky = LeakyRelu<alpha = 0.2>(d)
        gate = Sigmoid(d)
        gated = Mul(leaky, gate)
        joined = Add(gated, r)
        padded = Pad(joined, pads, fill)
        pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(padded)
        left, right = Split<axis = 1>(pooled)
        swapped = Concat<axis = 1>(right, left)
        larger = Resize<mode = "nearest">(swapped, roi, twice)
        averaged = AveragePool<kernel_shape = [3, 3], strides = [3, 3], pads = [1, 1, 1, 1]>(larger)
        overall = GlobalAveragePool(averaged)
        flat = Reshape(overall, rows)
        y = Gemm<transB = 1, alpha = 0.5>(flat, w2, b2)
        wide = MatMul(flat, w3)
        square = Reshape(wide, squares)
        turned = Transpose<perm = [0, 2, 1]>(square)
        scores = MatMul(square, turned)
        p = Softmax<axis = 1>(scores)
    }"""
    return write(
        path,
        text,
        opset,
        w0=normal(8, 3, 3, 3, scale=0.2),
        b0=normal(8, seed=1, scale=0.3),
        w1=normal(8, 1, 3, 3, seed=2, scale=0.3) + f32(0.1),
        w2=normal(6, 8, seed=3),
        b2=normal(6, seed=4),
        w3=normal(8, 16, seed=5, scale=0.08),
        pads=i64([0, 0, 1, 1, 0, 0, 1, 1]),
        fill=f32(0.5),
        roi=f32([]),
        twice=f32([1, 1, 2, 2]),
        rows=i64([-1, 8]),
        squares=i64([-1, 4, 4]),
    )


def recurrent(path):
    text = """g (float[5, batch, 8] x) => (float[5, 2, batch, 6] y, float[2, batch, 6] h) {
        y, h = LSTM<hidden_size = 6, direction = "bidirectional">(x, w, r, b)
    }"""
    weights = {"w": normal(2, 24, 8, scale=0.3), "r": normal(2, 24, 6, seed=1, scale=0.3)}
    return write(path, text, b=normal(2, 48, seed=2, scale=0.1), **weights)


def _float_file(model, path):
    """The quantizer takes no file that imports a domain which it does not know."""
    source = Path(path).with_suffix(".float.onnx")
    proto = onnx.load(model(source))
    del proto.opset_import[1]
    onnx.save(proto, source)
    return source


def dynamic(model, path, weights=QuantType.QInt8, **options):
    quantization.quantize_dynamic(_float_file(model, path), path, weight_type=weights, **options)
    return path


def static(model, path, activations=QuantType.QUInt8, weights=QuantType.QInt8, form=QuantFormat.QOperator, **options):
    source = _float_file(model, path)
    reader = Reader(samples(source, count=64, seed=7))
    quantization.quantize_static(
        source, path, reader, form, activation_type=activations, weight_type=weights, **options
    )
    return path


def in_blocks(path, **options):
    """One MatMul whose inputs fill four blocks and a half."""
    write(path, "g (float[batch, 72] x) => (float[batch, 8] y) { y = MatMul(x, w) }", w=normal(72, 8, scale=0.1))
    quantizer = MatMulNBitsQuantizer(onnx.load(path), block_size=16, **options)
    quantizer.process()
    onnx.save(quantizer.model.model, path)
    return path


def optimized_encoder(path):
    """The embeddings and the attention that ONNX Runtime's transformer optimizer writes."""
    text = """g (int32[batch, 6] input_ids, int32[batch, 6] attention_mask) => (float[batch, 6, 16] y) {
        h, lengths = com.microsoft.EmbedLayerNormalization(
            input_ids, attention_mask, words, places, kinds, g, b, attention_mask
        )
        y = com.microsoft.Attention<num_heads = 2>(h, w, bias, lengths)
    }"""
    shapes = {
        "words": (20, 16),
        "places": (6, 16),
        "kinds": (2, 16),
        "g": (16,),
        "b": (16,),
        "w": (16, 48),
        "bias": (48,),
    }
    weights = {name: normal(*shape, seed=seed, scale=0.4) for seed, (name, shape) in enumerate(shapes.items())}
    model = onnx.load(write(path, text, **weights))
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, path)
    return path
