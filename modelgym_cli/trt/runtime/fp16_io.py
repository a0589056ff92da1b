"""Rounds the inputs, and watches the outputs, of an engine that was built with --io-dtype fp16."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from modelgym_cli.tensors.engine_io import FP16_MAX, to_fp16
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.signature import TensorSpec

_log = logging.getLogger(__name__)

# The bits of fp16's infinities. Those of a NaN are larger still.
_PLUS_INFINITY, _MINUS_INFINITY = 0x7C00, 0xFC00


class Fp16Io:
    """Lets the callers of the float32 source use its engine unchanged, and says when fp16's range is not enough."""

    def __init__(self, inputs: Sequence[TensorSpec]) -> None:
        self._inputs = {spec.name for spec in inputs if spec.dtype == "float16"}
        self._overflowed: set[str] = set()

    def rounded(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the inputs with floats rounded to fp16, as the flag asked."""
        feed = dict(inputs)
        for name in self._inputs.intersection(feed):
            array = np.asarray(feed[name])
            if array.dtype.kind == "f":
                feed[name] = to_fp16(name, array)
        return feed

    def warn_of_overflow(self, outputs: Feed) -> None:
        """Warn once for each output that holds an infinity. It is no error, since a masked score is one by design."""
        for name, array in outputs.items():
            if name not in self._overflowed and array.dtype == np.float16 and _has_infinity(array):
                self._overflowed.add(name)
                _log.warning(
                    "The fp16 output '%s' holds infinities: any value past %d overflows. Build without --io-dtype.",
                    name,
                    FP16_MAX,
                )


def _has_infinity(array: Array) -> bool:
    # NumPy has no fast fp16 arithmetic, so the usual answer comes from the bits.
    is_finite = (
        array.view(np.int16).max(initial=0) < _PLUS_INFINITY and array.view(np.uint16).max(initial=0) < _MINUS_INFINITY
    )
    return not is_finite and bool(np.isinf(array).any())
