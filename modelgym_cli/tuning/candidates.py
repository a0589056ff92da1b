"""The builds worth trying, as flags for `mgym build`."""

import statistics
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from modelgym_cli.tensors.feeds import Feed
from modelgym_cli.tensors.profiles import Profile, axis_ranges, axis_roles
from modelgym_cli.tensors.signature import Signature
from modelgym_cli.tuning.results import Candidate

_MOST_PINS = 4
# Engine.run_ragged rounds lengths up to multiples of this.
_LENGTH_STEP = 16


def first_round(calibration: Path, has_data: bool, pins: Sequence[str]) -> list[Candidate]:
    """The default build comes first, so that a short time limit still measures it."""
    measured = f"--calib-data={calibration}"
    flags = {
        "fp16": ["--precision=fp16"],
        "fp16 pinned": ["--precision=fp16", *pins] if pins else None,
        "fp16 measured": ["--precision=fp16", measured],
        "fp32": ["--precision=fp32"],
        "bf16": ["--precision=bf16"],
        "int8": ["--precision=int8", measured] if has_data else None,
        "fp8": ["--precision=fp8", measured] if has_data else None,
        "fp16 not rewritten": ["--precision=fp16", "--no-optimize"],
    }
    return [Candidate(name, tuple(words)) for name, words in flags.items() if words]


def mixed(calibration: Path, kept: Sequence[Sequence[str]]) -> list[Candidate]:
    return [
        Candidate(
            f"fp16 mixed {number}",
            ("--precision=fp16", f"--calib-data={calibration}", *(f"--keep-fp32={glob}" for glob in globs)),
        )
        for number, globs in enumerate(kept, start=1)
    ]


def pin_flags(signature: Signature, profile: Profile, feeds: Sequence[Feed]) -> list[str]:
    """Profiles for exactly the shapes that the data has most, with texts' lengths rounded up to a few."""
    ranges, roles, mask = axis_ranges(signature.inputs, profile), axis_roles(signature.inputs), signature.padding_mask
    varying = [axis for axis, given in ranges.items() if given.min < given.max and "+" not in axis]
    places = {axis: (spec.name, index) for spec in signature.inputs for index, axis in spec.dynamic_axes().items()}
    batch = {axis: ranges[axis].opt for axis in varying if roles[axis] == "batch"}
    seen = [{axis: feed[places[axis][0]].shape[places[axis][1]] for axis in varying} | batch for feed in feeds]
    padded = mask.dynamic_axes().get(1) if mask else None
    if padded in varying and padded is not None:
        lengths = sorted(sizes[padded] for sizes in seen)
        cuts = [*statistics.quantiles(lengths * 2, n=_MOST_PINS, method="inclusive"), lengths[-1]]
        rounded = [min(int(-(-cut // _LENGTH_STEP)) * _LENGTH_STEP, ranges[padded].max) for cut in cuts]
        seen = [seen[0] | {padded: length} for length in rounded]
    texts = Counter(",".join(f"{axis}={size}" for axis, size in sizes.items()) for sizes in seen if sizes)
    return [f"--pin={text}" for text, _ in texts.most_common(_MOST_PINS)]
