"""Seeded two-layer transformers, written in each of the ways that exporters write them."""

import numpy as np

from tests.support.graphs import f32, i64, normal, write

# Each makes the additive `mask` from `keys`, which is the padding mask as [batch, 1, 1, sequence].
MASKS = {
    "none": "",
    "keys": """
        kept = Cast<to = 1>(keys)
        gone = Sub(one, kept)
        mask = Mul(gone, lowest)""",
    "square": """
        flags = Cast<to = 9>(keys)
        seen = Expand(flags, square)
        mask = Where(seen, zero, lowest)""",
    "causal": """
        flags = Cast<to = 9>(keys)
        length = Squeeze(s)
        at = Range(i0, length, i1)
        asking = Unsqueeze(at, axis1)
        before = LessOrEqual(at, asking)
        both = And(flags, before)
        seen = Expand(both, square)
        mask = Where(seen, zero, lowest)""",
    "biased": """
        flags = Cast<to = 9>(keys)
        seen = Expand(flags, square)
        plain = Where(seen, zero, lowest)
        mask = Add(plain, head_bias)""",
    "infinite": """
        flags = Cast<to = 9>(keys)
        seen = Expand(flags, square)
        mask = Where(seen, zero, minus_inf)""",
}
# The graph's outputs, for each style of head.
OUTPUTS = {
    "all": "float[batch, sequence, n] y",
    "first": "float[batch, n] y",
    "last": "float[batch, n] y",
    "first and inner": "float[batch, n] y, float[batch, sequence, n] h1",
    "vocabulary": "float[batch, sequence, n] y_b",
}
STYLES = {
    "mask": list(MASKS),
    "scale": ["Mul", "Div", "both"],
    "guard": [False, True],
    "pre_norm": [False, True],
    "written_norm": [False, True],
    "gelu": ["erf", "tanh", "near miss"],
    "head": list(OUTPUTS),
}
PLAIN = {"mask": "square", "scale": "Mul", "guard": True, "pre_norm": False, "gelu": "erf", "head": "first"}


def tokens(batch, length, seed=0):
    """Return a feed for `transformer`. The last of several rows is masked throughout."""
    rng = np.random.default_rng(seed)
    mask = np.arange(length) < rng.integers(1, length + 1, (batch, 1))
    if batch > 1:
        mask[-1] = False
    return {"input_ids": rng.integers(0, 50, (batch, length)), "attention_mask": i64(mask)}


def transformer(path, seed, width=32, heads=4, least_gain=None, opset=17, **chosen):
    """Save a transformer. Any of `STYLES` that is not chosen is drawn from the seed."""
    rng = np.random.default_rng(seed)
    style = {name: options[rng.integers(len(options))] for name, options in STYLES.items()} | chosen
    writer = _Writer(rng, style, width, least_gain, bias_first=seed % 2 == 0)
    writer.add("embedded = Gather(table, input_ids)")
    writer.norm("h0", "embedded")
    for n in range(2):
        writer.layer(n)
    writer.head()
    text = f"""g (int64[batch, sequence] input_ids, int64[batch, sequence] attention_mask)
        => ({OUTPUTS[style["head"]]}) {{
        b = Shape<end = 1>(input_ids)
        s = Shape<start = 1>(input_ids)
        keys = Unsqueeze(attention_mask, axes12)
        by_head = Concat<axis = 0>(b, s, split)
        by_token = Concat<axis = 0>(b, s, whole)
        square = Concat<axis = 0>(b, axis1, s, s)
        {MASKS[style["mask"]]}
        {writer.text}
    }}"""
    return write(
        path,
        text,
        opset,
        table=normal(50, width, seed=seed),
        head_bias=normal(1, heads, 1, 1, seed=seed),
        **writer.weights,
        **_constants(head_size=width // heads),
    )


def _constants(head_size):
    floats = {
        "zero": 0,
        "half": 0.5,
        "one": 1,
        "two": 2,
        "three": 3,
        "root2": 2**0.5,
        "near_root2": 1.41,
        "cubic": 0.044715,
        "slope": (2 / np.pi) ** 0.5,
        "epsilon": 1e-5,
        "minus_inf": -np.inf,
        "by_Mul": head_size**-0.5,
        "by_Div": head_size**0.5,
        "root": head_size**-0.25,
        "lowest": np.finfo(np.float32).min,
    }
    integers = {"i0": 0, "i1": 1, "last": -1, "axis1": [1], "axes12": [1, 2], "split": [-1, head_size], "whole": [-1]}
    return {name: f32(value) for name, value in floats.items()} | {name: i64(value) for name, value in integers.items()}


class _Writer:
    """Collects the nodes as text, and the weights that they name."""

    def __init__(self, rng, style, width, least_gain, bias_first):
        self.text = ""
        self.weights = {}
        self._rng = rng
        self._style = style
        self._width = width
        self._least_gain = least_gain
        self._bias_first = bias_first

    def add(self, nodes):
        self.text += nodes + "\n"

    def weight(self, name, *shape, scale=0.2, mean=0.0):
        self.weights[name] = f32(mean + self._rng.standard_normal(shape) * scale)
        return name

    def linear(self, out, x, inputs=None, outputs=None):
        """The result, with its bias, is named `{out}_b`."""
        inputs = inputs or self._width
        outputs = outputs or self._width
        matrix = self.weight(f"w_{out}", inputs, outputs, scale=inputs**-0.5)
        bias = self.weight(f"b_{out}", outputs)
        self.add(f"{out} = MatMul({x}, {matrix})")
        self.add(f"{out}_b = Add({bias}, {out})" if self._bias_first else f"{out}_b = Add({out}, {bias})")

    def norm(self, out, x):
        gain = self.weight(f"g_{out}", self._width, mean=1)
        offset = self.weight(f"o_{out}", self._width)
        if self._least_gain is not None:
            self.weights[gain][0] = self._least_gain
        if not self._style["written_norm"]:
            self.add(f"{out} = LayerNormalization({x}, {gain}, {offset})")
            return
        self.add(f"""
            {out}_m = ReduceMean<axes = [-1]>({x})
            {out}_c = Sub({x}, {out}_m)
            {out}_p = Pow({out}_c, two)
            {out}_v = ReduceMean<axes = [2]>({out}_p)
            {out}_e = Add({out}_v, epsilon)
            {out}_s = Sqrt({out}_e)
            {out}_n = Div({out}_c, {out}_s)
            {out}_g = Mul({gain}, {out}_n)
            {out} = Add({out}_g, {offset})""")

    def gelu(self, out, x):
        if self._style["gelu"] == "tanh":
            self.add(f"""
                {out}_3 = Pow({x}, three)
                {out}_c = Mul({out}_3, cubic)
                {out}_s = Add({x}, {out}_c)
                {out}_d = Mul({out}_s, slope)
                {out}_t = Tanh({out}_d)""")
        else:
            divisor = "root2" if self._style["gelu"] == "erf" else "near_root2"
            self.add(f"{out}_d = Div({x}, {divisor})")
            self.add(f"{out}_t = Erf({out}_d)")
        self.add(f"""
            {out}_1 = Add({out}_t, one)
            {out}_h = Mul({x}, half)
            {out} = Mul({out}_h, {out}_1)""")

    def attention(self, n, x):
        for part, order in (("q", "0, 2, 1, 3"), ("k", "0, 2, 3, 1"), ("v", "0, 2, 1, 3")):
            self.linear(f"{part}{n}", x)
            self.add(f"{part}r{n} = Reshape({part}{n}_b, by_head)")
            self.add(f"{part}t{n} = Transpose<perm = [{order}]>({part}r{n})")
        scale = self._style["scale"]
        if scale == "both":
            self.add(f"qs{n} = Mul(qt{n}, root)")
            self.add(f"ks{n} = Mul(root, kt{n})")
            self.add(f"scores{n} = MatMul(qs{n}, ks{n})")
        else:
            self.add(f"raw{n} = MatMul(qt{n}, kt{n})")
            self.add(f"scores{n} = {scale}(raw{n}, by_{scale})")
        scores = f"scores{n}"
        if self._style["mask"] != "none":
            self.add(f"masked{n} = Add({scores}, mask)")
            scores = f"masked{n}"
        self.add(f"p{n} = Softmax({scores})")
        probabilities = f"p{n}"
        if self._style["guard"]:
            self.add(f"bad{n} = IsNaN(p{n})")
            self.add(f"sure{n} = Where(bad{n}, zero, p{n})")
            probabilities = f"sure{n}"
        self.add(f"""
            mixed{n} = MatMul({probabilities}, vt{n})
            back{n} = Transpose<perm = [0, 2, 1, 3]>(mixed{n})
            joined{n} = Reshape(back{n}, by_token)""")
        self.linear(f"out{n}", f"joined{n}")

    def feed_forward(self, n, x):
        self.linear(f"up{n}", x, outputs=2 * self._width)
        self.gelu(f"act{n}", f"up{n}_b")
        self.linear(f"down{n}", f"act{n}", inputs=2 * self._width)

    def layer(self, n):
        """Reads `h{n}`, and makes `h{n + 1}`."""
        if self._style["pre_norm"]:
            self.norm(f"a{n}", f"h{n}")
            self.attention(n, f"a{n}")
            self.add(f"mid{n} = Add(h{n}, out{n}_b)")
            self.norm(f"f{n}", f"mid{n}")
            self.feed_forward(n, f"f{n}")
            self.add(f"h{n + 1} = Add(down{n}_b, mid{n})")
        else:
            self.attention(n, f"h{n}")
            self.add(f"mid{n} = Add(out{n}_b, h{n})")
            self.norm(f"f{n}", f"mid{n}")
            self.feed_forward(n, f"f{n}")
            self.add(f"end{n} = Add(f{n}, down{n}_b)")
            self.norm(f"h{n + 1}", f"end{n}")

    def head(self):
        match self._style["head"]:
            case "all":
                self.add("y = Identity(h2)")
            case "first" | "first and inner":
                self.add("y = Gather<axis = 1>(h2, i0)")
            case "last":
                self.add("y = Gather<axis = -2>(h2, last)")
            case "vocabulary":
                self.linear("y", "h2", outputs=2051)
