"""Seeded attention blocks with large scores, masked in each of the ways that models mask them."""

import numpy as np

from tests.support.graphs import f32, i64, normal, write

LOWEST = float(np.finfo(np.float32).min)
FILLERS = [LOWEST, -1e9, -1e4, -np.inf]

_PADDING = "padding = Where(keys, zero, filler)"
_CAUSAL = "causal = Where(before, zero, filler)"
# Each makes `masked` from `scores`. `keys` and `before` are the padding and the causal mask, as bools.
FORMS = {
    "added": f"{_PADDING} masked = Add(padding, scores)",
    "multiplied": "k = Cast<to = 1>(keys) gone = Sub(one, k) m = Mul(gone, finite) masked = Add(scores, m)",
    "subtracted": "n = Neg(filler) m = Where(keys, zero, n) masked = Sub(scores, m)",
    "inverted and filled": """k = Cast<to = 1>(keys) gone = Sub(one, k) flags = Cast<to = 9>(gone)
        m = Where(flags, filler, gone) masked = Add(scores, m)""",
    "overwritten": "masked = Where(keys, scores, filler)",
    "causal and padding": "both = And(keys, before) m = Where(both, zero, filler) masked = Add(scores, m)",
    "summed": f"{_PADDING} {_CAUSAL} m = Add(causal, padding) masked = Add(scores, m)",
    "added in turn": f"{_PADDING} {_CAUSAL} once = Add(scores, causal) masked = Add(once, padding)",
    "overwritten, then added": f"{_PADDING} once = Where(before, scores, finite) masked = Add(once, padding)",
    "clamped": f"{_PADDING} {_CAUSAL} all = Sum(scores, causal, padding) masked = Max(all, lowest)",
    "in a bias": f"{_PADDING} m = Add(bias, padding) masked = Add(scores, m)",
    "before a bias": f"{_PADDING} once = Add(scores, padding) masked = Add(once, bias)",
    "scaled after": f"{_PADDING} once = Add(scores, padding) masked = Mul(once, half)",
    "less its maximum": f"""{_PADDING} once = Add(scores, padding)
        top = ReduceMax<axes = [-1]>(once) masked = Sub(once, top)""",
    "float input": "masked = Add(scores, attn_mask)",
    "input of another name": "m = Identity(offsets) masked = Add(scores, m)",
}
_GUARDS = {
    "none": "p = Softmax<axis = -1>(masked)",
    "is NaN": "raw = Softmax<axis = 2>(masked) bad = IsNaN(raw) p = Where(bad, zero, raw)",
}


def draw(seed):
    """Return arguments for `masked_attention`. Seeds that follow each other go through every form with every filler."""
    rng = np.random.default_rng(seed)
    return {
        "form": list(FORMS)[seed % len(FORMS)],
        "filler": FILLERS[seed // len(FORMS) % len(FILLERS)],
        "guard": rng.choice(list(_GUARDS)),
        "opset": int(rng.choice([13, 17])),
    }


def masked_attention(path, form, filler, guard="none", opset=17):
    """Save attention of `x` over itself and a cache."""
    text = f"""g (float[batch, sequence, 16] x, float[batch, cached, 16] past, int64[batch, total] attention_mask,
        bool[sequence, total] before, float[batch, 1, total] attn_mask, float[batch, 1, total] offsets)
        => (float[batch, sequence, 16] y) {{
        old = MatMul(past, wk)
        new = MatMul(x, wk)
        k_all = Concat<axis = 1>(old, new)
        q = MatMul(x, wq)
        kt = Transpose<perm = [0, 2, 1]>(k_all)
        scores = MatMul(q, kt)
        projected = MatMul(k_all, wb)
        bias = Transpose<perm = [0, 2, 1]>(projected)
        rows = Unsqueeze(attention_mask, axis1)
        keys = Cast<to = 9>(rows)
        {FORMS[form]}
        {_GUARDS[guard]}
        y = MatMul(p, k_all)
    }}"""
    numbers = {"zero": 0, "half": 0.5, "one": 1, "filler": filler, "finite": max(filler, LOWEST), "lowest": LOWEST}
    return write(
        path,
        text,
        opset,
        wq=normal(16, 16, scale=0.25),
        wk=normal(16, 16, seed=1, scale=0.25),
        wb=normal(16, 1, seed=2, scale=0.25),
        axis1=i64([1]),
        **{name: f32(number) for name, number in numbers.items()},
    )


def padded_feed(filler, batch=4, sequence=6, cached=2, seed=0):
    """Return a feed whose rows are whole, padded on the right, padded on the left, and masked throughout."""
    total = cached + sequence
    at = np.arange(total)
    mask = np.stack([at >= 0, at < total - 2, at >= cached + 3, at < 0])[:batch]
    additive = f32(np.where(mask, 0, filler))[:, None]
    return {
        "x": normal(batch, sequence, 16, seed=seed),
        "past": normal(batch, cached, 16, seed=seed + 1),
        "attention_mask": i64(mask),
        "before": at <= at[cached:, None],
        "attn_mask": additive,
        "offsets": additive,
    }
