"""Hashes everything that decides an engine, so that `--skip-unchanged` can tell when nothing has changed."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from modelgym_cli.files.inputs import read_head, sha256_of
from modelgym_cli.graph.source import Source
from modelgym_cli.settings.build import BuildSpec
from modelgym_cli.settings.data import data_files
from modelgym_cli.tensors.profiles import profile_to_json
from modelgym_cli.tensors.resolving import resolve_profiles
from modelgym_cli.trt.cuda import find_gpu
from modelgym_cli.trt.sdk import load_sdk
from modelgym_cli.version import __version__


def fingerprint_of(spec: BuildSpec, source: Source, source_hash: str, processor: Mapping[str, bytes]) -> str | None:
    """Return a hash of the input files' content, the settings, the SDK and the GPU.

    The result is None if the calibration data is a Python iterable, whose content cannot be known beforehand.
    """
    precision = spec.precision
    if precision.calib_data is not None and not data_files(precision.calib_data):
        return None
    if precision.calib_table is not None:
        # A missing table is refused here, since hashing would pass over it.
        read_head(Path(precision.calib_table), "calibration table")
    files = [*precision.files, *map(Path, spec.builder.plugin)]
    file_hashes = [sha256_of([file]) for file in sorted(files) if file.is_file()]
    # Files count by their content, so their paths are left out.
    precision_record = {**precision.to_json(), "calib_data": None, "calib_table": None}
    gpu = find_gpu(spec.device)
    profiles = resolve_profiles(source.signature, source.without_removed(spec.shapes))
    facts = {
        "files": [source_hash, *file_hashes],
        "precision": [precision_record, precision.data_options],
        "settings": [replace(spec.builder, timing_cache=None), dict(spec.meta)],
        "profiles": [profile_to_json(profile) for profile in profiles],
        "machine": [__version__, str(load_sdk(spec.sdk)), str(gpu) if gpu else None],
    }
    if spec.shapes.pack:
        facts["pack"] = [True]
    if flags := spec.io.to_flags():
        facts["io"] = list(flags)
    if spec.edits:
        facts["edits"] = list(spec.edits.to_flags())
    if processor:
        facts["processor"] = [[name, hashlib.sha256(processor[name]).hexdigest()] for name in sorted(processor)]
    # The settings count by their repr, so renaming or adding a field makes every existing engine look out of date.
    return hashlib.sha256(json.dumps(facts, default=repr, sort_keys=True).encode()).hexdigest()
