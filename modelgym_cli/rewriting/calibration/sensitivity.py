"""Measures which tensors hurt the model's outputs when rounded to 8 bits."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from modelgym_cli import progress
from modelgym_cli.cpu.session import CpuSession
from modelgym_cli.graph.analysis.weight_layers import WeightLayer
from modelgym_cli.graph.io.saving import temporary_onnx_file
from modelgym_cli.graph.precision.probes import exposed, switchable_rounding
from modelgym_cli.graph.speed.pipeline import nodes_on_one_token
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.padding import real_positions
from modelgym_cli.tensors.signature import Signature

# A model whose relative L2 error from rounding activations is over this has outliers that few samples understate.
_ERROR_GOAL = 0.05
# Its tensors are then left in float until the error is under this,
_AIM = 0.03
# but never so many that less than this share of the work would be in 8 bits.
LEAST_SHARE = 0.7
# Multiply-adds to spend on each tensor's trial: about 75 tokens of BERT-base.
_TRIAL_WORK = 6.5e9


def sensitive_tensors(
    model: ir.Model,
    signature: Signature,
    products: Sequence[WeightLayer],
    steps: Mapping[str, Array],
    storage: ir.DataType,
    samples: Sequence[Feed],
    work: Mapping[str, int],
) -> dict[str, float]:
    """The tensors to leave in float, each with the output error that it causes alone.

    `work` gives each product's multiply-adds for the first sample.
    """
    # A few logits are a noisy measure, so what the last product reads is watched too.
    last = products[-1].activation
    watched = [spec.name for spec in signature.outputs if spec.is_float] + [last.name or ""]
    with (
        switchable_rounding(model, products, steps, storage) as switches,
        exposed(model, [last]),
        temporary_onnx_file(model) as path,
    ):
        reference = CpuSession(path)

    def run(feed: Feed, rounded: Collection[str]) -> list[Array]:
        flags = {switch: np.array(name in rounded) for name, switch in switches.items()}
        results = reference.run(feed | flags, list(dict.fromkeys(watched)))
        return [real_positions(result, feed, signature) for result in results.values()]

    def squared_error(rounded: Collection[str], count: int) -> float:
        errors = [
            [
                (np.square(got - want, dtype=np.float64).sum(), np.square(want, dtype=np.float64).sum())
                for got, want in pairs
            ]
            for feed, wanted in zip(samples[:count], expected, strict=False)
            for pairs in [zip(run(feed, rounded), wanted, strict=True)]
        ]
        error, size = np.sum(errors, axis=0).T
        return float(np.nan_to_num(error / np.maximum(size, 1e-30)).mean())

    expected = [run(feed, ()) for feed in samples]
    total = squared_error(switches, len(samples))
    if total <= _ERROR_GOAL**2:
        return {}
    cost = dict.fromkeys(switches, 0)
    for product in products:
        cost[product.tensor] += work[product.name]
    count = _trial_count(samples, sum(cost.values()))
    # The floor on the share is for the graph as it will run.
    idle = nodes_on_one_token(model)
    whole = sum(amount for name, amount in work.items() if name not in idle)
    whole_eligible = sum(work[product.name] for product in products if product.name not in idle)
    alone = {}
    with progress.task("Finding the products that 8 bits would hurt", len(switches)) as advance:
        for name in switches:
            alone[name] = squared_error([name], count)
            advance(1)
    # Errors from separate tensors are close to independent, so their squares add. Both measures rest on few
    # samples, on which a confident classifier hides its errors, so the larger one counts.
    total = max(total, sum(alone.values()))
    remaining, spare = total, whole_eligible - LEAST_SHARE * whole
    weight = total / (sum(alone.values()) or 1)
    harmful = {}
    for name in sorted(alone, key=lambda each: -alone[each] / max(cost[each], 1)):
        # One that causes no more than its share of the error is not worth its share of the speed.
        stands_out = alone[name] * weight / total > cost[name] / sum(cost.values()) * remaining / total
        if remaining > _AIM**2 and cost[name] <= spare and stands_out:
            harmful[name] = math.sqrt(alone[name])
            remaining, spare = remaining - alone[name] * weight, spare - cost[name]
    return harmful


def _trial_count(samples: Sequence[Feed], first_work: int) -> int:
    sizes = np.cumsum([sum(array.size for array in feed.values()) for feed in samples])
    return max(1, int(np.searchsorted(sizes / max(sizes[0], 1) * first_work, _TRIAL_WORK, side="right")))
