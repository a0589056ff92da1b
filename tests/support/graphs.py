"""Small ONNX graphs, written as text, and ways to run them."""

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

from modelgym_cli import PrecisionSettings, ShapeSettings
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.data.synthetic import generate
from modelgym_cli.graph.io.loading import load_model
from modelgym_cli.graph.source import Source
from modelgym_cli.rewriting.pipeline import rewrite
from modelgym_cli.tensors.resolving import resolve_profiles


def write(path, text, opset=17, **weights):
    """Save a graph. Each node is named after its first output, and each keyword is an initializer."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "custom" : 1]> {text}')
    for node in model.graph.node:
        node.name = node.name or f"node_{node.output[0]}"
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(a), name) for name, a in weights.items())
    onnx.save(model, path)
    return path


def f32(value):
    return np.asarray(value, np.float32)


def i64(value):
    return np.asarray(value, np.int64)


def normal(*shape, seed=0, scale=1.0):
    return f32(np.random.default_rng(seed).standard_normal(shape) * scale)


def mlp(path, seed=0, batch="batch"):
    return write(
        path,
        f"""mlp (float[{batch}, 64] x) => (float[{batch}, 10] logits) {{
            h = MatMul(x, w1)
            biased = Add(h, b1)
            active = Relu(biased)
            logits = MatMul(active, w2)
        }}""",
        w1=normal(64, 128, seed=seed, scale=0.12),
        b1=normal(128, seed=seed + 1, scale=0.1),
        w2=normal(128, 10, seed=seed + 2, scale=0.1),
    )


def encoder(path, layers=1, seed=0, gains=None):
    """A small attention encoder with a padding mask. `gains` scales a layer's hidden values up and back."""
    width, lines, weights = 64, [], {}
    for n in range(layers):
        lines.append(f"""
            q{n} = MatMul(h{n}, wq{n})
            k{n} = MatMul(h{n}, wk{n})
            v{n} = MatMul(h{n}, wv{n})
            kt{n} = Transpose<perm = [0, 2, 1]>(k{n})
            scores{n} = MatMul(q{n}, kt{n})
            masked{n} = Add(scores{n}, additive)
            p{n} = Softmax<axis = -1>(masked{n})
            mixed{n} = MatMul(p{n}, v{n})
            sum{n} = Add(mixed{n}, h{n})
            norm{n} = LayerNormalization<axis = -1>(sum{n}, gamma, beta)
            up{n} = MatMul(norm{n}, wu{n})
            act{n} = Relu(up{n})
            down{n} = MatMul(act{n}, wd{n})
            out{n} = Add(down{n}, norm{n})
            h{n + 1} = LayerNormalization<axis = -1>(out{n}, gamma, beta)""")
        for index, (name, scale) in enumerate({"wq": 0.04, "wk": 0.06, "wv": 0.1, "wu": 0.1, "wd": 0.1}.items()):
            weights[f"{name}{n}"] = normal(width, width, seed=seed * 1000 + n * 10 + index, scale=scale)
        gain = (gains or {}).get(n, 1)
        weights[f"wu{n}"] *= gain
        weights[f"wd{n}"] /= gain
    return write(
        path,
        f"""encoder (int64[batch, sequence] input_ids, int64[batch, sequence] attention_mask)
            => (float[batch, sequence, {width}] hidden) {{
            h0 = Gather(table, input_ids)
            keep = Cast<to = 1>(attention_mask)
            drop = Sub(one, keep)
            lowered = Mul(drop, lowest)
            additive = Unsqueeze(lowered, axis1)
            {"".join(lines)}
            hidden = Identity(h{layers})
        }}""",
        table=normal(100, width, seed=seed),
        gamma=np.ones(width, np.float32),
        beta=np.zeros(width, np.float32),
        one=f32(1),
        lowest=np.finfo(np.float32).min,
        axis1=i64([1]),
        **weights,
    )


def convnet(path, shape="batch, 3, 32, 32", seed=0):
    """A stem, one residual block and a classifier."""
    return write(
        path,
        f"""convnet (float[{shape}] image) => (float[batch, 10] logits) {{
            stem = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(image, w0)
            normed = BatchNormalization(stem, scale, shift, mean, variance)
            a = Relu(normed)
            c1 = Conv<pads = [1, 1, 1, 1]>(a, w1, shift)
            r1 = Relu(c1)
            c2 = Conv<pads = [1, 1, 1, 1]>(r1, w2)
            joined = Add(c2, a)
            r2 = Relu(joined)
            pooled = GlobalAveragePool(r2)
            flat = Flatten(pooled)
            logits = Gemm<transB = 1>(flat, w3, b3)
        }}""",
        w0=normal(32, 3, 3, 3, seed=seed, scale=0.2),
        scale=1 + normal(32, seed=1, scale=0.1),
        shift=normal(32, seed=2, scale=0.1),
        mean=normal(32, seed=3, scale=0.1),
        variance=1 + normal(32, seed=4, scale=0.1),
        w1=normal(32, 32, 3, 3, seed=5, scale=0.08),
        w2=normal(32, 32, 3, 3, seed=6, scale=0.08),
        w3=normal(10, 32, seed=7, scale=0.2),
        b3=normal(10, seed=8, scale=0.1),
    )


def rewritten(path, precision="fp16", forms=None, **settings):
    """The graph that TensorRT would be given, and the report on it."""
    source = Source.open(path)
    profile = resolve_profiles(source.signature, ShapeSettings())[0]
    report, _ = rewrite(source, PrecisionSettings(precision, **settings), profile=profile, forms=forms)
    return source.model, report


def run_exact(path, **feed):
    return CpuModel.exact(load_model(path).model).run(feed)


def run_rounded(model, **feed):
    return CpuModel.rounded(model).run(feed)


def error_of(path, feed, precision="fp16", **settings):
    """The worst relative L2 error of the rewritten graph's outputs, and the report."""
    model, report = rewritten(path, precision, **settings)
    expected, actual = run_exact(path, **feed), run_rounded(model, **feed)
    return np.max([relative_l2(actual[name], expected[name]) for name in expected]), report


def relative_l2(actual, expected):
    expected = np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def kept(report):
    return {node.name: node for node in report.kept}


def shape_tensor_model(path):
    text = """g (float[batch, 24] x, int64[2] tail, float gain, bool[24] keep) => (float[batch, a, b] y) {
        scaled = Mul(x, gain)
        kept = Where(keep, scaled, x)
        row = Unsqueeze(kept, axis1)
        counts = Concat<axis = 0>(axis1, tail)
        y = Tile(row, counts)
    }"""
    return write(path, text, axis1=i64([1]))


def video_encoder(path):
    text = """g (float[batch, frames, 3, 32, 32] video) => (float[batch, 32] features) {
        planes = Transpose<perm = [0, 2, 1, 3, 4]>(video)
        tubes = Conv<strides = [1, 8, 8]>(planes, w)
        active = Relu(tubes)
        features = ReduceMean<axes = [2, 3, 4], keepdims = 0>(active)
    }"""
    return write(path, text, w=normal(32, 3, 1, 8, 8, scale=0.07))


def patch_encoder(path):
    """Like Qwen2-VL's tower: all images' patches on one axis, attended together and merged in fours."""
    text = """g (float[patches, 96] pixel_values, float[patches, 64] rotary) => (float[tokens, 64] embeddings) {
        embedded = MatMul(pixel_values, w)
        placed = Add(embedded, rotary)
        keys = Transpose(placed)
        scores = MatMul(placed, keys)
        scaled = Mul(scores, scale)
        weights = Softmax(scaled)
        mixed = MatMul(weights, placed)
        merged = Reshape(mixed, fours)
        embeddings = MatMul(merged, merger)
    }"""
    weights = {"w": normal(96, 64, scale=0.1), "merger": normal(256, 64, seed=1, scale=0.06)}
    return write(path, text, scale=f32(0.03), fours=i64([-1, 256]), **weights)


SHAPE_VALUES = "--min-shapes tail:1x1 --opt-shapes tail:2x3 --max-shapes tail:4x4"
# Each model with the flags that build it.
ENCODERS = {
    "image": (lambda path: convnet(path, "batch, 3, height, width"), "--dim height=16:32:96 --dim width=16:48:64"),
    "video": (video_encoder, "--dim frames=1:4:16 --max-batch 4 --meta model_type=video --meta frames=4"),
    "patches": (patch_encoder, "--dim patches=4:64:256"),
    "shape tensor": (shape_tensor_model, SHAPE_VALUES),
    "three profiles": (encoder, "--pin batch=1,sequence=64 --pin batch=8,sequence=128"),
}


def samples(path, count=32, seed=0):
    """Generated inputs for a model with a batch axis."""
    signature = Source.open(path).signature
    profile = resolve_profiles(signature, ShapeSettings())[0]
    shapes = {name: (count, *bounds.opt[1:]) for name, bounds in profile.items()}
    return generate(signature, shapes, np.random.default_rng(seed))


def write_samples(target, model, **options):
    np.savez(target, **samples(model, **options))
    return target
