"""Tries the flags that might get a build past a refusal, and words those that do."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir

from modelgym_cli.api.build.refusals.branches import is_setting
from modelgym_cli.api.build.refusals.culprits import Culprits
from modelgym_cli.api.build.refusals.trials import OutOfTime, Trials
from modelgym_cli.errors import Refusal
from modelgym_cli.graph.cloning import clone_model
from modelgym_cli.graph.editing import CONTROL_FLOW, inputs_of
from modelgym_cli.graph.edits.cutting import cut, cut_before
from modelgym_cli.graph.edits.reach import following
from modelgym_cli.settings.build import BuildSpec
from modelgym_cli.settings.precision import Precision, PrecisionSettings
from modelgym_cli.tensors.signature import Signature, TensorSpec

_NOT_TRIED = "There was no time to try it: MGYM_EXPLAIN_SECONDS allows more."


@dataclass(frozen=True, kw_only=True)
class Remedies:
    """The search for flags with which one refused model builds."""

    spec: BuildSpec
    signature: Signature
    culprits: Culprits
    build: Callable[[BuildSpec], object]
    trials: Trials

    def advice(self, refusal: Refusal, nodes: Sequence[ir.Node]) -> str:
        """Return the step that gives up least of the model: other types, else a frozen input, else a cut."""
        if refusal.may_be_precision and (other_types := self._other_types(nodes)):
            return other_types
        if freezing := self._freezing(refusal, nodes):
            return freezing
        if cutting := self._cutting(nodes):
            return f"{cutting} Or: {refusal.hint}"
        return refusal.hint

    def _refusal_with(self, spec: BuildSpec) -> Refusal | None:
        return self.trials.refusal_of(partial(self.build, spec))

    def _other_types(self, nodes: Sequence[ir.Node]) -> str | None:
        for flags, precision in _milder_settings(self.spec.precision, nodes):
            try:
                if not self._refusal_with(replace(self.spec, precision=precision)):
                    return f"It builds with {flags}."
            except OutOfTime:
                # One node in fp32 costs little to try. Giving up the whole precision is advised only on proof.
                return f"Try {flags}. {_NOT_TRIED}" if flags.startswith("--keep-fp32") else None
        return None

    def _freezing(self, refusal: Refusal, nodes: Sequence[ir.Node]) -> str | None:
        settings = self._settings_of(refusal, nodes)
        # The first choice has each setting's first value, and the second its last.
        choices = [{spec.name: self._values_to_try(spec)[end] for spec in settings} for end in (0, -1)]
        working = []
        for values in choices[: 1 + (choices[0] != choices[1])] if settings else ():
            flags = _flags("--freeze", [f"{name}={value}" for name, value in values.items()])
            edits = replace(self.spec.edits, freeze={**self.spec.edits.freeze, **values})
            try:
                if not self._refusal_with(replace(self.spec, edits=edits)):
                    working.append(flags)
            except OutOfTime:
                if not working:
                    return f"Try {flags}, or the value that you need. {_NOT_TRIED}"
        if not working:
            return None
        has_others = any(spec.dtype != "bool" for spec in settings)
        return (
            f"It builds with {' or '.join(working)}, for that value alone.{' Give the one that you need.' * has_others}"
        )

    def _settings_of(self, refusal: Refusal, nodes: Sequence[ir.Node]) -> list[TensorSpec]:
        """Return the inputs of one integer or bool that alone decide an operand of the nodes, or of what holds them."""
        graph = self.culprits.model.graph
        settings = {spec.name: spec for spec in self.signature.inputs if is_setting(spec)}
        from_data = following(graph, (value for value in graph.inputs if value.name not in settings))
        readers = [each for node in nodes for each in self.culprits.enclosing(node)]
        operands = {value for node in readers for value in inputs_of(node)} - from_data
        return [
            settings[value.name]
            for value in graph.inputs
            if value.name in settings and (value.name in refusal.inputs or operands & following(graph, [value]))
        ]

    def _values_to_try(self, spec: TensorSpec) -> list[str]:
        if spec.dtype == "bool":
            return ["false", "true"]
        known = self.signature.value_ranges.get(spec.name)
        return [str(known.low) if known and known.low == known.high else "1"]

    def _cutting(self, nodes: Sequence[ir.Node]) -> str | None:
        """Cut before the nodes, and again before any others that TensorRT then names."""
        model, earlier = self.culprits.model, self.spec.edits.cut_at
        left_out = {self.culprits.enclosing(node)[-1] for node in nodes}
        while names := cut_before(model, left_out):
            lost = {value.name for value in following(model.graph, (v for node in left_out for v in node.outputs))}
            names += [name for name in earlier if name not in lost and name not in names]
            flags = _flags("--cut-at", names) + " in place of your own cut" * bool(earlier)
            try:
                refusal = self._refusal_with(replace(self.spec, edits=replace(self.spec.edits, cut_at=names)))
            except OutOfTime:
                return f"Try {flags}. {_NOT_TRIED}"
            if refusal is None:
                rest = clone_model(model)
                cut(rest, names)
                count = len(model.graph) - len(rest.graph)
                return f"It builds with {flags}, which leaves {count} of its {len(model.graph)} nodes to your own code."
            more = {self.culprits.enclosing(node)[-1] for node in self.culprits.in_source(refusal.nodes)}
            if more <= left_out:
                break
            left_out |= more
        return None


def _milder_settings(settings: PrecisionSettings, nodes: Sequence[ir.Node]) -> Iterator[tuple[str, PrecisionSettings]]:
    """Yield flags and their settings, from those that cost the least speed to those that cost the most."""
    converts = settings.precision != Precision.NONE
    if converts and nodes and nodes[0].op_type not in CONTROL_FLOW:
        name = nodes[0].name or ""
        yield _flags("--keep-fp32", [name]), replace(settings, keep_fp32=(*settings.keep_fp32, name))
    if settings.optimize:
        yield "--no-optimize", replace(settings, optimize=False)
    if converts:
        plain = PrecisionSettings(Precision.NONE, tf32=settings.tf32, optimize=settings.optimize)
        instead = " in place of the quantization flags" * settings.precision.is_quantized
        yield f"--precision none{instead}", plain
        if settings.optimize:
            yield f"--precision none --no-optimize{instead}", replace(plain, optimize=False)


def _flags(flag: str, values: Sequence[str]) -> str:
    return shlex.join(word for value in values for word in (flag, value))
