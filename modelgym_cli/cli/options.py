"""The options that several commands share, each declared once. `groups` explains how a command takes them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from modelgym_cli.cli.groups import Options
from modelgym_cli.cli.terminal import Terminal
from modelgym_cli.errors import InputError
from modelgym_cli.settings.budget import Budget
from modelgym_cli.settings.data import DataOptions
from modelgym_cli.settings.edits import ModelEdits
from modelgym_cli.settings.engine import EngineOptions
from modelgym_cli.settings.gate import Gate
from modelgym_cli.settings.io import IoSettings
from modelgym_cli.settings.precision import CalibrationMethod, Precision, PrecisionSettings
from modelgym_cli.settings.shapes import (
    Shape,
    ShapeSettings,
    parse_dims,
    parse_pin,
    parse_shapes,
    profiles_from_shapes,
)

T = TypeVar("T")


def option(panel: str | None, *names: str, help: str, metavar: str | None = None, default: str = "") -> Any:
    """Declare a flag, to be listed under `panel` in the help.

    `default` is for the help only: an unset option is None, and the library fills it in.
    """
    text = f"{help} Default: {default}." if default else help
    parser = file_path if "--output" in names else None
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False, parser=parser)


def file_path(text: str | Path) -> Path:
    """Refuse an output that ends in a slash. Path would drop it, and a file would take the name meant for a folder."""
    if str(text).endswith("/"):
        # Not an InputError, whose message and hint Typer would garble as it does any ValueError from a parser.
        raise typer.BadParameter(f"{text} is a folder. Give a file name inside it.")
    return Path(text)


def one_of(what: str, usage: str, *values: T | None) -> T:
    """Return a required value that may be given either as an argument or as an option."""
    given = [value for value in values if value is not None]
    hint = f"Give it once: {usage}"
    if not given:
        raise InputError(f"{what} is missing.", hint)
    if len(given) > 1:
        raise InputError(f"{what} is given twice.", hint)
    return given[0]


Report = Annotated[Path | None, option(None, "--report", metavar="FILE.html", help="Write a report with charts.")]


def output_options(
    as_json: Annotated[bool, option("Output", "--json", help="Print one JSON document on stdout.")] = False,
    verbose: Annotated[
        bool, option("Output", "--verbose", "-v", help="Add TensorRT's and PyTorch's logs, and tracebacks.")
    ] = False,
    quiet: Annotated[bool, option("Output", "--quiet", "-q", help="Print only results and errors.")] = False,
) -> Terminal:
    """Return the terminal that a command prints to."""
    return Terminal(as_json=as_json, verbose=verbose, quiet=quiet)


TerminalOptions = Annotated[Terminal, Options(output_options)]


@dataclass(frozen=True, kw_only=True)
class Target:
    """The TensorRT SDK and the GPU to use."""

    sdk: str | None
    device: int


def target_options(
    sdk: Annotated[
        str | None,
        option(
            "TensorRT", "--sdk", metavar="NAME", help="The SDK: auto, tensorrt or rtx.", default="MGYM_SDK, else auto"
        ),
    ] = None,
    device: Annotated[int, option("TensorRT", "--device", metavar="N", help="The GPU's index.", default="0")] = 0,
) -> Target:
    """Collect the flags that choose an SDK and a GPU."""
    return Target(sdk=sdk, device=device)


TargetOptions = Annotated[Target, Options(target_options)]


def loading_options(
    target: TargetOptions,
    plugin: Annotated[
        list[Path] | None, option("TensorRT", "--plugin", metavar="LIB.so", help="A plugin library. Repeatable.")
    ] = None,
    allow_host_code: Annotated[
        bool, option("TensorRT", "--allow-host-code", help="Run native code that the engine embeds.")
    ] = False,
) -> EngineOptions:
    """Collect the flags that say how to load an engine."""
    return EngineOptions(
        sdk=target.sdk, device=target.device, plugins=tuple(plugin or ()), allow_host_code=allow_host_code
    )


LoadingOptions = Annotated[EngineOptions, Options(loading_options)]


def budget_options(
    max_error: Annotated[
        float | None,
        option("Budget", "--max-error", metavar="X", help="The largest relative L2 error that any sample may have."),
    ] = None,
    min_cosine: Annotated[
        float | None,
        option("Budget", "--min-cosine", metavar="X", help="The lowest cosine similarity that any sample may have."),
    ] = None,
    min_agreement: Annotated[
        float | None,
        option(
            "Budget",
            "--min-agreement",
            metavar="X",
            help="The share of answers that must equal the ONNX model's, such as 0.99.",
        ),
    ] = None,
    ignore_output: Annotated[
        list[str] | None,
        option("Budget", "--ignore-output", metavar="GLOB", help="Outputs to leave out of the check. Repeatable."),
    ] = None,
) -> Budget:
    """Collect the limits on accuracy, each of which replaces the default that it names."""
    return Budget(max_error, min_agreement, min_cosine, ignore_output or ())


BudgetOptions = Annotated[Budget, Options(budget_options)]


def gate_options(
    max_drop: Annotated[
        float | None,
        option(
            "Labelled data",
            "--max-drop",
            metavar="X",
            help="The most by which the metric may get worse, such as 0.005.",
        ),
    ] = None,
    metric: Annotated[
        str | None,
        option(
            "Labelled data",
            "--metric",
            metavar="NAME",
            help="accuracy, f1, spearman, ndcg, recall, map, wer or file.py:function.",
            default="the task's",
        ),
    ] = None,
    label_column: Annotated[
        str | None,
        option(
            "Labelled data", "--label-column", metavar="NAME", help="The column that holds the labels.", default="label"
        ),
    ] = None,
) -> Gate:
    """Collect the flags that say what to score on labelled data, and how much of it may be lost."""
    return Gate(max_drop=max_drop, metric=metric, label_column=label_column)


GateOptions = Annotated[Gate, Options(gate_options)]


def processor_options(
    processor: Annotated[
        str | None,
        option(
            "Data",
            "--processor",
            metavar="ID",
            help="The tokenizer or processor: a folder, a Hub id, or ID@REVISION.",
            default="the export's",
        ),
    ] = None,
    mean: Annotated[
        str | None,
        option("Data", "--mean", metavar="R,G,B", help="The mean that normalizes images, if there is no processor."),
    ] = None,
    std: Annotated[
        str | None, option("Data", "--std", metavar="R,G,B", help="The standard deviation that goes with --mean.")
    ] = None,
) -> DataOptions:
    """Collect the flags that say how to turn texts, images and audio into tensors."""
    return DataOptions(processor=processor, mean=_parse_numbers(mean, "--mean"), std=_parse_numbers(std, "--std"))


ProcessorOptions = Annotated[DataOptions, Options(processor_options)]


def reading_options(
    *,
    column: Annotated[
        str | None,
        option("Data", "--column", metavar="NAME", help="The text's column, by name or number. A,B for pairs."),
    ] = None,
    processing: ProcessorOptions,
) -> DataOptions:
    """Collect those flags, and the one that says where a file has its texts."""
    return replace(processing, column=column)


def _parse_numbers(text: str | None, flag: str) -> tuple[float, ...] | None:
    if text is None:
        return None
    try:
        return tuple(float(part) for part in text.strip("[]() ").split(","))
    except ValueError:
        raise InputError(f"Cannot read {flag} {text}.", "Give numbers with commas between: 0.49,0.48,0.45.") from None


ReadingOptions = Annotated[DataOptions, Options(reading_options)]

_PRECISION = "Precision"
StronglyTyped = Annotated[
    bool,
    option(
        _PRECISION,
        "--strongly-typed",
        help="Builds are strongly typed anyway. With no --precision, this keeps the file's own types.",
    ),
]


def precision_options(
    reading: ReadingOptions,
    precision: Annotated[
        str | None,
        option(
            _PRECISION,
            "--precision",
            metavar="NAME",
            help=f"One of {', '.join(Precision)}. none keeps the file's own types.",
            default="fp16",
        ),
    ] = None,
    fp16: Annotated[bool, option(_PRECISION, "--fp16", help="Short for --precision fp16.")] = False,
    int8: Annotated[bool, option(_PRECISION, "--int8", help="Short for --precision int8.")] = False,
    calib_table: Annotated[
        Path | None,
        option(
            _PRECISION,
            "--calib-table",
            metavar="FILE",
            help="A calibration cache for int8 or fp8, as mgym calibrate writes.",
        ),
    ] = None,
    calib_data: Annotated[
        Path | None,
        option(
            _PRECISION,
            "--calib-data",
            metavar="PATH",
            help="Samples that calibrate int8 or fp8, and show what must stay in fp32.",
        ),
    ] = None,
    calib_method: Annotated[
        str | None,
        option(
            _PRECISION,
            "--calib-method",
            metavar="NAME",
            help=f"How --calib-data becomes ranges: {', '.join(CalibrationMethod)}.",
            default="mse for int8, minmax for fp8",
        ),
    ] = None,
    weights_only: Annotated[
        bool, option(_PRECISION, "--weights-only", help="Quantize weights, and leave activations in float.")
    ] = False,
    keep_fp32: Annotated[
        list[str] | None,
        option(_PRECISION, "--keep-fp32", metavar="GLOB", help="Node names or operators to leave in fp32. Repeatable."),
    ] = None,
    no_tf32: Annotated[
        bool, option(_PRECISION, "--no-tf32", help="Use full fp32, not TF32, in MatMul and Conv layers.")
    ] = False,
    no_optimize: Annotated[
        bool, option(_PRECISION, "--no-optimize", help="Skip the graph rewrites that only add speed.")
    ] = False,
    fitted_gelu: Annotated[
        bool | None,
        option(
            _PRECISION,
            "--fitted-gelu/--no-fitted-gelu",
            help="A faster GELU, within 2.6e-5 of the true one.",
            default="on with TensorRT-RTX",
        ),
    ] = None,
    strongly_typed: StronglyTyped = False,
) -> PrecisionSettings | None:
    """Collect the precision flags. The result is None if none was given, so that the library can choose."""
    chosen = _chosen_precision(precision, fp16=fp16, int8=int8)
    if chosen is None and strongly_typed:
        chosen = Precision.NONE
    settings = PrecisionSettings(
        precision=chosen or Precision.FP16,
        calib_data=calib_data,
        keep_fp32=tuple(keep_fp32 or ()),
        tf32=not no_tf32,
        calib_table=calib_table,
        weights_only=weights_only,
        calib_method=None if calib_method is None else CalibrationMethod(calib_method),
        data_options=reading,
        optimize=not no_optimize,
        fitted_gelu=fitted_gelu,
    )
    if chosen is None and settings == PrecisionSettings(data_options=reading):
        return None
    return settings


def _chosen_precision(name: str | None, *, fp16: bool, int8: bool) -> Precision | None:
    """Reconcile --precision with its short forms. As in trtexec, --int8 --fp16 is INT8 with the rest in fp16."""
    named = None if name is None else Precision(name)
    if int8:
        short_form = Precision.INT8
    elif fp16:
        short_form = Precision.FP16
    else:
        return named
    if named is None or named == short_form:
        return short_form
    if short_form == Precision.FP16 and named.is_quantized:
        return named
    raise InputError(f"--{short_form} contradicts --precision {named}.", "Give one of them.")


PrecisionOptions = Annotated[PrecisionSettings | None, Options(precision_options)]


def io_options(
    uint8_images: Annotated[
        bool, option(_PRECISION, "--uint8-images", help="Take uint8 NHWC images in RGB, and normalize in the engine.")
    ] = False,
    io_dtype: Annotated[
        str | None,
        option(
            _PRECISION,
            "--io-dtype",
            metavar="fp16",
            help="The type of the engine's float inputs and outputs.",
            default="the file's",
        ),
    ] = None,
) -> IoSettings:
    """Collect the flags that change the types of an engine's inputs and outputs."""
    return IoSettings(uint8_images, io_dtype)


IoOptions = Annotated[IoSettings, Options(io_options)]

_EDITS = "Part of a model"


def edit_options(
    cut_at: Annotated[
        list[str] | None,
        option(_EDITS, "--cut-at", metavar="TENSOR", help="Make this an output, and drop what follows. Repeatable."),
    ] = None,
    freeze: Annotated[
        list[str] | None,
        option(_EDITS, "--freeze", metavar="INPUT=VALUE", help="Make this input a constant. Repeatable."),
    ] = None,
) -> ModelEdits:
    """Collect the flags that cut a model short or freeze its inputs."""
    return ModelEdits.from_flags(cut_at or (), freeze or ())


EditOptions = Annotated[ModelEdits, Options(edit_options)]

_SHAPES = "Shapes"


def _size(flag: str, help: str, default: str = "") -> Any:
    return option(_SHAPES, flag, metavar="N", help=help, default=default)


def _per_input(flag: str, help: str) -> Any:
    return option(_SHAPES, flag, metavar="NAME:AxB,...", help=help)


def shape_options(
    min_batch: Annotated[int | None, _size("--min-batch", "The smallest batch.", "1")] = None,
    opt_batch: Annotated[
        int | None, _size("--opt-batch", "The batch to tune for.", "8 if that fits, else half the largest")
    ] = None,
    max_batch: Annotated[int | None, _size("--max-batch", "The largest batch.", "32")] = None,
    batch_size: Annotated[
        int | None, _size("--batch-size", "One fixed batch size: the smallest, the tuned and the largest.")
    ] = None,
    seq_len: Annotated[
        int | None,
        _size("--seq-len", "The longest sequence, and the one to tune for.", "the export's, else 128"),
    ] = None,
    dim: Annotated[
        list[str] | None,
        option(
            _SHAPES,
            "--dim",
            metavar="NAME=MIN:OPT:MAX",
            help="The range of any named axis, or NAME=N for one size. Repeatable.",
        ),
    ] = None,
    min_shapes: Annotated[list[str] | None, _per_input("--min-shapes", "Each input's smallest shape.")] = None,
    opt_shapes: Annotated[list[str] | None, _per_input("--opt-shapes", "Each input's shape to tune for.")] = None,
    max_shapes: Annotated[list[str] | None, _per_input("--max-shapes", "Each input's largest shape.")] = None,
    exact_shapes: Annotated[list[str] | None, _per_input("--shapes", "Each input's one exact shape.")] = None,
    pin: Annotated[
        list[str] | None,
        option(
            _SHAPES,
            "--pin",
            metavar="AXIS=N,...",
            help="Add a faster profile for exactly this shape, or with auto for a few sizes. Repeatable.",
        ),
    ] = None,
    pack: Annotated[
        bool, option(_SHAPES, "--pack", help="Put several texts in each row, so that padding costs nothing.")
    ] = False,
) -> ShapeSettings:
    """Collect the flags that say which shapes an engine takes."""
    if batch_size is not None:
        _check_batch_size(batch_size, others=(min_batch, opt_batch, max_batch))
        min_batch = opt_batch = max_batch = batch_size
    ranged = profiles_from_shapes(
        _shapes_by_input(min_shapes, "--min-shapes"),
        _shapes_by_input(opt_shapes, "--opt-shapes"),
        _shapes_by_input(max_shapes, "--max-shapes"),
    )
    exact = profiles_from_shapes({}, _shapes_by_input(exact_shapes, "--shapes"), {})
    return ShapeSettings(
        min_batch=min_batch,
        opt_batch=opt_batch,
        max_batch=max_batch,
        seq_len=seq_len,
        dims=parse_dims(dim or ()),
        profiles=ranged + exact,
        pack=pack,
        pins=tuple(parse_pin(text) for text in pin or ()),
    )


def _check_batch_size(batch_size: int, others: tuple[int | None, ...]) -> None:
    if batch_size < 1 or any(size not in (None, batch_size) for size in others):
        raise InputError(
            f"--batch-size {batch_size} must be 1 or more, and agree with the other batch flags.",
            "Give either --batch-size or --min-batch, --opt-batch and --max-batch.",
        )


def _shapes_by_input(texts: list[str] | None, flag: str) -> dict[str, Shape]:
    return parse_shapes(",".join(texts), flag) if texts else {}


ShapeOptions = Annotated[ShapeSettings, Options(shape_options)]
