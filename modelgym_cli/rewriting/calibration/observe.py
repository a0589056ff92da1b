"""Runs samples through a graph and keeps statistics of its tensors, never the tensors."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from modelgym_cli import progress
from modelgym_cli.cpu.session import CpuSession
from modelgym_cli.errors import InputError
from modelgym_cli.graph.io.saving import temporary_onnx_file
from modelgym_cli.graph.precision.probes import exposed, peak_outputs, shape_outputs
from modelgym_cli.rewriting.calibration.histogram import Histogram
from modelgym_cli.settings.shapes import AxisRange
from modelgym_cli.tensors.batching import batch_range
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.padding import real_positions, single_samples
from modelgym_cli.tensors.signature import Signature

# Between these no decision depends on a peak, so the manifest need not carry it.
_UNREMARKABLE = (1e-4, 1e3)
_TRIAL_SAMPLES = 8


class ChannelStatistics:
    """Along a tensor's last axis."""

    def __init__(self, width: int) -> None:
        self.peaks = np.zeros(width, np.float32)
        self._squares = np.zeros(width)
        self._count = 0

    def add(self, magnitudes: Array) -> None:
        rows = magnitudes.reshape(-1, len(self.peaks))
        np.maximum(self.peaks, rows.max(axis=0, initial=0), out=self.peaks)
        self._squares += np.einsum("ij,ij->j", rows, rows)
        self._count += len(rows)

    @property
    def mean_squares(self) -> Array:
        return self._squares / max(self._count, 1)


@dataclass
class Observations:
    peaks: dict[str, float]
    """The largest finite magnitude of every fp32 tensor."""
    histograms: dict[str, Histogram]
    channels: dict[str, ChannelStatistics] = field(default_factory=dict)
    trial_samples: list[Feed] = field(default_factory=list)
    """A few of the samples, drawn evenly from the whole stream."""
    runs: int = 0
    samples: int = 0

    def extreme_amax(self) -> dict[str, float]:
        low, high = _UNREMARKABLE
        return {name: peak for name, peak in self.peaks.items() if peak and not low < peak < high}


def observe(
    model: ir.Model,
    signature: Signature,
    samples: Iterable[Feed],
    watched: Iterable[ir.Value] = (),
    by_channel: Collection[str] = (),
) -> Observations:
    """Peaks for every tensor, histograms for the `watched`, and channel statistics for some of those."""
    tensors = {value.name or "": value for value in watched if value.graph is model.graph}
    with peak_outputs(model) as probes, exposed(model, tensors.values()), temporary_onnx_file(model) as path:
        reference = CpuSession(path)
    seen = Observations(dict.fromkeys(probes.values(), 0.0), {name: Histogram() for name in tensors})
    batch = batch_range(signature.inputs, AxisRange(1, 1, 1))
    rng = np.random.default_rng(0)
    with progress.task("Measuring value ranges") as advance:
        for feed in single_samples(samples, signature):
            results = reference.run(feed, [*probes, *tensors])
            for probe, name in probes.items():
                # An infinity is a mask's, and fits every type.
                if math.isfinite(size := abs(float(results[probe]))):
                    seen.peaks[name] = max(seen.peaks[name], size)
            for name in tensors:
                _record(seen, name, real_positions(results.pop(name), feed, signature), name in by_channel)
            slot = seen.runs if seen.runs < _TRIAL_SAMPLES else int(rng.integers(seen.runs + 1))
            if slot < _TRIAL_SAMPLES:
                seen.trial_samples[slot : slot + 1] = [{name: array.copy() for name, array in feed.items()}]
            seen.runs += 1
            seen.samples += batch.min if batch else 1
            advance(1)
    if not seen.runs:
        raise InputError("Every sample is padding throughout.", "The mask needs 1 for each real token.")
    return seen


def _record(seen: Observations, name: str, tensor: Array, by_channel: bool) -> None:
    magnitudes = np.abs(tensor)
    if not np.isfinite(magnitudes.max(initial=0)):
        raise InputError(
            f"The tensor '{name}' is NaN or infinite on sample {seen.runs + 1}.",
            "Check that sample and its preprocessing. No range can be measured from it.",
        )
    seen.histograms[name].add(magnitudes)
    if by_channel:
        seen.channels.setdefault(name, ChannelStatistics(tensor.shape[-1])).add(magnitudes)


def tensor_shapes(model: ir.Model, feed: Feed, values: Iterable[ir.Value]) -> Mapping[str, tuple[int, ...]]:
    """From a real run, since shape inference gives up at a computed Reshape."""
    with (
        shape_outputs(model, [value for value in values if value.graph is model.graph]) as probes,
        temporary_onnx_file(model) as path,
    ):
        reference = CpuSession(path)
    return {probes[probe]: tuple(shape.tolist()) for probe, shape in reference.run(feed, list(probes)).items()}
