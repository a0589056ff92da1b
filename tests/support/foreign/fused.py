"""Graphs with ONNX Runtime's fused operators, as its optimizers leave them: at old opsets, and with no inner shapes."""

import numpy as np
import onnx

from tests.support.graphs import normal, write


def write_fused(path, text, opset=12, **weights):
    """Save a graph in which `ms.` stands for ONNX Runtime's domain."""
    model = onnx.load(write(path, text.replace("ms.", "com.microsoft."), opset, **weights))
    model.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(model, path)
    return path


def conv(path):
    text = """g (float[n, 8, 8, 8] x) => (float[n, 8, 8, 8] y) {
        h = ms.FusedConv<activation = "Clip", activation_params = [0.0, 6.0], pads = [1, 1, 1, 1]>(x, w, b)
        y = ms.FusedConv<activation = "LeakyRelu", activation_params = [0.1], pads = [1, 1, 1, 1]>(h, w, b, x)
    }"""
    write_fused(path, text, 11, w=normal(8, 8, 3, 3, scale=0.1), b=normal(8))
    return []


def dense(path):
    text = """g (float[n, 32] x) => (float[n, 16] y) {
        a = ms.FusedGemm<activation = "Elu", activation_alpha = 0.5, transB = 1, alpha = 0.5>(x, w, b)
        c = ms.FastGelu(a, b)
        d = ms.FusedMatMul<transB = 1, alpha = 0.5>(c, w)
        e = ms.QuickGelu(d)
        f = ms.SkipSimplifiedLayerNormalization(e, x, gain)
        y = MatMul(f, last)
    }"""
    weights = {"w": normal(32, 32, scale=0.2), "last": normal(32, 16, seed=1, scale=0.2)}
    write_fused(path, text, b=normal(32), gain=1 + normal(32, scale=0.1), **weights)
    return []


def encoder(path, dtype=np.float32, filler=-3.4028235e38):
    """Two layers of a BERT."""
    layers = "".join(
        f"""
        a{n} = ms.Attention<num_heads = 2, mask_filter_value = {filler}>(h{n}, qkv, qkv_bias, lengths)
        o{n} = MatMul(a{n}, w)
        s{n} = ms.SkipLayerNormalization(o{n}, h{n}, gain, b, b)
        u{n} = MatMul(s{n}, w)
        g{n} = ms.BiasGelu(u{n}, b)
        d{n} = MatMul(g{n}, w)
        r{n} = Add(d{n}, s{n})
        h{n + 1} = LayerNormalization<axis = -1, epsilon = 1e-12>(r{n}, gain, b)"""
        for n in range(2)
    )
    text = f"""g (int32[batch, sequence] input_ids, int32[batch, sequence] types, int32[batch, sequence] attention_mask)
        => (float[batch, sequence, 64] y) {{
        h0, lengths = ms.EmbedLayerNormalization(input_ids, types, words, places, segments, gain, b, attention_mask)
        {layers}
        y = Cast<to = 1>(h2)
    }}"""
    weights = {
        "words": normal(50, 64),
        "places": normal(40, 64, seed=1),
        "segments": normal(2, 64, seed=2),
        "qkv": normal(64, 192, seed=3, scale=0.12),
        "qkv_bias": normal(192, seed=4, scale=0.1),
        "w": normal(64, 64, seed=5, scale=0.12),
        "gain": 1 + normal(64, seed=6, scale=0.1),
        "b": normal(64, seed=7, scale=0.1),
    }
    write_fused(path, text, 11, **{name: weight.astype(dtype) for name, weight in weights.items()})
    return []


def cross_attention(path):
    text = """g (float[n, 8, 64] x, float[n, 12, 64] memory, int32[n, 12] mask) => (float[n, 8, 64] y) {
        q = MatMul(x, w)
        k = MatMul(memory, w)
        causal = ms.MultiHeadAttention<num_heads = 2, unidirectional = 1>(q, x, x)
        y = ms.MultiHeadAttention<num_heads = 2>(causal, k, memory, b, mask)
    }"""
    write_fused(path, text, 14, w=normal(64, 64, scale=0.12), b=normal(192, scale=0.1))
    return []


GRAPHS = {
    "fused conv": conv,
    "fused dense layers": dense,
    "fused encoder": encoder,
    "fused encoder in fp16": lambda path: encoder(path, np.float16),
    "fused cross attention": cross_attention,
}
