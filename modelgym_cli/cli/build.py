"""`mgym build`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from modelgym_cli.cli.build_summary import render_build
from modelgym_cli.cli.builder_options import BuilderOptions
from modelgym_cli.cli.options import (
    BudgetOptions,
    EditOptions,
    IoOptions,
    PrecisionOptions,
    ReadingOptions,
    ShapeOptions,
    TargetOptions,
    TerminalOptions,
    one_of,
    option,
)
from modelgym_cli.errors import CheckFailedError, InputError
from modelgym_cli.settings.engine import EngineOptions


def build(
    *,
    source: Annotated[Path | None, typer.Argument(metavar="MODEL.onnx", help="The model.", show_default=False)] = None,
    onnx_path: Annotated[
        Path | None, option(None, "--input", "--onnx-path", metavar="FILE", help="The model, as an option.")
    ] = None,
    output: Annotated[
        Path | None,
        option(
            None,
            "--output",
            "--engine-path",
            "-o",
            metavar="FILE",
            help="The engine.",
            default="MODEL.engine",
        ),
    ] = None,
    save_onnx: Annotated[
        Path | None,
        option(None, "--save-onnx", metavar="FILE", help="Also save the graph given to TensorRT."),
    ] = None,
    verify: Annotated[bool, option(None, "--verify", help="Then run mgym verify on the engine.")] = False,
    verify_data: Annotated[
        Path | None, option(None, "--verify-data", metavar="PATH", help="Real samples for --verify.")
    ] = None,
    no_engine: Annotated[
        bool, option(None, "--no-engine", help="With --verify, check only the rewritten graph, on the CPU.")
    ] = False,
    meta: Annotated[
        list[str] | None, option(None, "--meta", metavar="KEY=VALUE", help="Record this in the manifest. Repeatable.")
    ] = None,
    delete_onnx: Annotated[
        bool,
        option(None, "--delete-onnx", help="Delete the model once the engine is written, and has passed --verify."),
    ] = False,
    skip_unchanged: Annotated[
        bool, option(None, "--skip-unchanged", help="Keep the engine if it came from the same inputs.")
    ] = False,
    budget: BudgetOptions,
    reading: ReadingOptions,
    precision_settings: PrecisionOptions,
    io: IoOptions,
    edits: EditOptions,
    shapes: ShapeOptions,
    settings: BuilderOptions,
    target: TargetOptions,
    terminal: TerminalOptions,
) -> None:
    """Build a TensorRT engine, and a manifest that says what went into it."""
    model = one_of("The model", "mgym build MODEL.onnx", source, onnx_path)
    from modelgym_cli.api.build import TensorRTBuilder

    builder = TensorRTBuilder(
        precision_settings,
        shapes=shapes,
        data_options=reading,
        settings=settings,
        uint8_images=io.uint8_images,
        io_dtype=io.io_dtype,
        cut_at=edits.cut_at,
        freeze=edits.freeze,
        meta=parse_meta(meta or ()),
        sdk=target.sdk,
        device=target.device,
    )
    with terminal.watching():
        result = builder.build(
            model,
            output,
            save_onnx=save_onnx,
            verify=verify,
            delete_onnx=delete_onnx,
            skip_unchanged=skip_unchanged,
            verify_data=verify_data,
            no_engine=no_engine,
            budget=budget,
        )
    has_host_code = bool(settings.version_compatible and not settings.exclude_lean_runtime)
    loading = EngineOptions(
        sdk=target.sdk, device=target.device, plugins=tuple(settings.plugin), allow_host_code=has_host_code
    )
    terminal.show(result, lambda built: render_build(built, model, loading, terminal.verbose))
    if result.verification is not None and not result.verification.passed:
        raise typer.Exit(CheckFailedError.exit_code)


def parse_meta(texts: Iterable[str]) -> dict[str, str]:
    """Read the text of each --meta."""
    pairs: dict[str, str] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not key or not equals or key in pairs:
            raise InputError(f"Cannot use --meta {text}.", "Write KEY=VALUE, and give each key once.")
        pairs[key] = value
    return pairs
