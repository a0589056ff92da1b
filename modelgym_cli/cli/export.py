"""`mgym export`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import RenderableType

from modelgym_cli.cli import views
from modelgym_cli.cli.options import TerminalOptions, one_of, option

if TYPE_CHECKING:
    from modelgym_cli.api.export import ExportResult


def export(
    *,
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="MODEL", help="A Hub id, a model folder, a .pt2 file or file.py:factory.", show_default=False
        ),
    ] = None,
    model: Annotated[str | None, option(None, "--model", metavar="MODEL", help="MODEL, as an option.")] = None,
    output: Annotated[
        Path, option(None, "--output", "-o", metavar="FILE", help="The ONNX file.", default="model.onnx")
    ] = Path("model.onnx"),
    task: Annotated[
        str | None,
        option(
            None,
            "--task",
            metavar="NAME",
            help="The task, such as text-classification.",
            default="the one it was trained for",
        ),
    ] = None,
    opset: Annotated[
        int | None,
        option(
            None,
            "--opset",
            metavar="N",
            help="The ONNX opset. Export fails if it cannot be met.",
            default="17, or higher if needed",
        ),
    ] = None,
    seq_len: Annotated[
        int | None,
        option(
            None,
            "--seq-len",
            metavar="N",
            help="The sequence length to build for, or with --no-dynamic-seq the only one.",
            default="128",
        ),
    ] = None,
    dynamic_batch: Annotated[
        bool, option(None, "--dynamic-batch/--no-dynamic-batch", help="Accept any batch size.", default="on")
    ] = True,
    dynamic_seq: Annotated[
        bool, option(None, "--dynamic-seq/--no-dynamic-seq", help="Accept any sequence length.", default="on")
    ] = True,
    dynamic_image_size: Annotated[
        bool, option(None, "--dynamic-image-size", help="Accept any height and width.")
    ] = False,
    dynamic_axis: Annotated[
        list[str] | None,
        option(
            None,
            "--dynamic-axis",
            metavar="AXIS",
            help="INPUT:AXIS=NAME[:MIN:MAX[:MULTIPLE]], such as images:2=height:64:1280:32. Repeatable.",
        ),
    ] = None,
    exporter: Annotated[
        str | None,
        option(
            None, "--exporter", metavar="NAME", help="PyTorch's exporter: auto, dynamo or torchscript.", default="auto"
        ),
    ] = None,
    component: Annotated[
        str | None,
        option(
            None,
            "--component",
            metavar="NAME",
            help="One part of the model: vision, text, audio, encoder, decoder or a path.",
        ),
    ] = None,
    with_cache: Annotated[
        bool, option(None, "--with-cache", help="Export a decoder with its key and value cache.")
    ] = False,
    revision: Annotated[
        str | None, option(None, "--revision", metavar="REF", help="A branch, tag or commit on the Hub.")
    ] = None,
    trust_remote_code: Annotated[
        bool, option(None, "--trust-remote-code", help="Run Python code that comes with the model.")
    ] = False,
    skip_unchanged: Annotated[
        bool, option(None, "--skip-unchanged", help="Keep the file if it came from the same model and flags.")
    ] = False,
    terminal: TerminalOptions,
) -> None:
    """Export a Hugging Face or PyTorch model to ONNX, and check it against PyTorch."""
    name = one_of("The model", "mgym export MODEL", source, model)
    from modelgym_cli.api.export import OnnxExporter

    with terminal.watching():
        result = OnnxExporter.from_huggingface(
            name,
            task=task,
            output_path=output,
            opset=opset,
            seq_len=seq_len,
            dynamic_batch=dynamic_batch,
            dynamic_seq=dynamic_seq,
            revision=revision,
            trust_remote_code=trust_remote_code,
            dynamic_image_size=dynamic_image_size,
            component=component,
            with_cache=with_cache,
            dynamic_axes=dynamic_axis,
            exporter=exporter,
            skip_unchanged=skip_unchanged,
        )
    terminal.show(result, _render)


def _render(result: "ExportResult") -> Iterator[RenderableType]:
    for index, part in enumerate(result.parts or (result,)):
        if index > 0:
            yield ""
        details = [part.metadata.task, part.metadata.component, f"opset {part.opset}"]
        summary = ", ".join(detail for detail in details if detail)
        yield views.headline("Unchanged" if result.skipped else "Exported", f"{part.output} ({summary})")
        yield f"It matches PyTorch on new inputs: relative L2 error {part.relative_l2:.1e}."
        yield from views.tensors(part.inputs, part.outputs)
        for axis, limit in part.metadata.axis_limits.items():
            if limit.min > 1 or limit.max or limit.multiple > 1:
                yield f"The axis '{axis}' takes {limit}."
        yield f"Next: {views.command('build', part.output)}"
