"""Puts an engine into a Triton Inference Server model repository."""

import hashlib
import itertools
import logging
import re
import secrets
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelgym_cli.api.inspect.engines import describe_engine
from modelgym_cli.errors import InputError, choices_hint
from modelgym_cli.files.inputs import StrPath, sha256_of
from modelgym_cli.files.outputs import atomic_write, check_outputs, folder_lock, write_error
from modelgym_cli.formats.manifest import Manifest, as_text
from modelgym_cli.formats.triton_config import TritonConfig, triton_config
from modelgym_cli.tensors.packing import POSITIONS
from modelgym_cli.trt.runtime.plan import maker_of, read_plan

_log = logging.getLogger(__name__)

_CONFIG_CHOICES = ("keep", "replace")


@dataclass(frozen=True)
class PackageResult:
    """What `package` did."""

    folder: Path
    """The model's folder in the repository."""
    version: int
    """The version that holds the engine."""
    is_new: bool
    """False if the newest version already was this engine."""
    max_batch_size: int
    """The largest batch that Triton may form for this engine, or 0 if it must not batch requests."""
    config_written: bool
    """False if an existing config.pbtxt was kept."""

    def to_json(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        return {**vars(self), "folder": str(self.folder)}


def package(engine: StrPath, triton: StrPath, *, name: str | None = None, config: str | None = None) -> PackageResult:
    """Add an engine to a Triton model repository, as the next version of a model.

    Args:
        engine: The engine file.
        triton: The repository's folder, which is made if it does not exist.
        name: The model's name. By default it is the engine file's, without the suffix.
        config: What to do with an existing config.pbtxt: 'keep' it, or 'replace' it and keep a copy. By default one
            that mgym wrote for the same interface stays, with any edits, and any other is an error.
    """
    path = Path(engine)
    if name is None:
        name = path.stem
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise InputError(f"'{name}' cannot name a Triton model.", "Give --name letters, digits, '.', '_' and '-'.")
    if config is not None and config.lower() not in _CONFIG_CHOICES:
        raise InputError(f"--config is '{config}'.", choices_hint(config, _CONFIG_CHOICES, "The choices are"))
    plan, _ = read_plan(path)
    # The plan holds its inputs' names, so this needs neither a manifest nor a GPU.
    if POSITIONS.encode() in plan:
        raise InputError(
            f"{path} is a packed engine, and Triton would not pack the texts that it is sent.",
            "Build it without --pack for Triton, or serve it with modelgym_cli.Engine.",
        )
    info = describe_engine(path)
    new_config = triton_config(name, info.inputs, info.outputs, info.profiles)
    folder = Path(triton, name)
    config_path = folder / "config.pbtxt"
    check_outputs([config_path], [path])
    if maker_of(plan) == "rtx":
        _log.warning("This is a TensorRT-RTX engine. Triton loads only engines from its own TensorRT version.")
    with folder_lock(folder):
        config_written = _should_write_config(config_path, new_config, config)
        if config_written:
            _write_config(config_path, new_config)
        version, is_new = _add_version(folder, plan, info.manifest)
    return PackageResult(folder, version, is_new, new_config.max_batch_size, config_written)


def _should_write_config(path: Path, config: TritonConfig, choice: str | None) -> bool:
    """Decide whether to write the config, or raise an error if the user must choose."""
    if not path.exists():
        return True
    if choice is not None:
        return choice.lower() == "replace"
    if config.header not in path.read_bytes():
        raise InputError(
            f"{path} was not written for an engine with these inputs, outputs and profiles.",
            "Add --config keep or --config replace, which keeps a copy. Or give another --name.",
        )
    return False


def _write_config(path: Path, config: TritonConfig) -> None:
    """Write the config, and keep a numbered copy of a different one that it replaces."""
    content = config.header + config.body
    if path.exists():
        old_content = path.read_bytes()
        if old_content == content:
            return
        backups = (path.with_name(f"{path.name}.{number}.old") for number in itertools.count(1))
        with atomic_write(next(backup for backup in backups if not backup.exists())) as file:
            file.write(old_content)
    with atomic_write(path) as file:
        file.write(content)


def _add_version(folder: Path, plan: bytes, manifest: Manifest | None) -> tuple[int, bool]:
    """Add the plan as the next version unless it is the newest already. Return its version, and whether it is new."""
    versions = [int(entry.name) for entry in folder.iterdir() if re.fullmatch("[0-9]+", entry.name)]
    newest = max(versions, default=0)
    served = folder / str(newest) / "model.plan"
    if served.is_file() and sha256_of([served]) == hashlib.sha256(plan).hexdigest():
        return newest, False
    # A polling server must never see a version without its plan.
    staging = folder / f".{secrets.token_hex(4)}.partial"
    try:
        with atomic_write(staging / "model.plan") as file:
            file.write(plan)
        if manifest:
            (staging / "model.plan.json").write_text(as_text(manifest))
        staging.rename(folder / str(newest + 1))
    except OSError as error:
        raise write_error(folder, error) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return newest + 1, True
