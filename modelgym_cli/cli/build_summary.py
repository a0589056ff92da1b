"""What `mgym build` prints when it is done: half a screen that ends with the next command, or with -v everything."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import RenderableType

from modelgym_cli.cli import views
from modelgym_cli.cli.verify import render_verification
from modelgym_cli.settings.engine import EngineOptions
from modelgym_cli.tensors.ladder import ladder
from modelgym_cli.tensors.profiles import axis_ranges
from modelgym_cli.tensors.signature import Signature

if TYPE_CHECKING:
    from modelgym_cli.api.build import BuildResult
    from modelgym_cli.formats.manifest import Manifest


def render_build(result: "BuildResult", model: Path, loading: EngineOptions, verbose: bool) -> Iterator[RenderableType]:
    """Yield the summary of a build. `loading` is what the next command needs to load the engine."""
    manifest = result.manifest
    size = views.size_text(manifest.engine["bytes"])
    outcome = "Unchanged" if result.skipped else "Built"
    yield views.headline(outcome, f"{result.engine} ({manifest.precision_used}, {size})")
    yield from _in_full(manifest) if verbose else _in_brief(manifest)
    if packing := manifest.packing:
        exact = f", with exact profiles for {', '.join(map(str, packing.ladder))}" if packing.ladder else ""
        yield f"Packed: up to {packing.max_rows} rows of {packing.row_length} tokens in a run{exact}."
    elif _could_gain_from_pins(manifest):
        yield "Exact shapes run faster than a range: --pin auto adds a few, and takes longer to build."
    if result.verification is not None:
        yield ""
        yield from render_verification(result.verification)
    if result.deleted:
        yield f"Deleted {', '.join(map(str, result.deleted))}"
    if result.verification is None or result.verification.passed:
        yield _next_step(result, model, loading)


def _in_brief(manifest: "Manifest") -> Iterator[RenderableType]:
    yield from views.tensors(manifest.inputs, manifest.outputs, brief=True)
    if not manifest.packing and (sizes := _sizes(manifest)):
        yield sizes
    for label, fact in views.engine_facts(manifest):
        yield f"{label}: {fact}"
    yield from views.precision_in_brief(manifest.precision)


def _in_full(manifest: "Manifest") -> Iterator[RenderableType]:
    yield from views.tensors(manifest.inputs, manifest.outputs)
    yield from views.profiles(manifest.profiles)
    yield from views.engine_extras(manifest)
    yield from views.precision(manifest.precision, every_node=True)
    yield ""


def _sizes(manifest: "Manifest") -> str | None:
    """Describe the general profile by its axes, and count the other profiles."""
    general, *others = manifest.profiles
    clauses = []
    for axis, sizes in axis_ranges(manifest.inputs, general).items():
        is_exact = sizes.min == sizes.max
        clauses.append(f"{axis} {sizes.min}" if is_exact else f"{axis} {sizes.min} to {sizes.max} (opt {sizes.opt})")
    if others:
        clauses.append(f"and {views.counted(len(others), 'more profile')}")
    return f"Sizes: {', '.join(clauses)}" if clauses else None


def _could_gain_from_pins(manifest: "Manifest") -> bool:
    general, *others = manifest.profiles
    signature = Signature(manifest.inputs, manifest.outputs)
    return not others and bool(ladder(signature, axis_ranges(manifest.inputs, general)))


def _next_step(result: "BuildResult", model: Path, loading: EngineOptions) -> str:
    """Suggest checking the engine until it has run against its source, and then using it."""
    has_run = result.verification is not None and result.verification.engine_ran
    if has_run or result.deleted:
        answers = "answers.jsonl" if result.manifest.task else "outputs.npz"
        words = ["run", result.engine, "--data", "SAMPLES", "-o", answers]
    else:
        words = ["verify", model, result.engine]
    where = "" if result.manifest.gpu else ", on a machine with a GPU"
    return f"Next{where}: {views.command(*words, *loading.to_flags())}"
