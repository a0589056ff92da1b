"""The job that explains a refusal. It makes the refused graph again, and leaves TensorRT to its trials."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import onnx_ir as ir

from modelgym_cli.api.build.plan import Preparation
from modelgym_cli.api.build.refusals.bisection import suspects
from modelgym_cli.api.build.refusals.culprits import Culprits
from modelgym_cli.api.build.refusals.remedies import Remedies
from modelgym_cli.api.build.refusals.trials import Trials
from modelgym_cli.api.compile import compile_model
from modelgym_cli.errors import Refusal, nodes_text
from modelgym_cli.files.json_records import from_record
from modelgym_cli.files.outputs import scratch_folder
from modelgym_cli.formats.rewrite_report import Measurements
from modelgym_cli.graph.analysis.signature import read_signature
from modelgym_cli.graph.source import Source
from modelgym_cli.jobs.worker import serve
from modelgym_cli.rewriting.recipe import RewrittenGraph
from modelgym_cli.settings.build import BuildSpec
from modelgym_cli.trt.builder.compiler import Compiler


def explain(
    model: str, spec: Mapping[str, Any], measurements: Mapping[str, Any] | None, seconds: float, refusal: Any
) -> dict[str, str]:
    """Return a refusal's `message` and `hint`. With no `measurements`, it came before the graph was rewritten."""
    settings = BuildSpec.from_json(spec)
    # A trial must leave nothing behind.
    settings = replace(settings, builder=replace(settings.builder, timing_cache=None))
    measured = None if measurements is None else from_record(measurements, Measurements)
    with scratch_folder() as folder:
        # The files of a trial that is killed go with this folder.
        tempfile.tempdir = str(folder)
        return _explain(Source.open(model), settings, measured, from_record(refusal, Refusal), Trials(seconds))


def _explain(
    file: Source, spec: BuildSpec, measured: Measurements | None, refusal: Refusal, trials: Trials
) -> dict[str, str]:
    source = file.edited(spec.edits)
    prepared = Preparation.of(spec, source)
    graph = None if measured is None else replace(prepared.recipe, measurements=measured).apply(source)
    culprits = Culprits(file, source, graph)
    if refusal.inputs:
        inputs = [value for value in culprits.model.graph.inputs if value.name in refusal.inputs]
        nodes = [node for value in inputs for node in value.consumers()]
    else:
        nodes = culprits.in_source(refusal.nodes)
    if not nodes and graph is not None:
        found = suspects(graph.model, refusal, partial(_compile, spec, prepared, graph), trials)
        if not found:
            return {"message": f"{refusal.message('the graph')} A second try built it.", "hint": "Build it again."}
        nodes = culprits.in_source(node.name or "" for node in found)
        if len(nodes) > 1:
            first, last = culprits.describe(nodes[0]), culprits.describe(nodes[-1])
            note = f"A search of {trials.seconds:g} s put the fault between {first} and {last}."
            hint = f"{refusal.hint} MGYM_EXPLAIN_SECONDS allows a longer search."
            return {"message": f"{refusal.message('the graph')} {note}", "hint": hint}
    build = partial(_build, file, measured)
    remedies = Remedies(spec=spec, signature=source.signature, culprits=culprits, build=build, trials=trials)
    message = refusal.message(nodes_text([culprits.describe(node) for node in nodes]))
    return {"message": f"{message} {culprits.why_not_repaired(nodes)}".strip(), "hint": remedies.advice(refusal, nodes)}


def _build(file: Source, measured: Measurements | None, spec: BuildSpec) -> None:
    source = file.edited(spec.edits)
    prepared = Preparation.of(spec, source)
    graph = replace(prepared.recipe, measurements=measured).apply(source)
    _compile(spec, prepared, graph, graph.model)


def _compile(spec: BuildSpec, prepared: Preparation, whole: RewrittenGraph, part: ir.Model) -> None:
    profiles = prepared.engine_profiles(read_signature(whole.model))
    with Compiler(prepared.sdk, spec.builder, tf32=spec.precision.tf32, device=spec.device) as compiler:
        compile_model(compiler, part, profiles)


if __name__ == "__main__":
    serve({"explain": explain})
