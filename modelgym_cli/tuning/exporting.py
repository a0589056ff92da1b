"""Exports the model for a search, unless an earlier run of the same search has done so."""

import json
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from modelgym_cli.errors import InputError
from modelgym_cli.files.inputs import sha256_of
from modelgym_cli.formats.export_metadata import ExportMetadata
from modelgym_cli.graph.source import Source
from modelgym_cli.jobs.job import Job
from modelgym_cli.settings.data import data_files
from modelgym_cli.settings.export import ExportSettings
from modelgym_cli.tuning.schedule import Schedule


def export_once(schedule: Schedule, model: str, onnx: Path, settings: ExportSettings, flags: Sequence[str]) -> None:
    """Export `model` to `onnx`. `flags` are the caller's own for `mgym export`, and take the place of `settings`."""
    job = _export_job(model, onnx, settings, flags)
    record = schedule.runner.folder / "exported"
    if onnx.exists():
        _check_same_model(model, onnx)
        # What a factory reads is not known, so it always runs again.
        is_factory = ".py:" in model
        if not is_factory and record.exists() and record.read_text() == _state(job, model, onnx):
            return
    outcome = schedule.run_required(f"Exporting {model}", job, doing="exporting")
    if parts := outcome.result["parts"]:
        halves = " and ".join(part["output"] for part in parts)
        raise InputError(f"{model} was exported as two files, {halves}.", "Tune each of them.")
    record.write_text(_state(job, model, onnx))


def _export_job(model: str, onnx: Path, settings: ExportSettings, flags: Sequence[str]) -> Job:
    # `_state` decides whether an export still holds, so the runner must never reuse this job's result.
    unique = str(time.time_ns())
    if flags:
        words = ["export", model, *flags, f"--output={onnx}"]
        return Job(step="command", arguments={"words": words}, depends_on=unique)
    arguments = {"model": model, "output": str(onnx), "settings": asdict(settings)}
    return Job(step="export", arguments=arguments, depends_on=unique)


def _check_same_model(model: str, onnx: Path) -> None:
    recorded = ExportMetadata.from_properties(Source.open(onnx).model.metadata_props)
    if recorded is None or recorded.source not in (model, Path(model).name):
        raise InputError(f"The export would replace {onnx}, which is another model.", "Give -o another name.")


def _state(job: Job, model: str, onnx: Path) -> str:
    """Return a text that changes with the settings, the model's files and the ONNX file.

    A Hub id has no files here, and is taken to be the same model as before.
    """
    modified = [file.stat().st_mtime_ns for file in data_files(model) if file.is_file()]
    return json.dumps([job.arguments, sha256_of(Source.open(onnx).files), modified])
