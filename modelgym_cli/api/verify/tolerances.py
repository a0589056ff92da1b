"""The default tolerances on relative L2 error. docs/verifying.md gives the evidence for each."""

from dataclasses import dataclass

# An engine may be this many times further from the source than the simulated graph is.
SIMULATION_ALLOWANCE = 3
# How far the values under the padding may move the result of an engine that repeats its results exactly.
PADDING_LIMIT = 1e-3


@dataclass(frozen=True, kw_only=True)
class Tolerances:
    """The range in which an engine's limit lies. The simulated graph's error decides where."""

    floor: float
    """The error that a right engine may show even where the simulation shows none."""
    ceiling: float
    """The most that the precision may cost before the result is no longer the model's."""


_BY_PRECISION = {
    "fp32": Tolerances(floor=1e-3, ceiling=1e-3),
    "tf32": Tolerances(floor=1e-2, ceiling=1e-2),
    "fp16": Tolerances(floor=2e-2, ceiling=5e-2),
    "bf16": Tolerances(floor=4e-2, ceiling=1.5e-1),
    "int8": Tolerances(floor=5e-2, ceiling=3e-1),
    "fp8": Tolerances(floor=5e-2, ceiling=3e-1),
}


def tolerances_for(precision: str, tf32: bool) -> Tolerances:
    """Return the tolerances of a graph whose narrowest type is `precision`."""
    if precision == "fp32" and tf32:
        return _BY_PRECISION["tf32"]
    return _BY_PRECISION[precision]
