"""Checks that a file with integer operators is still the same model once its activations are left unrounded.

Such a file is too noisy a reference for an engine, and under dynamic quantization its rows depend on each other. So
the unrounded model is the reference, and this check holds it to the file, within the noise that the file shows.
"""

from dataclasses import replace

from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.errors import listing
from modelgym_cli.graph.repair.rounding import dither, make_weights_unsigned, with_float_operators
from modelgym_cli.graph.source import Source
from modelgym_cli.metrics.expected import Expected, ignoring_padding
from modelgym_cli.tensors.feeds import Feed

_NOTE = (
    "The file rounds its activations to 8 bits, and mgym's graph does not. The dequantization stage holds the "
    "unrounded model to the file, within the file's own noise. The other stages and the budget compare with that model."
)
# One draw says little of the noise in an output with few values.
_DRAWS = 3

Pair = tuple[Expected, Feed]


class DequantizationCheck:
    """Runs the file as it is, and measures how far its rounding moves its results."""

    def __init__(self, source: Source, seed: int) -> None:
        as_written = source.clone().model
        make_weights_unsigned(as_written)
        self._file = CpuModel.exact(as_written)
        # Both sides of the measurement have the same operators, so a fault in a repair does not count as noise.
        self._rounded = CpuModel.exact(with_float_operators(source))
        dithered = with_float_operators(source)
        dither(dithered, seed)
        self._dithered = CpuModel.exact(dithered)
        self._unchecked: set[str] = set()

    def notes(self) -> list[str]:
        """Return what the user should know of the comparisons so far."""
        if not self._unchecked:
            return [_NOTE]
        names = listing(sorted(self._unchecked))
        return [_NOTE, f"Not held to the file, since rounding may change an integer or a size: {names}."]

    def compare(self, feed: Feed, reference: Expected) -> tuple[Pair, list[Pair]]:
        """Return the file's result with the reference's, and some pairs of results that differ by rounding alone."""
        of_file, rounded = self._file.run(feed), self._rounded.run(feed)
        draws = [self._dithered.run(feed) for _ in range(_DRAWS)]
        names = []
        for name, array in reference.outputs.items():
            shapes = {result[name].shape for result in (rounded, *draws)}
            if array.dtype.kind == "f" and len(shapes) == 1:
                names.append(name)
        self._unchecked |= reference.outputs.keys() - names

        def pair(wanted: Feed, actual: Feed) -> Pair:
            outputs = {name: wanted[name] for name in names}
            return ignoring_padding(replace(reference, outputs=outputs, roles={}), actual)

        return pair(of_file, reference.outputs), [pair(rounded, draw) for draw in draws]
