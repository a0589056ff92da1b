"""Seeded two-layer transformers, written in each of the ways that exporters write them."""

import numpy as np

from tests.support.graphs import f32, i64, normal, write

_TO_ADDITIVE = "mask = Where(seen, zero, lowest)"
MASKS = {
    "none": "",
    "keys": "kept = Cast<to = 1>(keys)\n gone = Sub(one, kept)\n mask = Mul(gone, lowest)",
    "square": f"flags = Cast<to = 9>(keys)\n seen = Expand(flags, square)\n {_TO_ADDITIVE}",
    "causal": f"""flags = Cast<to = 9>(keys)\n length = Squeeze(s)\n at = Range(i0, length, i1)
        asking = Unsqueeze(at, axis1)\n before = LessOrEqual(at, asking)\n both = And(flags, before)
        seen = Expand(both, square)\n {_TO_ADDITIVE}""",
    "biased": """flags = Cast<to = 9>(keys)\n seen = Expand(flags, square)\n plain = Where(seen, zero, lowest)
        mask = Add(plain, head_bias)""",
    "infinite": "flags = Cast<to = 9>(keys)\n seen = Expand(flags, square)\n mask = Where(seen, zero, minus_inf)",
}
STYLES = {
    "mask": list(MASKS),
    "scale": ["Mul", "Div", "both"],
    "guard": [False, True],
    "pre_norm": [False, True],
    "written_norm": [False, True],
    "gelu": ["erf", "tanh", "near miss"],
    "head": ["all", "first", "last", "first and inner", "vocabulary"],
}
PLAIN = {"mask": "square", "scale": "Mul", "guard": True, "pre_norm": False, "gelu": "erf", "head": "first"}


def transformer(path, seed, width=32, heads=4, least_gain=None, **chosen):
    """Any style that is not chosen is drawn from the seed."""
    rng = np.random.default_rng(seed)
    style = {name: options[rng.integers(len(options))] for name, options in STYLES.items()} | chosen
    weights, depth = {}, width // heads

    def weight(name, *shape, scale=0.2, mean=0.0):
        weights[name] = f32(mean + rng.standard_normal(shape) * scale)
        return name

    def linear(out, x, inputs=width, outputs=width):
        w, b = weight(f"w_{out}", inputs, outputs, scale=inputs**-0.5), weight(f"b_{out}", outputs)
        return f"{out} = MatMul({x}, {w})\n {out}_b = " + (f"Add({out}, {b})\n" if seed % 2 else f"Add({b}, {out})\n")

    def norm(out, x):
        gain, offset = weight(f"g_{out}", width, mean=1), weight(f"o_{out}", width)
        if least_gain is not None:
            weights[gain][0] = least_gain
        if not style["written_norm"]:
            return f"{out} = LayerNormalization({x}, {gain}, {offset})\n"
        return f"""{out}_m = ReduceMean<axes = [-1]>({x})\n {out}_c = Sub({x}, {out}_m)\n {out}_p = Pow({out}_c, two)
            {out}_v = ReduceMean<axes = [2]>({out}_p)\n {out}_e = Add({out}_v, epsilon)\n {out}_s = Sqrt({out}_e)
            {out}_n = Div({out}_c, {out}_s)\n {out}_g = Mul({gain}, {out}_n)\n {out} = Add({out}_g, {offset})\n"""

    def gelu(out, x):
        inner = f"{out}_d = Div({x}, {'root2' if style['gelu'] == 'erf' else 'near_root2'})\n {out}_t = Erf({out}_d)"
        if style["gelu"] == "tanh":
            inner = f"""{out}_3 = Pow({x}, three)\n {out}_c = Mul({out}_3, cubic)\n {out}_s = Add({x}, {out}_c)
                {out}_d = Mul({out}_s, slope)\n {out}_t = Tanh({out}_d)"""
        return f"{inner}\n {out}_1 = Add({out}_t, one)\n {out}_h = Mul({x}, half)\n {out} = Mul({out}_h, {out}_1)\n"

    def attention(n, x):
        text = ""
        for part, order in (("q", "0, 2, 1, 3"), ("k", "0, 2, 3, 1"), ("v", "0, 2, 1, 3")):
            text += linear(f"{part}{n}", x) + f"{part}r{n} = Reshape({part}{n}_b, by_head)\n"
            text += f"{part}t{n} = Transpose<perm = [{order}]>({part}r{n})\n"
        if style["scale"] == "both":
            text += f"qs{n} = Mul(qt{n}, root)\n ks{n} = Mul(root, kt{n})\n scores{n} = MatMul(qs{n}, ks{n})\n"
        else:
            text += f"raw{n} = MatMul(qt{n}, kt{n})\n scores{n} = {style['scale']}(raw{n}, by_{style['scale']})\n"
        last = f"scores{n}" if style["mask"] == "none" else f"masked{n}"
        text += f"masked{n} = Add(scores{n}, mask)\n" * (style["mask"] != "none")
        guarded = f"bad{n} = IsNaN(p{n})\n sure{n} = Where(bad{n}, zero, p{n})\n" * style["guard"]
        text += f"""p{n} = Softmax({last})\n {guarded} mixed{n} = MatMul({"sure" if guarded else "p"}{n}, vt{n})
            back{n} = Transpose<perm = [0, 2, 1, 3]>(mixed{n})\n joined{n} = Reshape(back{n}, by_token)\n"""
        return text + linear(f"out{n}", f"joined{n}")

    def feed_forward(n, x):
        return (
            linear(f"up{n}", x, outputs=2 * width)
            + gelu(f"act{n}", f"up{n}_b")
            + linear(f"down{n}", f"act{n}", 2 * width)
        )

    body = "embedded = Gather(table, input_ids)\n" + norm("h0", "embedded")
    for n in range(2):
        if style["pre_norm"]:
            body += norm(f"a{n}", f"h{n}") + attention(n, f"a{n}") + f"mid{n} = Add(h{n}, out{n}_b)\n"
            body += norm(f"f{n}", f"mid{n}") + feed_forward(n, f"f{n}") + f"h{n + 1} = Add(down{n}_b, mid{n})\n"
        else:
            body += attention(n, f"h{n}") + f"mid{n} = Add(out{n}_b, h{n})\n" + norm(f"f{n}", f"mid{n}")
            body += feed_forward(n, f"f{n}") + f"end{n} = Add(f{n}, down{n}_b)\n" + norm(f"h{n + 1}", f"end{n}")
    heads_text = {
        "all": ("float[batch, sequence, n] y", "y = Identity(h2)"),
        "first": ("float[batch, n] y", "y = Gather<axis = 1>(h2, i0)"),
        "last": ("float[batch, n] y", "y = Gather<axis = -2>(h2, last)"),
        "first and inner": ("float[batch, n] y, float[batch, sequence, n] h1", "y = Gather<axis = 1>(h2, i0)"),
        "vocabulary": ("float[batch, sequence, n] y_b", linear("y", "h2", outputs=2051)),
    }
    outputs, head = heads_text[style["head"]]
    numbers = {"zero": 0, "half": 0.5, "one": 1, "two": 2, "three": 3, "root2": 2**0.5, "near_root2": 1.41}
    numbers |= {"cubic": 0.044715, "slope": (2 / np.pi) ** 0.5, "epsilon": 1e-5, "minus_inf": -np.inf}
    numbers |= {"by_Mul": depth**-0.5, "by_Div": depth**0.5, "root": depth**-0.25, "lowest": np.finfo("f").min}
    whole = {"i0": 0, "i1": 1, "last": -1, "axis1": [1], "axes12": [1, 2], "split": [-1, depth], "whole": [-1]}
    return write(
        path,
        f"""g (int64[batch, sequence] input_ids, int64[batch, sequence] attention_mask) => ({outputs}) {{
            b = Shape<end = 1>(input_ids)\n s = Shape<start = 1>(input_ids)\n keys = Unsqueeze(attention_mask, axes12)
            by_head = Concat<axis = 0>(b, s, split)\n by_token = Concat<axis = 0>(b, s, whole)
            square = Concat<axis = 0>(b, axis1, s, s)\n {MASKS[style["mask"]]}\n {body} {head} }}""",
        table=normal(50, width, seed=seed),
        head_bias=normal(1, heads, 1, 1, seed=seed),
        **weights,
        **{name: f32(value) for name, value in numbers.items()},
        **{name: i64(value) for name, value in whole.items()},
    )
