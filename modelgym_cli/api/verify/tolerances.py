"""The default limits on relative L2 error. docs/verifying.md gives the evidence for each."""

from dataclasses import dataclass

# An engine may be this many times further from the source than the simulated graph is.
SIMULATION_ALLOWANCE = 3
# What the values under the padding may move, in an engine that repeats its results exactly.
PADDING_LIMIT = 1e-3


@dataclass(frozen=True)
class Limits:
    loss: float
    """The most that a precision may cost before its result is no longer the model's."""
    noise: float
    """What a right engine may show even where the simulation shows nothing."""


_LIMITS = {
    "fp32": Limits(loss=1e-3, noise=1e-3),
    "tf32": Limits(loss=1e-2, noise=1e-2),
    "fp16": Limits(loss=5e-2, noise=2e-2),
    "bf16": Limits(loss=1.5e-1, noise=4e-2),
    "int8": Limits(loss=3e-1, noise=5e-2),
    "fp8": Limits(loss=3e-1, noise=5e-2),
}


def limits_for(effective: str, tf32: bool) -> Limits:
    return _LIMITS["tf32" if effective == "fp32" and tf32 else effective]
