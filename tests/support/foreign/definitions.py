"""Operators of ONNX's own that TensorRT lacks, or takes only in some forms."""

from tests.support.graphs import f32, i64, normal, write


def attention(path, attributes="<softcap = 2.0>", size=16, outputs=""):
    text = f"""g (float[n, 2, 8, {size}] x) => (float[n, 2, 8, {size}] y) {{
        k = MatMul(x, wk)
        v = MatMul(x, wv)
        y{outputs} = Attention{attributes}(x, k, v)
    }}"""
    write(path, text, opset=23, wk=normal(size, size, scale=0.2), wv=normal(size, size, seed=1, scale=0.2))
    return []


def center_crop(path, axes="[2, 3]", shape=(6, 12)):
    text = f"""g (float[n, 3, 9, 9] x) => (float[n, 3, ?, ?] y) {{ y = CenterCropPad<axes = {axes}>(x, shape) }}"""
    write(path, text, opset=18, shape=i64(shape))
    return []


def mel_filters(path):
    text = """g (float[n, 33] x) => (float[n, 8] y) {
        filters = MelWeightMatrix(bins, length, rate, low, high)
        y = MatMul(x, filters)
    }"""
    write(path, text, bins=i64(8), length=i64(64), rate=i64(8000), low=f32(0), high=f32(4000))
    return []


GRAPHS = {
    "mel-filters": mel_filters,
    "softcap": attention,
    # In an fp32 build this one has no kernel either.
    "plain-attention": lambda path: attention(path, attributes=""),
    "center-crop": center_crop,
}
