"""Runs samples through a graph and keeps statistics of its tensors, never the tensors."""

import math
from collections.abc import Collection, Iterable, Mapping

import numpy as np
import onnx_ir as ir

from modelgym_cli import progress
from modelgym_cli.cpu.session import CpuSession
from modelgym_cli.errors import InputError
from modelgym_cli.graph.io.saving import temporary_onnx_file
from modelgym_cli.graph.precision.probes import exposed, min_max_outputs, shape_outputs
from modelgym_cli.rewriting.calibration.histogram import Histogram
from modelgym_cli.rewriting.calibration.reservoir import Reservoir
from modelgym_cli.settings.shapes import AxisRange
from modelgym_cli.tensors.batching import batch_range
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.padding import real_positions, single_samples
from modelgym_cli.tensors.signature import Signature

# Between these no decision depends on an amax, so the manifest need not carry it.
_UNREMARKABLE = (1e-4, 1e3)
_TRIAL_SAMPLES = 8


class ChannelStatistics:
    """The amax and the mean square of each channel along a tensor's last axis."""

    def __init__(self, width: int) -> None:
        self.amax = np.zeros(width, np.float32)
        self._squares = np.zeros(width)
        self._count = 0

    def add(self, magnitudes: Array) -> None:
        """Take in the absolute values from one run."""
        rows = magnitudes.reshape(-1, len(self.amax))
        np.maximum(self.amax, rows.max(axis=0, initial=0), out=self.amax)
        self._squares += np.einsum("ij,ij->j", rows, rows)
        self._count += len(rows)

    @property
    def mean_squares(self) -> Array:
        """Each channel's mean square over all runs so far."""
        return self._squares / max(self._count, 1)


class Observations:
    """The statistics of a model's tensors, by name, which grow with each run."""

    def __init__(self, names: Iterable[str], watched: Iterable[str], by_channel: Collection[str]) -> None:
        self.amax = dict.fromkeys(names, 0.0)
        """The largest finite magnitude of every fp32 tensor."""
        self.histograms = {name: Histogram() for name in watched}
        self.channels: dict[str, ChannelStatistics] = {}
        self.runs = 0
        self.samples = 0
        """More than `runs` if the model cannot take one sample at a time."""
        self._by_channel = by_channel
        self._reservoir = Reservoir(_TRIAL_SAMPLES)

    @property
    def trial_samples(self) -> list[Feed]:
        """A few of the samples, drawn evenly from the whole stream."""
        return self._reservoir.samples

    def extreme_amax(self) -> dict[str, float]:
        """Return the amax of the tensors that come near a 16-bit type's limits."""
        low, high = _UNREMARKABLE
        return {name: amax for name, amax in self.amax.items() if amax and not low < amax < high}

    def add_extreme(self, name: str, value: float) -> None:
        """Take in a tensor's least or greatest value."""
        # An infinity is a mask's, and fits every type.
        if math.isfinite(value):
            self.amax[name] = max(self.amax[name], abs(value))

    def add_tensor(self, name: str, tensor: Array) -> None:
        """Take in all the values of a watched tensor."""
        magnitudes = np.abs(tensor)
        if not np.isfinite(magnitudes.max(initial=0)):
            raise InputError(
                f"The tensor '{name}' is NaN or infinite on sample {self.runs + 1}.",
                "Check that sample and its preprocessing. No range can be measured from it.",
            )
        self.histograms[name].add(magnitudes)
        if name in self._by_channel:
            self.channels.setdefault(name, ChannelStatistics(tensor.shape[-1])).add(magnitudes)

    def finish_run(self, feed: Feed, samples: int) -> None:
        """Count a run, and perhaps keep its inputs as a trial sample."""
        self._reservoir.offer(feed)
        self.runs += 1
        self.samples += samples


def observe(
    model: ir.Model,
    signature: Signature,
    samples: Iterable[Feed],
    watched: Iterable[ir.Value] = (),
    by_channel: Collection[str] = (),
) -> Observations:
    """Run the samples on the CPU, and return every tensor's amax.

    The `watched` tensors also get a histogram, and those of them named in `by_channel` get channel statistics.
    """
    tensors = {value.name or "": value for value in watched if value.graph is model.graph}
    with min_max_outputs(model) as probes, exposed(model, tensors.values()), temporary_onnx_file(model) as path:
        session = CpuSession(path)
    seen = Observations(probes.values(), tensors, by_channel)
    batch = batch_range(signature.inputs, AxisRange(1, 1, 1))
    samples_per_run = batch.min if batch else 1
    with progress.task("Measuring value ranges") as advance:
        for feed in single_samples(samples, signature):
            results = session.run(feed, [*probes, *tensors])
            for probe, name in probes.items():
                seen.add_extreme(name, float(results[probe]))
            for name in tensors:
                seen.add_tensor(name, real_positions(results.pop(name), feed, signature))
            seen.finish_run(feed, samples_per_run)
            advance(1)
    if not seen.runs:
        raise InputError("Every sample is padding throughout.", "The mask needs 1 for each real token.")
    return seen


def tensor_shapes(model: ir.Model, feed: Feed, values: Iterable[ir.Value]) -> Mapping[str, tuple[int, ...]]:
    """Return these tensors' shapes by name, from a real run, since shape inference gives up at a computed Reshape."""
    in_main_graph = [value for value in values if value.graph is model.graph]
    with shape_outputs(model, in_main_graph) as probes, temporary_onnx_file(model) as path:
        session = CpuSession(path)
    shapes = session.run(feed, list(probes))
    return {probes[probe]: tuple(shape.tolist()) for probe, shape in shapes.items()}
