"""`tune`: from a model and a budget to the fastest engine that keeps to it."""

import hashlib
import math
import os
import shlex
import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from modelgym_cli.errors import InputError, MgymError, ToolError, UnavailableError
from modelgym_cli.files.inputs import StrPath, sha256_of
from modelgym_cli.files.outputs import check_outputs, folder_lock
from modelgym_cli.formats.export_metadata import ExportMetadata
from modelgym_cli.formats.manifest import manifest_path, read_manifest, save_engine
from modelgym_cli.graph.source import Source
from modelgym_cli.jobs.runner import OUT_OF_TIME, Job, JobRunner, Outcome
from modelgym_cli.settings.data import DataOptions, DataSource, data_files
from modelgym_cli.settings.shapes import ShapeSettings
from modelgym_cli.tensors.profiles import resolve_profiles
from modelgym_cli.trt.cuda import describe_gpu
from modelgym_cli.trt.sdk import Sdk, load_sdk
from modelgym_cli.tuning.candidates import pin_flags
from modelgym_cli.tuning.report import write_tune_report
from modelgym_cli.tuning.results import DEFAULT_MAX_ERROR, Budget, Candidate, TuneResult
from modelgym_cli.tuning.search import Search
from modelgym_cli.tuning.workload import Workload, save_feeds, split_samples
from modelgym_cli.version import __version__

# What a build holds at its peak, in sizes of the model, and on top of that.
_MEMORY_PER_BUILD = (5, 2**30)
# Kept back from the time limit, to write the winner and the report.
_SECONDS_TO_FINISH = 2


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
) -> TuneResult:
    """`model` is an ONNX file, or anything that `export` takes, with `export_flags` for that command.

    Trials are kept in `work_dir`, so that a stopped search resumes. The default, OUTPUT.tune, is
    removed once there is a winner.
    """
    if samples < 2 or not all(seconds > 0 for seconds in (trial_timeout, 1 if time_limit is None else time_limit)):
        raise InputError("--samples must be 2 or more, and each time above 0.", "Change the value.")
    deadline = time.monotonic() + (time_limit - min(_SECONDS_TO_FINISH, time_limit / 10) if time_limit else math.inf)
    budget = Budget(DEFAULT_MAX_ERROR if max_error is None and min_agreement is None else max_error, min_agreement)
    given, shapes = Path(model), shapes or ShapeSettings()
    is_onnx = given.suffix.lower() == ".onnx" or (given.is_file() and given.suffix not in (".pt2", ".py"))
    if is_onnx and export_flags:
        raise InputError(f"{export_flags[0]} is for exporting, and {model} is an ONNX file already.", "Drop it.")
    name = given.absolute().name.partition(".py:")[0].removesuffix(".pt2")
    engine = Path(output) if output else given.with_suffix(".engine") if is_onnx else Path(f"{name}.engine")
    onnx = given if is_onnx else engine.with_suffix(".onnx")
    inputs = [*(Source.open(onnx).files if is_onnx else ()), *data_files(data)]
    check_outputs(
        [engine, manifest_path(engine), *([] if is_onnx else [onnx]), *([Path(report)] if report else [])], inputs
    )
    if data_files(data) and not data_files(data)[0].exists():
        raise InputError(f"The data {data} does not exist.", "Check the path.")
    installed, gpu = load_sdk(sdk), describe_gpu(device)
    folder = Path(work_dir or engine.with_name(f"{engine.name}.tune")).absolute()
    with folder_lock(folder / "jobs", f"Another search is using {folder}."):
        runner = JobRunner(folder / "jobs", trial_timeout)
        if not is_onnx:
            _export(runner, str(model), onnx, export_flags, deadline)
        source = Source.open(onnx)
        profile = resolve_profiles(source.signature, shapes)[0]
        workload = split_samples(source, profile, data, data_options or DataOptions(), samples)
        facts = (sha256_of(source.files), workload.digest, str(installed), str(gpu), __version__, *shapes.to_flags())
        stamp = hashlib.sha256(" ".join(facts).encode()).hexdigest()[:16]
        mask = None if source.signature.padding_mask is None else source.signature.padding_mask.name
        loading = {"sdk": installed.name, "device": device}
        common = [*shapes.to_flags(), f"--sdk={installed.name}", *([f"--device={device}"] if device else [])]
        at_once = _builds_at_once(installed, source)
        search = Search(
            onnx.absolute(),
            folder / stamp,
            stamp,
            budget,
            common,
            loading,
            mask,
            runner,
            at_once,
            deadline,
        )
        _lay_out(search, workload)
        winner = search.run(data is not None, pin_flags(source.signature, profile, workload.checked))
        command = _keep(search, winner, onnx, engine, workload) if winner else None
        if winner and not work_dir:
            shutil.rmtree(folder)
    notes = [] if data is not None else ["With no --data, only float precisions were tried, on generated inputs."]
    if winner and search.is_ragged[winner.name] and any(flag.startswith("--pin") for flag in winner.flags):
        notes.append("Its exact-shape profiles serve batches padded to their lengths, as Engine.run_ragged pads them.")
    rows = next(iter(workload.checked[0].values())).shape[:1] or (1,)
    result = TuneResult(
        onnx,
        budget,
        tuple(search.tried),
        engine if winner else None,
        command,
        *workload.counts,
        rows[0],
        (*notes, *search.notes),
    )
    if report:
        write_tune_report(Path(report), result, f"{gpu}, {installed}")
    return result


def _needed(outcome: Outcome, doing: str) -> Outcome:
    """For a step that the whole search depends on."""
    if outcome.failure == OUT_OF_TIME:
        raise UnavailableError(f"The time limit came while {doing}.", "Raise --time-limit. The search resumes.")
    if outcome.failure:
        kinds = {kind.exit_code: kind for kind in MgymError.__subclasses__()}
        raise kinds.get(outcome.exit_code, ToolError)(outcome.failure, outcome.result["error"]["hint"])
    return outcome


def _export(runner: JobRunner, model: str, onnx: Path, flags: Sequence[str], deadline: float) -> None:
    words = ["export", model, *flags, f"--output={onnx}"]
    files = [file for file in data_files(model) if file.is_file()]

    def state() -> str:
        """A folder may have changed since the last run, and so may the ONNX file. A Hub id is taken to be the same."""
        return str([words, sha256_of(Source.open(onnx).files), [file.stat().st_mtime_ns for file in files]])

    done = runner.folder / "exported"
    if onnx.exists():
        recorded = ExportMetadata.from_properties(Source.open(onnx).model.metadata_props)
        if recorded is None or recorded.source not in (model, Path(model).name):
            raise InputError(f"The export would replace {onnx}, which is another model.", "Give -o another name.")
        # What a factory reads is not known, so it always runs again.
        if ".py:" not in model and done.exists() and done.read_text() == state():
            return
    job = Job("command", {"words": words}, str(time.time_ns()))
    if parts := _needed(runner.run(f"Exporting {model}", [job], 1, deadline)[0], "exporting").result["parts"]:
        halves = " and ".join(part["output"] for part in parts)
        raise InputError(f"{model} was exported as two files, {halves}.", "Tune each of them.")
    done.write_text(state())


def _builds_at_once(sdk: Sdk, source: Source) -> int:
    """TensorRT times kernels as it builds, and a second build would disturb that. RTX does not."""
    if sdk.times_kernels:
        return 1
    each = _MEMORY_PER_BUILD[0] * sum(file.stat().st_size for file in source.files) + _MEMORY_PER_BUILD[1]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(len(os.sched_getaffinity(0)) // 2, memory // 2 // each))


def _lay_out(search: Search, workload: Workload) -> None:
    save_feeds(search.calibration, workload.calibration)
    save_feeds(search.folder / "checked", workload.checked)
    places = {"inputs": str(search.folder / "checked"), "outputs": str(search.folder / "expected")}
    job = Job("reference", {"model": str(search.model), **places}, makes=search.folder / "expected", is_retried=True)
    _needed(search.outcomes("Running the model on the CPU", [job])[0], "running the model on the CPU")


def _keep(search: Search, winner: Candidate, onnx: Path, engine: Path, workload: Workload) -> str:
    """Move what is needed out of the search's folder, and return the line that builds the winner again."""
    built, kept = search.engine_of(winner), engine.with_name(f"{engine.stem}.calibration-{search.stamp[:8]}")
    manifest = read_manifest(built)
    if manifest is None:
        raise ToolError(f"The winner's engine {built} has changed since it was built.", "Remove it, and run again.")
    if manifest.settings["calib_data"]:
        save_feeds(kept, workload.calibration)
        manifest = replace(manifest, settings={**manifest.settings, "calib_data": str(kept)})
    save_engine(
        engine, memoryview(built.read_bytes()), replace(manifest, source={**manifest.source, "path": str(onnx)})
    )
    flags = [f"--calib-data={kept}" if flag.startswith("--calib-data=") else flag for flag in winner.flags]
    return shlex.join(["mgym", "build", str(onnx), *flags, *search.common_flags, "-o", str(engine)])
