"""The outline of one check. `verify` and `build --verify` both run it.

The source is the user's ONNX file. A case is the inputs of one run. A stage is one pair of things to compare on the
cases, such as the engine and the source. The budget is the user's own limits, such as --max-error.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from modelgym_cli.api.verify.advice import advice_for
from modelgym_cli.api.verify.artifacts import save_failure
from modelgym_cli.api.verify.cases import Case, Cases
from modelgym_cli.api.verify.comparison import Comparison
from modelgym_cli.api.verify.expectation import Expectation, expectation_for
from modelgym_cli.api.verify.locate import Failure, Locator, run_as_engine, simulate
from modelgym_cli.api.verify.pixels import expected_io
from modelgym_cli.api.verify.request import VerifyRequest
from modelgym_cli.api.verify.results import Blame, Location, StageName, StageResult, VerifyResult
from modelgym_cli.api.verify.stages import judge_stages
from modelgym_cli.api.verify.under_test import ModelUnderTest, manifest_for_no_engine, open_under_test
from modelgym_cli.errors import InputError, require
from modelgym_cli.formats.manifest import Manifest
from modelgym_cli.formats.verify_record import record_verdict
from modelgym_cli.graph.precision.summary import effective_precision
from modelgym_cli.graph.randomness import seed_random_nodes
from modelgym_cli.graph.source import Source
from modelgym_cli.metrics.expected import OutputKind
from modelgym_cli.metrics.tolerances import tolerances_for
from modelgym_cli.rewriting.io import states_normalization
from modelgym_cli.settings.budget import Budget
from modelgym_cli.tensors.profiles import Profile
from modelgym_cli.tensors.resolving import resolve_within
from modelgym_cli.tensors.runner import Runner, check_interface
from modelgym_cli.trt.runtime.kernel_cache import cache_folder

_CANNOT_LOCATE = (
    "--locate needs a result that differs from the model's on every run, "
    "from a graph or an engine that mgym made from this very file."
)
_NORMALIZATION_UNCHECKED = (
    "The model has no image processor, so the normalization is taken to be the build's. --mean and --std check it."
)


def run_check(request: VerifyRequest) -> VerifyResult:
    """Run every stage on every case and judge them. Then save or locate the first failure, if asked to."""
    source = Source.open(request.model).as_built(request.engine)
    request = replace(request, shapes=source.without_removed(request.shapes))
    seed_random_nodes(source.model, request.seed)
    # The engine is closed before --locate builds others, which need its GPU memory.
    with ExitStack() as cleanup:
        if request.no_engine or request.engine is None:
            under_test = None
            manifest = manifest_for_no_engine(request.engine)
        else:
            under_test = open_under_test(request.engine, request.engine_options, request.seed, cleanup)
            manifest = under_test.manifest
        io = expected_io(source, manifest, request.data_options)
        if under_test:
            under_test = replace(under_test, io=io)
            check_interface(io.engine_signature(source.signature), under_test.runner, under_test.description)
        profiles = resolve_within(source.signature, request.shapes, _built_profiles(under_test, manifest))
        expectation = expectation_for(request, source, under_test, manifest, profiles[0])
        if io.image and not states_normalization(source, request.data_options):
            expectation = expectation.with_note(_NORMALIZATION_UNCHECKED)
        measurements = expectation.recipe.measurements if expectation.recipe else None
        cases = Cases(request, source, profiles, measurements, io)
        comparison = Comparison(request, source, expectation, under_test, _open_pytorch(request, source))
        comparison.run(cases)

    result = _make_result(request, source, expectation, comparison, cases)
    _refuse_unused_budget(request.budget, result)
    if under_test and under_test.sha256 and result.engine_ran and isinstance(request.engine, Path):
        record_verdict(request.engine, under_test.sha256, cache_folder(True), passed=result.passed)
    if result.passed:
        return result
    stage, failure = _first_failure(result, comparison, expectation)
    if request.save_failure:
        save_failure(request.save_failure, comparison.stages[stage].worst_run(failure.output), request.to_arguments())
        result = replace(result, saved_to=str(request.save_failure))
    if request.locate:
        other_cases = cases if cases.can_repeat else ()
        result = replace(result, location=_locate(request, source, expectation, manifest, stage, failure, other_cases))
    return result


def _built_profiles(under_test: ModelUnderTest | None, manifest: Manifest | None) -> Sequence[Profile]:
    if manifest:
        return manifest.source_profiles
    return under_test.runner.profiles if under_test else ()


def _open_pytorch(request: VerifyRequest, source: Source) -> Runner | None:
    if request.against is None:
        return None
    source.refuse_edits("--against")
    require("torch", "export", "--against")
    from modelgym_cli.export.original import pytorch_runner

    return pytorch_runner(request.against, source, trust_remote_code=request.trust_remote_code)


def _make_result(
    request: VerifyRequest, source: Source, expectation: Expectation, comparison: Comparison, cases: Cases
) -> VerifyResult:
    export_limit = tolerances_for(effective_precision(source.model), tf32=False).ceiling
    stages, blame = judge_stages(comparison.stages, expectation, export_limit)
    if comparison.reference_gave_nan:
        blame = [Blame.INPUTS]
    return VerifyResult(
        stages=tuple(stages),
        engine_ran=comparison.engine_ran,
        precision=expectation.precision,
        cases=comparison.case_count,
        samples=comparison.sample_count,
        seed=request.seed,
        blame=tuple(cause.value for cause in blame),
        notes=(*expectation.notes, *comparison.notes, *_notes_on_inputs(cases, stages)),
        inputs="generated" if request.data is None else "real",
        truncated=cases.truncated,
        stale=expectation.is_stale,
        advice=tuple(dict.fromkeys(advice_for(cause, request, expectation) for cause in blame)),
    )


def _notes_on_inputs(cases: Cases, stages: Sequence[StageResult]) -> Iterator[str]:
    for name, allowed in cases.ranges.items():
        yield f"The generated '{name}' runs from {allowed.low:.4g} to {allowed.high:.4g}, to suit the calibration."
    if cases.has_rounded_pixels:
        yield "The data's images do not come from 8-bit pixels. Both sides were given the nearest that do."
    if cases.truncated:
        yield f"{cases.truncated} of the texts did not fit the longest sequence, and were checked as cut to it."
    for output in stages[0].outputs if stages else ():
        if output.kind == OutputKind.DETECTIONS and output.agreement is None:
            yield f"No boxes in '{output.name}' were matched, since the model found no objects in these inputs."


def _refuse_unused_budget(budget: Budget, result: VerifyResult) -> None:
    """Raise an error if the check passed although a limit of the user's applied to no output."""
    outputs = [output for stage in result.stages for output in stage.outputs]
    if not result.passed:
        return
    if budget.min_agreement and all(output.agreement is None for output in outputs):
        raise InputError(
            "--min-agreement has no answers to count: no output gave classes, scores, boxes or integers.",
            "For embeddings use --min-cosine, and for other values --max-error. A detector needs images with objects.",
        )
    if budget.min_cosine and all(output.cosine is None for output in outputs):
        raise InputError(
            "--min-cosine has no vectors to compare: no output has several floats for a sample.",
            "Use --max-error or --min-agreement.",
        )


def _first_failure(result: VerifyResult, comparison: Comparison, expectation: Expectation) -> tuple[StageName, Failure]:
    """Return the first stage that failed, and its first wrong output with the case on which that was worst."""
    stage = next(stage for stage in result.stages if not stage.passed)
    output = next(output for output in stage.outputs if not output.passed)
    name = StageName(stage.name)
    case = comparison.stages[name].worst_run(output.name).case
    # An output that is compared exactly, or by --atol, has no limit by which to judge the tensors before it.
    limit = output.limit or expectation.tolerances.floor
    return name, Failure(case=case, output=output.name, limit=limit, criteria=comparison.criteria, io=expectation.io)


def _locate(
    request: VerifyRequest,
    source: Source,
    expectation: Expectation,
    manifest: Manifest | None,
    stage: StageName,
    failure: Failure,
    other_cases: Iterable[Case],
) -> Location:
    """Bisect the graph for the first wrong node, or say why this stage's failure cannot be located."""
    recipe = expectation.recipe
    if stage == StageName.NORMALIZATION:
        return Location(
            node=None, op=None, trials=0, remark="The fault is in the normalization, before the first node."
        )
    if stage == StageName.DEQUANTIZATION:
        return Location(node=None, op=None, trials=0, remark="The file's rounding hides where the fault is.")
    if recipe is not None and stage == StageName.GRAPH:
        return Locator(source, recipe, simulate, failure).locate_in_graph(other_cases)
    if recipe is not None and stage == StageName.ENGINE:
        run = run_as_engine(recipe, manifest, request.engine_options)
        return Locator(source, recipe, run, failure).locate_in_engine()
    return Location(node=None, op=None, trials=0, remark=_CANNOT_LOCATE)
