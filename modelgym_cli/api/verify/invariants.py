"""Changes to an input that should leave part of the result as it was. They show faults too small for the limits."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from modelgym_cli.api.verify.cases import Case
from modelgym_cli.api.verify.results import StageName
from modelgym_cli.data.synthetic import generate
from modelgym_cli.tensors.batching import batch_range
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.padding import fill_padding, without_padding
from modelgym_cli.tensors.signature import Signature

# The source model obeys an invariant if it keeps to it this closely, relative to the output's largest value.
_REFERENCE_TOLERANCE = 1e-4

# Takes an output before and after the change, and returns two arrays that may be equal, or None if it does not apply.
Pairing = Callable[[Array, Array], tuple[Array, Array] | None]


@dataclass(frozen=True, kw_only=True)
class Invariant:
    """A changed input, and the ways in which an output may be unchanged by it."""

    stage: StageName
    change: str
    """What was changed, in a few words."""
    changed_feed: Feed
    pairings: tuple[Pairing, ...]
    """The strictest comes first."""

    def parts_to_compare(
        self, *, reference_before: Feed, reference_after: Feed, engine_before: Feed, engine_after: Feed
    ) -> tuple[Feed, Feed]:
        """Return the parts of the engine's two results that must be equal, because they are in the source's."""
        expected, actual = {}, {}
        for name, before in reference_before.items():
            others = (reference_after[name], engine_before[name], engine_after[name])
            if before.dtype.kind != "f" or any(array.shape != before.shape for array in others):
                continue
            for pairing in self.pairings:
                of_reference = pairing(before, reference_after[name])
                of_engine = pairing(engine_before[name], engine_after[name])
                if of_reference and of_engine and _nearly_equal(*of_reference) and np.isfinite(of_engine[0]).all():
                    expected[name], actual[name] = of_engine
                    break
        return expected, actual


def _nearly_equal(one: Array, other: Array) -> bool:
    amax = max(-float(one.min(initial=0)), float(one.max(initial=0)))
    if not np.isfinite(amax):
        amax = float(np.abs(one[np.isfinite(one)]).max(initial=0))
    # Row by row, since a language model's logits are too large to copy whole.
    for row, other_row in zip(*np.atleast_2d(one, other), strict=True):
        is_equal = np.array_equal(row, other_row)
        if not is_equal and not np.allclose(row, other_row, rtol=0, atol=_REFERENCE_TOLERANCE * amax):
            return False
    return True


def invariants_of(case: Case, signature: Signature, seed: int) -> Iterator[Invariant]:
    """Yield the invariants that this case can show."""
    if case.batch and case.batch > 1 and batch_range(signature.inputs):
        yield _equal_rows(case.feed, case.batch)
    if signature.padding_mask:
        mask = case.feed[signature.padding_mask.name]
        if not mask.all():
            yield _other_padding(case.feed, mask, signature, seed)


def _equal_rows(feed: Feed, rows: int) -> Invariant:
    """A batch of copies of the last row should give copies of that row's result."""

    def last_row(before: Array, after: Array) -> tuple[Array, Array] | None:
        if before.shape[:1] != (rows,):
            return None
        return np.broadcast_to(before[-1:], before.shape), after

    copies = {name: np.repeat(array[-1:], rows, axis=0) for name, array in feed.items()}
    return Invariant(stage=StageName.ROWS, change="equal rows", changed_feed=copies, pairings=(last_row,))


def _other_padding(feed: Feed, mask: Array, signature: Signature, seed: int) -> Invariant:
    """Other values under the padding should change nothing, or nothing at the real tokens."""

    def whole_output(before: Array, after: Array) -> tuple[Array, Array]:
        return before, after

    def real_tokens(before: Array, after: Array) -> tuple[Array, Array]:
        return without_padding(before, mask), without_padding(after, mask)

    masks = {name for name, values in signature.value_ranges.items() if values.is_mask}
    per_token = tuple(
        spec for spec in signature.inputs if spec.name not in masks and feed[spec.name].shape[:2] == mask.shape
    )
    shapes = {spec.name: feed[spec.name].shape for spec in per_token}
    fillers = generate(replace(signature, inputs=per_token), shapes, np.random.default_rng(seed))
    changed = feed | {name: fill_padding(feed[name], mask, filler) for name, filler in fillers.items()}
    return Invariant(
        stage=StageName.PADDING, change="other padding", changed_feed=changed, pairings=(whole_output, real_tokens)
    )
