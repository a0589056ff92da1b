"""Records, in and beside an exported file, what later commands need."""

import json
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from modelgym_cli.export.job import ExportJob
from modelgym_cli.files.outputs import atomic_write, scratch_folder
from modelgym_cli.formats.export_metadata import METADATA_KEY, ExportMetadata
from modelgym_cli.tensors.signature import AxisLimit


def record_metadata(
    job: ExportJob, model: ir.Model, limits: Mapping[str, AxisLimit], processor: str | None
) -> ExportMetadata:
    """Store the model's source, its axes' limits and its inputs' valid values in its metadata, and return them."""
    metadata = ExportMetadata(
        source=job.source,
        revision=job.revision,
        task=job.task,
        component=job.component,
        processor=processor,
        axis_limits=limits,
        value_ranges=job.signature(model).value_ranges,
    )
    model.metadata_props[METADATA_KEY] = json.dumps(metadata.to_json(), sort_keys=True)
    return metadata


def save_processor(job: ExportJob, model_path: Path) -> str | None:
    """Write the tokenizer or processor beside the model, and return its folder's name if there is one."""
    if job.write_processor is None:
        return None
    folder = model_path.with_suffix(".processor")
    with scratch_folder() as scratch:
        job.write_processor(scratch)
        for file in filter(Path.is_file, scratch.iterdir()):
            with atomic_write(folder / file.name) as target:
                target.write(file.read_bytes())
    return folder.name if folder.is_dir() else None
