"""Inputs that should leave part of the result unchanged. They show faults too small for the limits."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from modelgym_cli.api.verify.cases import Case
from modelgym_cli.data.synthetic import generate
from modelgym_cli.settings.shapes import AxisRange
from modelgym_cli.tensors.batching import batch_range
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.signature import Signature

# The reference shows an invariant if it keeps to it this closely, relative to the largest value.
_EXACT = 1e-4


@dataclass(frozen=True)
class Invariant:
    stage: str
    case: Case
    """The changed input."""
    pairings: tuple[Callable[[Array, Array], tuple[Array, Array] | None], ...]
    """Ways to take, from an output before and after the change, two arrays that may be equal."""

    def held(self, reference: tuple[Feed, Feed], engine: tuple[Feed, Feed]) -> tuple[Feed, Feed]:
        """What the engine should have given and what it gave, for the outputs where the reference shows it."""
        expected, actual = {}, {}
        for name, before in reference[0].items():
            arrays = (reference[1][name], engine[0][name], engine[1][name])
            if before.dtype.kind != "f" or any(array.shape != before.shape for array in arrays):
                continue
            for pairing in self.pairings:
                shown, claimed = pairing(before, arrays[0]), pairing(*arrays[1:])
                if shown and claimed and _same(*shown) and np.isfinite(claimed[0]).all():
                    expected[name], actual[name] = claimed
                    break
        return expected, actual


def _same(one: Array, other: Array) -> bool:
    peak = max(-float(one.min(initial=0)), float(one.max(initial=0)))
    if not np.isfinite(peak):
        peak = float(np.abs(one[np.isfinite(one)]).max(initial=0))
    rows = zip(*np.atleast_2d(one, other), strict=True)
    return all(np.array_equal(a, b) or np.allclose(a, b, rtol=0, atol=_EXACT * peak) for a, b in rows)


def invariants_of(case: Case, signature: Signature, seed: int) -> Iterator[Invariant]:
    rows = case.batch or 0
    if rows > 1 and batch_range(signature.inputs, AxisRange(1, 1, 1)):
        copies = {name: np.repeat(array[-1:], rows, axis=0) for name, array in case.feed.items()}

        def last_row(before: Array, after: Array) -> tuple[Array, Array] | None:
            return (np.broadcast_to(before[-1:], before.shape), after) if before.shape[:1] == (rows,) else None

        yield Invariant("rows", replace(case, name=f"{case.name}, equal rows", feed=copies), (last_row,))
    if signature.padding_mask and not (mask := case.feed[signature.padding_mask.name] != 0).all():
        changed = replace(
            case, name=f"{case.name}, other padding", feed=_other_padding(case.feed, mask, signature, seed)
        )
        yield Invariant(
            "padding",
            changed,
            (lambda *pair: pair, lambda before, after: (without_padding(before, mask), without_padding(after, mask))),
        )


def _other_padding(feed: Feed, mask: Array, signature: Signature, seed: int) -> Feed:
    masks = {name for name, values in signature.value_ranges.items() if values.is_mask}
    specs = tuple(
        spec for spec in signature.inputs if spec.name not in masks and feed[spec.name].shape[:2] == mask.shape
    )
    shapes = {spec.name: feed[spec.name].shape for spec in specs}
    others = generate(replace(signature, inputs=specs), shapes, np.random.default_rng(seed))
    return feed | {name: np.where(_spread(mask, array), feed[name], array) for name, array in others.items()}


def without_padding(output: Array, mask: Array) -> Array:
    """Zero at padded positions, where the output has one entry for each position."""
    if output.shape[:2] != mask.shape:
        return output
    return np.where(_spread(mask, output), output, np.zeros((), output.dtype))


def _spread(mask: Array, array: Array) -> Array:
    return mask.reshape(mask.shape + (1,) * (array.ndim - 2))
