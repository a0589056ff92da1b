"""What each precision may cost by default. docs/verifying.md gives the evidence."""

from dataclasses import dataclass

# An engine may be this many times further from the source than the simulated graph is.
SIMULATION_ALLOWANCE = 3
# How far the values under the padding may move the result of an engine that repeats its results exactly.
PADDING_LIMIT = 1e-3
# In an engine that does not, they may move it this many times as far as running it again does.
PADDING_ALLOWANCE = 3
# Two normalizations of the same pixels in fp32 may differ by this much.
NORMALIZATION_LIMIT = 1e-5
# Unrounded, a file with integer operators may move this many times as far as other rounding errors move it.
ROUNDING_ALLOWANCE = 1.5
# However noisy that file is, a result that is further off than this is not its model's.
ROUNDING_CEILING = 0.5
# Against itself an engine may differ by reordered rounding and no more, which gets this share of its limit.
SHARE_AGAINST_ITSELF = 1 / 3


@dataclass(frozen=True, kw_only=True)
class Tolerances:
    """The default limits of one precision. An engine's limit on relative L2 error lies from `floor` to `ceiling`."""

    floor: float
    """The error that a right engine may show even where the simulation shows none."""
    ceiling: float
    """The most that the precision may cost before the result is no longer the model's."""
    noise: float
    """How far rounding may move a score, relative to the scores' spread. A closer decision may go either way."""
    agreement: float
    """The share of the other answers that must be the source's."""
    iou: float
    """The intersection over union at which two boxes are the same."""


_BY_PRECISION = {
    "fp32": Tolerances(floor=1e-3, ceiling=1e-3, noise=1e-3, agreement=1, iou=0.9),
    "tf32": Tolerances(floor=1e-2, ceiling=1e-2, noise=1e-2, agreement=1, iou=0.7),
    "fp16": Tolerances(floor=2e-2, ceiling=5e-2, noise=2e-2, agreement=0.999, iou=0.7),
    "bf16": Tolerances(floor=4e-2, ceiling=1.5e-1, noise=4e-2, agreement=0.99, iou=0.5),
    "int8": Tolerances(floor=5e-2, ceiling=3e-1, noise=1e-1, agreement=0.95, iou=0.5),
    "fp8": Tolerances(floor=5e-2, ceiling=3e-1, noise=1e-1, agreement=0.95, iou=0.5),
}


def tolerances_for(precision: str, tf32: bool) -> Tolerances:
    """Return the tolerances of a graph whose narrowest type is `precision`."""
    if precision == "fp32" and tf32:
        return _BY_PRECISION["tf32"]
    return _BY_PRECISION[precision]
