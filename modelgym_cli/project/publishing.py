"""Puts an engine that has passed every check in its place, with its manifest and processor."""

import mmap
from pathlib import Path

from modelgym_cli.errors import InputError
from modelgym_cli.files.digests import Digests
from modelgym_cli.files.folders import files_under
from modelgym_cli.formats.engine_processor import read_processor


def is_published(built: Path, engine: Path, digests: Digests) -> bool:
    """Return whether the engine, its manifest and its processor are in place. A later `verify` may have its own say."""
    files = [file for file in files_under(built.parent) if file.suffix != ".verified"]
    copies = [engine.parent / file.relative_to(built.parent) for file in files]
    return all(copy.is_file() for copy in copies) and digests.of_files(files) == digests.of_files(copies)


def publish(built: Path, engine: Path) -> None:
    """Copy a built engine to its place, so that a kill leaves either the old one or the new."""
    # This is slow to import, and a run with nothing to do has no use for it.
    from modelgym_cli.formats.manifest import processor_folder, read_manifest, save_engine

    manifest = read_manifest(built)
    if manifest is None:
        raise InputError(f"{built} has changed since it was built.", "Run again, to build it anew.")
    processor = processor_folder(built, manifest)
    with built.open("rb") as file:
        plan = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    save_engine(engine, plan, manifest, read_processor(processor) if processor else None)
