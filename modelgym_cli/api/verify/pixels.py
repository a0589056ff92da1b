"""Checks the normalization inside an engine that was built with --uint8-images.

The source is given pixels that NumPy has normalized as the source's own processor says, and never as the engine's
manifest does, since a wrong mean would then be wrong on both sides.
"""

from dataclasses import replace

import onnx_ir as ir

from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.formats.manifest import Manifest
from modelgym_cli.graph.precision.io_types import set_io_types
from modelgym_cli.graph.source import Source
from modelgym_cli.metrics.expected import Expected
from modelgym_cli.rewriting.io import states_normalization, with_normalization
from modelgym_cli.settings.data import DataOptions
from modelgym_cli.tensors.engine_io import EngineIo, ImageInput
from modelgym_cli.tensors.feeds import Feed

_OUTPUT = "normalized"


def expected_io(source: Source, manifest: Manifest | None, options: DataOptions) -> EngineIo:
    """Return how the engine's tensors ought to relate to the source's."""
    io = manifest.io if manifest else EngineIo()
    io.check_source(source.signature)
    if io.image is None or not states_normalization(source, options):
        return io
    return replace(io, image=with_normalization(io.image, source, options))


class NormalizationCheck:
    """Runs the graph's first steps alone. A slightly wrong mean can move the outputs less than rounding does."""

    def __init__(self, built: ImageInput, expected: ImageInput) -> None:
        self._expected = expected
        image = ir.val(built.name, ir.DataType.FLOAT, ir.Shape([None] * 4))
        result = ir.val(f"{built.name}.{_OUTPUT}", ir.DataType.FLOAT, ir.Shape([None] * 4))
        identity = ir.node("Identity", [image], outputs=[result])
        model = ir.Model(
            ir.Graph([image], [result], nodes=[identity], opset_imports={"": 17}, name=_OUTPUT), ir_version=8
        )
        set_io_types(model, EngineIo(image=built))
        self._steps = CpuModel(model)

    def compare(self, feed: Feed) -> tuple[Expected, Feed]:
        """Return the source's image, and what the graph makes of the same pixels."""
        name = self._expected.name
        pixels = self._expected.pixels(feed[name])
        (actual,) = self._steps.run({name: pixels}).values()
        return Expected(outputs={name: self._expected.normalized(pixels)}, batch=len(pixels)), {name: actual}
