"""Runs the source model for the right results, with all that is needed to judge other results against them."""

from dataclasses import replace

from modelgym_cli.cpu.close_calls import CloseCalls
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.graph.analysis.output_layout import OutputTracer
from modelgym_cli.graph.analysis.output_roles import find_roles, is_named_as_class_scores
from modelgym_cli.graph.precision.probes import shape_outputs
from modelgym_cli.graph.repair.rounding import unrounded
from modelgym_cli.graph.source import Source
from modelgym_cli.metrics.expected import Expected, OutputKind, Role
from modelgym_cli.settings.budget import Budget
from modelgym_cli.tensors.batching import batch_size
from modelgym_cli.tensors.feeds import Feed, shapes_of


class Reference:
    """The source model in fp32, as its file has it. Only the activations of integer operators are left unrounded."""

    def __init__(self, source: Source, noise: float, budget: Budget | None = None) -> None:
        """Load the model.

        Args:
            source: The model, which stays as it is.
            noise: How far the precision under test may move a score, relative to the scores' spread.
            budget: The user's limits. Ignored outputs are left out. If they ask for agreement and no output is seen to
                hold answers, the first that could is taken for class scores.
        """
        budget = budget or Budget()
        source = unrounded(source)
        self._signature = source.signature
        self._outputs = budget.judged_outputs([spec.name for spec in source.signature.outputs])
        self._needs_answers = budget.min_agreement is not None
        self._model = source.clone().model
        self._tracer = OutputTracer(self._model)
        with shape_outputs(self._model, self._tracer.needs_shapes) as self._shape_probes:
            self.session = CpuModel.exact(self._model)
            """It gives the shapes of some inner tensors too, which `interpret` needs."""
        self._close_calls = CloseCalls(source, noise)
        self._roles: dict[str, Role] | None = None

    def run(self, feed: Feed) -> Expected:
        """Return the source's result on one input."""
        return self.interpret(feed, self.session.run(feed))

    def interpret(self, feed: Feed, results: Feed) -> Expected:
        """Return the source's result on one input, given what `session` gave for it here or in another process."""
        shapes = shapes_of(results)
        shapes |= {tensor: tuple(results[probe].tolist()) for probe, tensor in self._shape_probes.items()}
        outputs = {name: results[name] for name in self._outputs}
        layouts = {
            name: self._tracer.layout(name, shapes, has_one_scale=is_named_as_class_scores(name))
            for name, array in outputs.items()
            if array.dtype.kind == "f"
        }
        mask = self._signature.padding_mask
        expected = Expected(
            outputs=outputs,
            layouts=layouts,
            batch=batch_size(self._signature, shapes_of(feed)),
            mask=feed[mask.name] if mask else None,
        )
        if self._roles is None:
            self._roles = self._find_roles(expected)
        return replace(expected, roles=self._roles)

    def _find_roles(self, run: Expected) -> dict[str, Role]:
        roles = find_roles(self._model, self._tracer, run)
        has_answers = any(role.kind not in (OutputKind.VALUES, OutputKind.EMBEDDING) for role in roles.values())
        if self._needs_answers and not has_answers:
            for name, array in run.outputs.items():
                if roles[name].kind == OutputKind.VALUES and array.ndim > 1 and array.shape[-1] > 1:
                    return roles | {name: Role(kind=OutputKind.CLASSES)}
        return roles

    def settle(self, feed: Feed, expected: Expected, actual: Feed) -> Expected:
        """Return the right result that is nearest to `actual`, where the source made a decision by a close call."""
        settled = self._close_calls.settle(feed, expected.outputs, actual)
        if not settled:
            return expected
        layouts = dict(expected.layouts)
        for name, array in settled.items():
            if array.shape != expected.outputs[name].shape:
                layouts.pop(name, None)
        return replace(expected, outputs=expected.outputs | settled, layouts=layouts, unsettled=expected.outputs)
