"""`mgym package`."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import RenderableType

from modelgym_cli.cli import views
from modelgym_cli.cli.answer_options import AnswerFlags
from modelgym_cli.cli.options import LoadingOptions, ProcessorOptions, TerminalOptions, option
from modelgym_cli.errors import listing

if TYPE_CHECKING:
    from modelgym_cli.api.package import PackageResult


def package(
    *,
    engine: Annotated[
        Path, typer.Argument(metavar="ENGINE", help="The engine. With --raw, an ONNX file will do.", show_default=False)
    ],
    triton: Annotated[Path, option(None, "--triton", metavar="DIR", help="The model repository.")],
    name: Annotated[
        str | None, option(None, "--name", metavar="NAME", help="The model's name there.", default="the engine's")
    ] = None,
    config: Annotated[
        str | None, option(None, "--config", metavar="CHOICE", help="keep or replace an existing config.pbtxt.")
    ] = None,
    warmup: Annotated[bool, option(None, "--warmup", help="Run the usual shapes before the model is ready.")] = False,
    cuda_graphs: Annotated[
        bool, option(None, "--cuda-graphs", help="Capture CUDA graphs of the usual shapes.")
    ] = False,
    instances: Annotated[
        int | None, option(None, "--instances", metavar="N", help="Copies that run at once on each GPU.", default="1")
    ] = None,
    raw: Annotated[
        bool,
        option(
            None,
            "--raw",
            help="Serve texts or encoded images, not tensors. --max-batch and mgym run's options need it.",
        ),
    ] = False,
    max_batch: Annotated[
        int | None, option(None, "--max-batch", metavar="N", help="The most samples in a request.", default="256")
    ] = None,
    answers: AnswerFlags,
    processing: ProcessorOptions,
    loading: LoadingOptions,
    terminal: TerminalOptions,
) -> None:
    """Add an engine to a Triton model repository, as a new version."""
    from modelgym_cli.api.package import package as add_to_repository

    options = answers | {"processor": processing.processor, "mean": processing.mean, "std": processing.std}
    given = {key: value for key, value in options.items() if value is not None and value is not False}
    if loading.to_flags():
        given["engine_options"] = loading
    with terminal.watching():
        result = add_to_repository(
            engine,
            triton,
            name=name,
            config=config,
            warmup=warmup,
            cuda_graphs=cuda_graphs,
            instances=instances,
            raw=raw,
            max_batch=max_batch,
            **given,
        )
    terminal.show(result, _render)


def _render(result: "PackageResult") -> Iterator[RenderableType]:
    outcome = "Packaged" if result.is_new else "Already there:"
    yield views.headline(outcome, f"{result.folder}, version {result.version}")
    sent = listing(f"{name} (optional)" if name in result.optional_inputs else name for name in result.inputs)
    yield views.lines([f"Clients send {sent}, and get {listing(result.outputs)}."])
    if not result.config_written:
        yield "config.pbtxt is left as it was."
    elif result.max_batch_size:
        yield f"config.pbtxt takes batches of up to {result.max_batch_size}."
    else:
        yield "config.pbtxt has no batching: no one named axis that can be 1 leads every input and output."
    if result.backend_config:
        yield views.lines([f"Start tritonserver with: {shlex.join(result.backend_config)}"])
