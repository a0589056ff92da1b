"""`tune`: from a model and a budget to the fastest engine that keeps to it."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from modelgym_cli.api.build.processor import processor_files
from modelgym_cli.errors import InputError
from modelgym_cli.files.inputs import StrPath, sha256_of
from modelgym_cli.files.outputs import check_outputs, folder_lock
from modelgym_cli.formats.engine_processor import check_processor_place
from modelgym_cli.formats.manifest import manifest_path
from modelgym_cli.formats.verify_record import record_verdict
from modelgym_cli.graph.source import Source
from modelgym_cli.graph.speed.tanh_forms import may_have_gelu
from modelgym_cli.rewriting.io import resolve_io
from modelgym_cli.settings.budget import Budget
from modelgym_cli.settings.build import BuildSpec
from modelgym_cli.settings.data import DataOptions, DataSource, data_files
from modelgym_cli.settings.export import ExportSettings
from modelgym_cli.settings.gate import Gate
from modelgym_cli.settings.io import IoSettings
from modelgym_cli.settings.precision import PrecisionSettings
from modelgym_cli.settings.shapes import ShapeSettings
from modelgym_cli.tensors.resolving import resolve_profiles
from modelgym_cli.tuning.builders import find_builders
from modelgym_cli.tuning.exporting import export_once
from modelgym_cli.tuning.labelled import LabelledCheck
from modelgym_cli.tuning.pins import choose_pins
from modelgym_cli.tuning.report import write_tune_report
from modelgym_cli.tuning.results import DEFAULT_MAX_ERROR, TuneResult
from modelgym_cli.tuning.schedule import Schedule, deadline_after
from modelgym_cli.tuning.search import Search
from modelgym_cli.tuning.workload import split_samples
from modelgym_cli.tuning.workspace import Workspace
from modelgym_cli.version import __version__


def tune(
    model: StrPath,
    output: StrPath | None = None,
    *,
    data: DataSource | None = None,
    data_options: DataOptions | None = None,
    samples: int = 256,
    max_error: float | None = None,
    min_agreement: float | None = None,
    shapes: ShapeSettings | None = None,
    time_limit: float | None = None,
    trial_timeout: float = 1800,
    work_dir: StrPath | None = None,
    report: StrPath | None = None,
    export_flags: Sequence[str] = (),
    sdk: str | None = None,
    device: int = 0,
    export_settings: ExportSettings | None = None,
    min_cosine: float | None = None,
    ignore_output: Sequence[str] = (),
    uint8_images: bool = False,
    io_dtype: str | None = None,
    max_drop: float | None = None,
    eval_data: StrPath | None = None,
    metric: str | None = None,
    label_column: str | None = None,
    ray: str | None = None,
    gpu: str | None = None,
) -> TuneResult:
    """Find the fastest engine within an accuracy budget, and write it with its manifest.

    If nothing fits the budget, no engine is written and the result is false.

    Args:
        model: An ONNX file, or a Hub id, a model folder, a `.pt2` archive or `file.py:factory` to export first.
        output: The engine's path. By default it is named after the model.
        data: Real samples, as a path or an iterable of {input name: array}. Without them, inputs are generated
            and only float precisions are tried.
        data_options: How text and images in `data` are read.
        samples: The most samples to read.
        max_error: The limit on the worst sample's relative L2 error. It is 0.01 if no limit is given.
        min_agreement: The share of answers, such as top classes or matched boxes, that must be the source's.
        shapes: The input shapes that the engine must accept.
        time_limit: The seconds after which the best candidate so far is kept.
        trial_timeout: The seconds after which one step counts as hung.
        work_dir: A folder in which to keep every trial, so that a later search reuses them. The default,
            OUTPUT.tune, lets a stopped search resume, and is removed once there is a winner.
        report: The path of an HTML report to write.
        export_flags: Flags for `mgym export`, in place of `export_settings`.
        sdk: 'tensorrt', 'rtx' or 'auto'. None leaves the choice to MGYM_SDK.
        device: The index of the GPU.
        export_settings: How a model that is not an ONNX file is exported.
        min_cosine: The limit on the worst sample's cosine similarity.
        ignore_output: Globs over the names of outputs that are not to be judged.
        uint8_images: Let the engine take uint8 NHWC images in RGB, and normalize them itself.
        io_dtype: 'fp16' gives the engine's float inputs and outputs that type.
        max_drop: How much of the task's metric on labelled data may be lost, as for `evaluate`.
        eval_data: The labelled data. The default is `data`.
        metric: The metric, as for `evaluate`.
        label_column: The column, key or array that holds the labels.
        ray: The HOST:PORT of a Ray cluster, whose nodes then run the trials.
        gpu: The cluster's GPU type to tune for. None means its only one.
    """
    _check_limits(samples, time_limit, trial_timeout)
    deadline = deadline_after(time_limit)
    if max_error is None and min_agreement is None and min_cosine is None and max_drop is None:
        max_error = DEFAULT_MAX_ERROR
    budget = Budget(max_error, min_agreement, min_cosine, ignore_output)
    export_settings = export_settings or ExportSettings()
    paths = _choose_paths(model, output, work_dir)
    _check_export_arguments(paths, export_settings, export_flags)
    _check_files(paths, data, eval_data, report)
    data_options = data_options or DataOptions()
    gate = Gate(max_drop=max_drop, metric=metric, label_column=label_column)
    labelled = LabelledCheck.asked_for(gate, eval_data, data, data_options)
    # Trials are given arrays. Their builds need only the processor to copy, and how to normalize uint8 images.
    for_builds = replace(data_options, column=None) if uint8_images else DataOptions(processor=data_options.processor)

    finding = find_builders(sdk=sdk, device=device, ray=ray, gpu=gpu, trial_timeout=trial_timeout, deadline=deadline)
    with finding as builders, folder_lock(paths.jobs, f"Another search is using {paths.work_dir}."):
        machine = builders.description
        base = BuildSpec(
            precision=PrecisionSettings(data_options=for_builds),
            shapes=shapes or ShapeSettings(),
            io=IoSettings(uint8_images, io_dtype),
            sdk=builders.sdk,
            device=device,
        )
        schedule = Schedule.in_folder(paths.jobs, trial_timeout=trial_timeout, deadline=deadline, pool=builders.pool)
        if paths.needs_export:
            export_once(schedule, str(model), paths.onnx, export_settings, export_flags)
        source = Source.open(paths.onnx)
        budget.judged_outputs([spec.name for spec in source.signature.outputs])
        processor = processor_files(source, data_options)
        check_processor_place(paths.engine, processor)
        profile = resolve_profiles(source.signature, base.shapes)[0]
        io = resolve_io(base.io, source, data_options, profile)
        workload = split_samples(source, profile, data, data_options, samples, io)
        facts = [sha256_of(source.files), workload.digest, base.to_json()["shapes"], machine, __version__]
        if io:
            facts.append(asdict(io))
        workspace = Workspace.inside(paths.work_dir, facts)
        mask = source.signature.padding_mask
        search = Search(
            model=paths.onnx.absolute(),
            base=base,
            budget=budget,
            mask=mask.name if mask else None,
            workspace=workspace,
            schedule=schedule,
            builds_at_once=builders.at_once(source.files),
            tries_fitted_gelu=not builders.fits_gelu and may_have_gelu(source.model),
            labelled=labelled,
        )
        if labelled and not eval_data:
            search.notes.append(
                f"The scored samples include the {workload.calibration_samples} that calibrate. See --eval-data."
            )
        # A packed engine has a ladder of its own.
        pins = [] if base.shapes.pack else choose_pins(source.signature, profile, workload.checked)
        winner = search.run(workload, pins)
        command = None
        if winner:
            command = workspace.publish(winner.spec, paths.onnx, paths.engine, processor)
            if winner.is_verified:
                # `package` asks for this record. The step left its own in the cache of the machine that ran it.
                record_verdict(paths.engine, sha256_of([paths.engine]), None, passed=True)
            if not work_dir:
                shutil.rmtree(paths.work_dir)

    result = TuneResult(
        model=paths.onnx,
        budget=budget,
        candidates=tuple(trial.candidate for trial in search.trials.values()),
        engine=paths.engine if winner else None,
        command=command,
        calibration_samples=workload.calibration_samples,
        checked_samples=workload.checked_samples,
        batch=workload.batch,
        notes=tuple(search.notes),
        max_drop=max_drop,
        metric=search.source_score.get("metric"),
        source_score=search.source_score.get("score"),
    )
    if report:
        write_tune_report(Path(report), result, machine)
    return result


def _check_limits(samples: int, time_limit: float | None, trial_timeout: float) -> None:
    are_times_positive = trial_timeout > 0 and (time_limit is None or time_limit > 0)
    if samples < 2 or not are_times_positive:
        raise InputError("--samples must be 2 or more, and each time above 0.", "Change the value.")


@dataclass(frozen=True, kw_only=True)
class _Paths:
    onnx: Path
    needs_export: bool
    """Whether the ONNX file is an output of the search, and not its input."""
    engine: Path
    work_dir: Path

    @property
    def jobs(self) -> Path:
        return self.work_dir / "jobs"


def _choose_paths(model: StrPath, output: StrPath | None, work_dir: StrPath | None) -> _Paths:
    given = Path(model)
    is_onnx = given.suffix.lower() == ".onnx" or (given.is_file() and given.suffix not in (".pt2", ".py"))
    if output:
        engine = Path(output)
    elif is_onnx:
        engine = given.with_suffix(".engine")
    else:
        name = given.absolute().name.partition(".py:")[0].removesuffix(".pt2")
        engine = Path(f"{name}.engine")
    return _Paths(
        onnx=given if is_onnx else engine.with_suffix(".onnx"),
        needs_export=not is_onnx,
        engine=engine,
        work_dir=Path(work_dir or f"{engine}.tune").absolute(),
    )


def _check_export_arguments(paths: _Paths, settings: ExportSettings, flags: Sequence[str]) -> None:
    if flags and settings != ExportSettings():
        raise InputError("export_flags and export_settings cannot both apply.", "Give one of them.")
    given = flags or settings.to_flags()
    if given and not paths.needs_export:
        raise InputError(f"{given[0]} is for exporting, and {paths.onnx} is an ONNX file already.", "Drop it.")


def _check_files(paths: _Paths, data: DataSource | None, eval_data: StrPath | None, report: StrPath | None) -> None:
    """Fail now, and not after the search, if an input is missing or an output cannot be written."""
    sample_files = data_files(data)
    inputs = sample_files + data_files(eval_data)
    outputs = [paths.engine, manifest_path(paths.engine)]
    if paths.needs_export:
        outputs.append(paths.onnx)
    else:
        inputs += Source.open(paths.onnx).files
    if report:
        outputs.append(Path(report))
    check_outputs(outputs, inputs)
    if sample_files and not sample_files[0].exists():
        raise InputError(f"The data {data} does not exist.", "Check the path.")
