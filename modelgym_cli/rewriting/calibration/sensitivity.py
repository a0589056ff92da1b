"""Measures which tensors hurt the model's outputs when rounded to 8 bits."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from modelgym_cli import progress
from modelgym_cli.cpu.session import CpuSession
from modelgym_cli.graph.analysis.weight_layers import WeightLayer
from modelgym_cli.graph.io.saving import temporary_onnx_file
from modelgym_cli.graph.precision.probes import exposed, switchable_rounding
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.padding import real_positions
from modelgym_cli.tensors.signature import Signature

# Returns the names of some of a model's nodes.
NodeFinder = Callable[[ir.Model], Collection[str]]

# A model whose relative L2 error from rounding activations is over this has outliers that few samples understate.
_ACCEPTABLE_ERROR = 0.05
# Its tensors are then left in float until the error is under this,
_TARGET_ERROR = 0.03
# but never so many that less than this share of the MACs would be in 8 bits.
_LEAST_QUANTIZED_SHARE = 0.7
# What to spend on each tensor's trial: about 75 tokens of BERT-base.
_MACS_PER_TRIAL = 6.5e9


class RoundingTrials:
    """Runs a few samples with any set of the layers' activations rounded, and compares with the exact outputs."""

    def __init__(
        self,
        model: ir.Model,
        signature: Signature,
        layers: Sequence[WeightLayer],
        scales: Mapping[str, Array],
        storage: ir.DataType,
        samples: Sequence[Feed],
    ) -> None:
        # A few logits are a noisy measure, so what the last layer reads is watched too.
        last_input = layers[-1].activation
        outputs = [spec.name for spec in signature.outputs if spec.is_float]
        self._watched = list(dict.fromkeys([*outputs, last_input.name or ""]))
        with (
            switchable_rounding(model, layers, scales, storage) as self._switches,
            exposed(model, [last_input]),
            temporary_onnx_file(model) as path,
        ):
            self._session = CpuSession(path)
        self._signature = signature
        self.samples = samples
        self._exact = [self._run(feed, rounded=()) for feed in samples]

    def squared_error(self, rounded: Collection[str], sample_count: int) -> float:
        """Return the squared relative L2 error from rounding these tensors, averaged over the outputs."""
        errors = np.zeros(len(self._watched))
        norms = np.zeros(len(self._watched))
        for feed, exact in zip(self.samples[:sample_count], self._exact, strict=False):
            results = self._run(feed, rounded)
            errors += [_squared_difference(got, want) for got, want in zip(results, exact, strict=True)]
            norms += [_sum_of_squares(want) for want in exact]
        return float(np.nan_to_num(errors / np.maximum(norms, 1e-30)).mean())

    def _run(self, feed: Feed, rounded: Collection[str]) -> list[Array]:
        flags = {switch: np.array(name in rounded) for name, switch in self._switches.items()}
        results = self._session.run(feed | flags, self._watched)
        return [real_positions(result, feed, self._signature) for result in results.values()]


def _sum_of_squares(array: Array) -> float:
    # An infinity is a mask's.
    return float(np.square(array[np.isfinite(array)], dtype=np.float64).sum())


def _squared_difference(actual: Array, expected: Array) -> float:
    """Return the sum of squared errors. An output whose data-dependent shape has changed gives no measure."""
    if actual.shape != expected.shape:
        return 0.0
    is_finite = np.isfinite(expected)
    return float(np.square(actual[is_finite] - expected[is_finite], dtype=np.float64).sum())


def sensitive_tensors(
    trials: RoundingTrials,
    layers: Sequence[WeightLayer],
    macs: Mapping[str, int],
    negligible_nodes: Callable[[], Collection[str]],
) -> dict[str, float]:
    """Return the tensors to leave in float, each with the output error that it causes alone.

    Args:
        trials: The model with these layers' rounding made switchable.
        layers: The layers that can be quantized.
        macs: The cost of every layer, quantizable or not, for the first of the trials' samples.
        negligible_nodes: Names the nodes that will cost almost nothing in the final graph.
    """
    tensor_macs: dict[str, int] = {}
    for layer in layers:
        tensor_macs[layer.calibration_name] = tensor_macs.get(layer.calibration_name, 0) + macs[layer.name]
    total_error = trials.squared_error(tensor_macs.keys(), len(trials.samples))
    if total_error <= _ACCEPTABLE_ERROR**2:
        return {}

    spare_macs = _spare_macs(layers, macs, negligible_nodes())
    sample_count = _affordable_samples(trials.samples, sum(tensor_macs.values()))
    errors = {}
    with progress.task("Finding the layers that 8 bits would hurt", len(tensor_macs)) as advance:
        for name in tensor_macs:
            errors[name] = trials.squared_error([name], sample_count)
            advance(1)
    return _choose(errors, total_error, tensor_macs, spare_macs)


def _spare_macs(layers: Sequence[WeightLayer], macs: Mapping[str, int], negligible: Collection[str]) -> float:
    """Return how many MACs may go back to float. The floor on the share is for the graph as it will run."""
    total = sum(amount for name, amount in macs.items() if name not in negligible)
    quantizable = sum(macs[layer.name] for layer in layers if layer.name not in negligible)
    return quantizable - _LEAST_QUANTIZED_SHARE * total


def _affordable_samples(samples: Sequence[Feed], first_sample_macs: int) -> int:
    """Return how many samples each trial can run, taking a sample's cost to follow its size."""
    sizes = [sum(array.size for array in feed.values()) for feed in samples]
    running_macs = np.cumsum(sizes) / max(sizes[0], 1) * first_sample_macs
    return max(1, int(np.searchsorted(running_macs, _MACS_PER_TRIAL, side="right")))


def _choose(
    errors: Mapping[str, float], total_error: float, macs: Mapping[str, int], spare_macs: float
) -> dict[str, float]:
    """Take the tensors that cause most error for each MAC, while error and spare MACs remain. Errors come squared."""
    # Errors from separate tensors are close to independent, so their squares add. Both measures rest on few
    # samples, on which a confident classifier hides its errors, so the larger one counts.
    remaining_error = max(total_error, sum(errors.values()))
    correction = remaining_error / (sum(errors.values()) or 1)
    total_macs = sum(macs.values())
    chosen = {}
    for name in sorted(errors, key=lambda each: -errors[each] / max(macs[each], 1)):
        error = errors[name] * correction
        # One that causes no more than its share of the error is not worth its share of the speed.
        stands_out = error > macs[name] / total_macs * remaining_error
        if stands_out and remaining_error > _TARGET_ERROR**2 and macs[name] <= spare_macs:
            chosen[name] = math.sqrt(errors[name])
            remaining_error -= error
            spare_macs -= macs[name]
    return chosen
