"""Detects what kind of source a name is, and prepares its jobs."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from modelgym_cli.errors import InputError, require
from modelgym_cli.export.factories import call_factory
from modelgym_cli.export.job import ExportJob
from modelgym_cli.export.modules import job_for_module
from modelgym_cli.export.programs import job_for_program
from modelgym_cli.export.request import HUGGING_FACE_OPTIONS, ExportRequest

_FACTORY = re.compile(r"(?P<file>.+\.py)(:(?P<name>\w*))?")


def source_files(source: str) -> list[Path]:
    """Return the local files that the source is read from, which an output must not replace."""
    factory = _FACTORY.fullmatch(source)
    path = Path(factory["file"] if factory else source)
    if not path.exists():
        return []
    return [path, *path.glob("*.safetensors"), *path.glob("*.bin"), *path.glob("*.json")]


@contextmanager
def open_jobs(request: ExportRequest) -> Iterator[list[ExportJob]]:
    """Load the source, and yield a job for each ONNX file to write."""
    if factory := _FACTORY.fullmatch(request.source):
        _refuse_hugging_face_options(request)
        with (
            call_factory(Path(factory["file"]), factory["name"]) as (module, example),
            job_for_module(module, dummy_inputs=example, dynamic_image_size=request.dynamic_image_size) as job,
        ):
            yield [replace(job, source=Path(request.source).name)]
    elif request.source.lower().endswith(".pt2"):
        _refuse_hugging_face_options(request)
        yield [job_for_program(Path(request.source))]
    else:
        require("transformers", "export", "Loading a Hugging Face model")
        from modelgym_cli.export.hub import jobs_for_checkpoint

        yield jobs_for_checkpoint(request)


def _refuse_hugging_face_options(request: ExportRequest) -> None:
    for name in HUGGING_FACE_OPTIONS:
        if getattr(request, name):
            raise InputError(
                f"--{name.replace('_', '-')} is for Hugging Face models, and {request.source} is a program.",
                "Drop the flag: the program and its example inputs decide what is exported.",
            )
