"""Records, in and beside an exported file, what later commands need."""

import errno
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from modelgym_cli.errors import InputError
from modelgym_cli.export.job import ExportJob
from modelgym_cli.files.mirror import as_on_driver
from modelgym_cli.files.outputs import scratch_folder, write_error
from modelgym_cli.formats.export_metadata import METADATA_KEY, ExportMetadata
from modelgym_cli.graph.io.skeleton import read_skeleton
from modelgym_cli.tensors.signature import AxisLimit

# What transformers saves for a tokenizer or a processor. Any other file in the folder is the user's.
_PROCESSOR_PATTERNS = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "*processor_config.json",
    "*vocab.json",
    "vocab.txt",
    "*.model",
    "*.spm",
    "added_tokens.json",
    "bpe.codes",
    "chat_template.*",
    "merges.txt",
    "normalizer.json",
    "special_tokens_map.json",
)


@dataclass(frozen=True, kw_only=True)
class ProcessorUpdate:
    """What must change in NAME.processor when a model is saved."""

    folder_name: str | None
    """The name to record in the model, or None if it has no processor."""
    files: Mapping[Path, bytes | None]
    """Each file's new content, or None for one that belongs to an earlier model."""


def record_metadata(
    job: ExportJob, model: ir.Model, limits: Mapping[str, AxisLimit], processor: str | None
) -> ExportMetadata:
    """Store the model's source, its axes' limits and its inputs' valid values in its metadata, and return them."""
    metadata = ExportMetadata(
        source=as_on_driver(job.source),
        revision=job.revision,
        task=job.task,
        component=job.component,
        processor=processor,
        axis_limits=limits,
        value_ranges=job.signature(model).value_ranges,
    )
    model.metadata_props[METADATA_KEY] = json.dumps(metadata.to_json(), sort_keys=True)
    return metadata


def processor_update(job: ExportJob, model_path: Path) -> ProcessorUpdate:
    """Work out the files of the model's tokenizer or processor. Nothing beside the model is changed yet."""
    folder = model_path.with_suffix(".processor")
    contents = _processor_contents(job)
    files: dict[Path, bytes | None] = {}
    # A folder that neither the old model nor the new one uses may be the user's own.
    if contents or _recorded_processor(model_path) == folder.name:
        found = [file for pattern in _PROCESSOR_PATTERNS for file in sorted(folder.glob(pattern))]
        files = dict.fromkeys(file for file in found if file.is_file())
    files.update({folder / name: content for name, content in contents.items()})
    return ProcessorUpdate(folder_name=folder.name if contents else None, files=files)


def _processor_contents(job: ExportJob) -> dict[str, bytes]:
    if job.write_processor is None:
        return {}
    with scratch_folder() as scratch:
        try:
            job.write_processor(scratch)
        except Exception as error:  # The tokenizers library raises plain Exception.
            full_disk = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if str(full_disk.strerror) in str(error):
                raise write_error(scratch, full_disk) from error
            raise
        return {file.name: file.read_bytes() for file in sorted(scratch.iterdir()) if file.is_file()}


def _recorded_processor(model_path: Path) -> str | None:
    """Return the processor's folder that the model now at this path names, if there is such a model."""
    with suppress(InputError):
        properties = read_skeleton(model_path, onnx.ModelProto).proto.metadata_props
        if metadata := ExportMetadata.from_properties({entry.key: entry.value for entry in properties}):
            return metadata.processor
    return None
