"""A BERT in the form that PyTorch's older exporter gave it, and what ONNX Runtime's transformer optimizer makes of it.

The optimizer matches that form node for node, and does not fuse what today's exporter writes.
"""

from collections import Counter

import numpy as np

from tests.support.graphs import f32, i64, normal, write


def seeded_weights(layers=2, width=128):
    """Weights under the names that transformers gives them."""
    tables = {"word": 100, "position": 128, "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings.weight": (rows, width) for name, rows in tables.items()}
    norms = ["embeddings.LayerNorm"]
    for n in range(layers):
        layer = f"encoder.layer.{n}"
        norms += [f"{layer}.attention.output.LayerNorm", f"{layer}.output.LayerNorm"]
        dense = [f"attention.self.{name}" for name in ("query", "key", "value")]
        for name in [*dense, "attention.output.dense", "intermediate.dense", "output.dense"]:
            shapes |= {f"{layer}.{name}.weight": (width, width), f"{layer}.{name}.bias": (width,)}
    shapes |= {f"{name}.{part}": (width,) for name in norms for part in ("weight", "bias")}
    weights = {name: normal(*shape, seed=seed, scale=0.08) for seed, (name, shape) in enumerate(shapes.items())}
    return weights | {f"{name}.weight": 1 + weights[f"{name}.weight"] for name in norms}


class _Text:
    """Gathers a graph's lines, and the weights that they read."""

    def __init__(self, weights):
        self.lines, self.constants, self._weights = [], {}, weights

    def add(self, op, *operands):
        names = [each if isinstance(each, str) else self._constant(each) for each in operands]
        self.lines.append(f"t{len(self.lines)} = {op}({', '.join(names)})")
        return f"t{len(self.lines) - 1}"

    def _constant(self, array):
        name = f"c{len(self.constants)}"
        self.constants[name] = array
        return name

    def embed(self, name, ids):
        return self.add("Gather", self._weights[f"embeddings.{name}_embeddings.weight"], ids)

    def linear(self, name, x):
        product = self.add("MatMul", x, self._weights[f"{name}.weight"].T)
        return self.add("Add", self._weights[f"{name}.bias"], product)

    def norm(self, name, x):
        add = self.add
        centred = add("Sub", x, add("ReduceMean<axes = [-1]>", x))
        spread = add("Sqrt", add("Add", add("ReduceMean<axes = [-1]>", add("Pow", centred, f32(2))), f32(1e-12)))
        scaled = add("Mul", add("Div", centred, spread), self._weights[f"{name}.weight"])
        return add("Add", scaled, self._weights[f"{name}.bias"])

    def layer(self, name, x, mask, heads, size):
        add = self.add
        q, k, v = (
            add(
                f"Transpose<perm = {order}>",
                add("Reshape", self.linear(f"{name}.attention.self.{part}", x), i64([0, 0, heads, size])),
            )
            for part, order in {"query": [0, 2, 1, 3], "key": [0, 2, 3, 1], "value": [0, 2, 1, 3]}.items()
        )
        shares = add("Softmax<axis = 3>", add("Add", add("Div", add("MatMul", q, k), f32(size**0.5)), mask))
        mixed = add(
            "Reshape", add("Transpose<perm = [0, 2, 1, 3]>", add("MatMul", shares, v)), i64([0, 0, heads * size])
        )
        attended = add("Add", self.linear(f"{name}.attention.output.dense", mixed), x)
        x = self.norm(f"{name}.attention.output.LayerNorm", attended)
        up = self.linear(f"{name}.intermediate.dense", x)
        active = add("Mul", add("Mul", up, add("Add", add("Erf", add("Div", up, f32(2**0.5))), f32(1))), f32(0.5))
        return self.norm(f"{name}.output.LayerNorm", add("Add", self.linear(f"{name}.output.dense", active), x))


def write_bert(path, weights, heads):
    text = _Text(weights)
    add = text.add
    positions, width = weights["embeddings.position_embeddings.weight"].shape
    length = add("Unsqueeze<axes = [0]>", add("Gather", add("Shape", "input_ids"), i64(1)))
    places = add("Slice", i64([range(positions)]), i64([0]), length, i64([1]), i64([1]))
    words = add("Add", text.embed("word", "input_ids"), text.embed("token_type", "token_type_ids"))
    x = text.norm("embeddings.LayerNorm", add("Add", words, text.embed("position", places)))
    kept = add("Cast<to = 1>", add("Unsqueeze<axes = [2]>", add("Unsqueeze<axes = [1]>", "attention_mask")))
    mask = add("Mul", add("Sub", f32(1), kept), np.finfo(np.float32).min)
    for n in range(sum(name.endswith("query.weight") for name in weights)):
        x = text.layer(f"encoder.layer.{n}", x, mask, heads, width // heads)
    inputs = ", ".join(f"int64[batch, sequence] {name}" for name in ("input_ids", "attention_mask", "token_type_ids"))
    body = "\n".join(text.lines).replace(f"{x} =", "last_hidden_state =")
    return write(
        path,
        f"bert ({inputs}) => (float[batch, sequence, {width}] last_hidden_state) {{ {body} }}",
        12,
        **text.constants,
    )


def optimize_bert(source, target, heads, width, fp16=False):
    """Save the optimizer's result, and return how often it has each operator."""
    from onnxruntime.transformers.optimizer import optimize_model

    optimized = optimize_model(str(source), "bert", heads, width, opt_level=0)
    if fp16:
        optimized.convert_float_to_float16(keep_io_types=True)
    optimized.save_model_to_file(str(target))
    return Counter(node.op_type for node in optimized.model.graph.node)
