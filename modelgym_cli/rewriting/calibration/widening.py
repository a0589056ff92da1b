"""Finds the nodes that must stay in fp32 for a 16-bit graph to give the source's results on the user's samples.

    before:  MatMul (fp16) -> Add (fp16) -> Sub (fp16) -> MatMul (fp16)
    after:   MatMul (fp16) -> Add (fp32) -> Sub (fp32) -> MatMul (fp16)

Here the Add brings in a large offset that the Sub takes away. No value is out of range, and no pattern shows the loss.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from modelgym_cli import progress
from modelgym_cli.errors import InputError, MgymError
from modelgym_cli.graph.cloning import clone_model
from modelgym_cli.graph.editing import HALF_TYPES, MATMULS_AND_CONVS, op_of, tensors_of
from modelgym_cli.graph.precision.summary import effective_precision
from modelgym_cli.graph.source import Source
from modelgym_cli.metrics.results import OutputResult
from modelgym_cli.metrics.tolerances import SIMULATION_ALLOWANCE
from modelgym_cli.rewriting.calibration.reservoir import Reservoir
from modelgym_cli.rewriting.calibration.simulation import SimulationCheck
from modelgym_cli.tensors.feeds import Feed
from modelgym_cli.tensors.padding import single_samples

_log = logging.getLogger(__name__)

# Converts a graph in place, apart from the nodes that are named.
Converter = Callable[[ir.Model, Iterable[str]], object]

_REASON = "its rounding changes the outputs on the calibration samples"
_MOST_SAMPLES = 64
_MOST_SAMPLE_BYTES = 16 * 2**20
# Each trial converts and runs the whole graph. One faulty spot among a thousand nodes takes about 20.
_MOST_TRIALS = 64
# These shares of verify's limit leave room for the engine, which rounds inside its kernels too. A graph within the
# first is left alone, as ResNet-50 in bf16 is. Any other is brought within the second.
_HEALTHY_SHARE, _TARGET_SHARE = 1 / 2, 1 / SIMULATION_ALLOWANCE


@dataclass(frozen=True, kw_only=True)
class Widening:
    """The nodes to keep in fp32, and what to tell the user."""

    nodes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def with_reasons(nodes: Iterable[str]) -> dict[str, str]:
    """Return the names of widened nodes, each with the reason to report."""
    return dict.fromkeys(nodes, _REASON)


class Widener:
    """Keeps the source as it is now, and some of the samples as they go by, to check the conversion with."""

    def __init__(self, source: Source, *, tf32: bool) -> None:
        self._source = source.clone()
        self._tf32 = tf32
        self._reservoir = Reservoir(_MOST_SAMPLES, _MOST_SAMPLE_BYTES)

    def sampling(self, feeds: Iterable[Feed]) -> Iterator[Feed]:
        """Yield the feeds as they are, and keep some of their samples."""
        for feed in feeds:
            for sample in single_samples([feed], self._source.signature):
                self._reservoir.offer(sample)
            yield feed

    def widen(self, model: ir.Model, convert: Converter) -> Widening:
        """Return what `convert` must leave in fp32. `model` is the fp32 graph, which stays as it is."""

        def converted(nodes: Iterable[str]) -> ir.Model:
            trial = clone_model(model)
            convert(trial, nodes)
            return trial

        try:
            return self._widen(model, converted)
        except MgymError as error:
            return Widening(notes=(f"The converted graph was not compared with the source. {error.message}",))

    def _widen(self, model: ir.Model, converted: Callable[[Iterable[str]], ir.Model]) -> Widening:
        plain = converted(())
        precision = effective_precision(plain)
        if precision == "fp32":
            return Widening()
        with progress.task("Comparing the converted graph with the source"):
            check = SimulationCheck(self._source, self._reservoir.samples, precision)
            names = {node.name for node in model.graph.all_nodes()}
            narrow = {node.name or "": op_of(node) for node in _half_nodes(plain) if node.name in names}
            fault = _fault(check, plain, _HEALTHY_SHARE)
        if fault is None:
            return Widening()

        found = f"In {precision} the graph is too far from the source on {check.samples} of the samples: {fault}."
        with progress.task("Finding the nodes that need fp32") as advance:

            def is_enough(nodes: Iterable[str]) -> bool:
                advance(1)
                return _fault(check, converted(nodes), _TARGET_SHARE) is None

            if remaining := _fault(check, converted(narrow), _TARGET_SHARE):
                return Widening(notes=(f"{found} fp32 does not help ({remaining}). Try --no-optimize.",))
            nodes = fewest_needed(list(narrow), is_enough)
            final = converted(nodes)
            is_all_fp32 = effective_precision(final) == "fp32"
            error = _error_text(check.judge(final, _TARGET_SHARE).worst)
        if is_all_fp32:
            notes = [f"{found} Only keeping every node in fp32 helps, so this is an fp32 graph, {error}."]
        else:
            notes = [f"{found} It now keeps {len(nodes)} of those {len(narrow)} nodes in fp32, {error}."]
        if self._tf32 and any(narrow[name] in MATMULS_AND_CONVS for name in nodes):
            notes.append(
                "A MatMul or Conv is kept in fp32, but TF32 rounds its inputs as fp16 does. "
                "If the engine fails mgym verify, add --no-tf32."
            )
        return Widening(nodes=tuple(nodes), notes=tuple(notes))


def fewest_needed(nodes: Sequence[str], is_enough: Callable[[list[str]], bool]) -> list[str]:
    """Return a small part of `nodes` that is enough, given that all of them are and none of them is not.

    It drops runs of neighbours, the longest first, and halves each run that cannot be dropped. So it finds any number
    of separate faults, and nodes that help only together. When the trials run out, what is left is still enough.
    """
    needed = list(nodes)
    # Each of these runs holds a node that is needed.
    runs = deque([nodes])
    trials = 0
    while runs and trials < _MOST_TRIALS:
        run = runs.popleft()
        if len(run) < 2:
            continue
        # Later layers magnify an error, so the later half is the likelier to do no harm.
        earlier, later = run[: len(run) // 2], run[len(run) // 2 :]
        for half, other in ((later, earlier), (earlier, later)):
            trials += 1
            dropped = set(half)
            rest = [name for name in needed if name not in dropped]
            if is_enough(rest):
                needed = rest
                runs.append(other)
                break
        else:
            runs += [later, earlier]
    return needed


def _half_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if any(value.dtype in HALF_TYPES for value in tensors_of(node))]


def _fault(check: SimulationCheck, converted: ir.Model, share_of_limit: float) -> str | None:
    """Return what is wrong with a converted graph's results, if anything."""
    try:
        verdict = check.judge(converted, share_of_limit)
    except InputError as error:
        # The source ran on these samples, so rounding has spoiled an index or a size.
        _log.debug("%s", error.message)
        return "it stops with an error"
    return None if verdict.passed else f"in '{verdict.worst.name}', {verdict.worst.problem}"


def _error_text(worst: OutputResult) -> str:
    if worst.relative_l2 is None:
        return "and gives the source's results"
    return f"with a relative L2 error of {worst.relative_l2:.2g}"
