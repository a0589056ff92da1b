"""Writes a model's config and versions, in a repository that a server may be watching."""

import hashlib
import itertools
import logging
import re
import secrets
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from modelgym_cli.errors import InputError, listing
from modelgym_cli.files.inputs import sha256_of
from modelgym_cli.files.outputs import atomic_write, write_error
from modelgym_cli.formats.triton.config import TritonConfig
from modelgym_cli.formats.triton.kept import KeptConfig
from modelgym_cli.settings.serving import Serving
from modelgym_cli.tensors.profiles import Profile

_log = logging.getLogger(__name__)

CONFIG_FILE = "config.pbtxt"
Files = Mapping[str, bytes | Path]
"""Each file's content, or a file to copy, by its path in a version's folder."""

_REPLACE = "Add --config replace, which keeps a copy."


@dataclass(frozen=True, kw_only=True)
class TritonModel:
    """A config and one version, ready to be written."""

    config: TritonConfig
    stamp: bytes
    """The comment that marks a config as written for this interface."""
    files: Files
    records: Files = field(default_factory=dict)
    """Files that only describe the others, so that a change in them makes no new version."""
    profiles: Sequence[Profile] = ()
    """The profiles among which Triton itself chooses."""
    backend_config: tuple[str, ...] = ()


def keeps_config(path: Path, model: TritonModel, serving: Serving, choice: str | None) -> bool:
    """Return whether an existing config stays. Raise an error if it cannot, and the user has not said to replace it."""
    if choice == "replace" or not path.exists():
        return False
    # An editor on Windows, or git, may have changed the line ends of the comments that are looked for.
    content = path.read_bytes().replace(b"\r\n", b"\n")
    if choice is None and model.stamp not in content:
        raise InputError(
            f"{path} was not written for an engine with these inputs, outputs and profiles.",
            "Add --config keep or --config replace, which keeps a copy. Or give another --name.",
        )
    if serving.to_flags() and _flags_comment(serving) not in content:
        raise InputError(f"{path} was not written with {' '.join(serving.to_flags())}, and would stay.", _REPLACE)
    _check_kept(path, content, model)
    return True


def _check_kept(path: Path, content: bytes, model: TritonModel) -> None:
    hint = f"Correct it. Or: {_REPLACE}"
    try:
        kept = KeptConfig(content.decode(errors="replace"), model.config, model.profiles)
        faults = list(kept.faults())
    except ValueError as error:
        raise InputError(f"{path} is not a Triton config: {error}", hint) from error
    if faults:
        raise InputError(f"{path} does not fit this model: {'; '.join(faults)}.", hint)
    if unused := kept.unused_profiles():
        _log.warning("With %s, Triton never uses the engine's profile %s. %s", path, listing(unused), _REPLACE)


def _flags_comment(serving: Serving) -> bytes:
    flags = serving.to_flags()
    return f"# With {' '.join(flags)}.\n".encode() if flags else b""


def write_config(path: Path, model: TritonModel, serving: Serving) -> None:
    """Write the config after the files that it names, and keep a numbered copy of a different one that it replaces."""
    for name, data in model.config.warmup_files().items():
        if not (path.parent / name).is_file():
            _write(path.parent / name, data)
    content = model.stamp + _flags_comment(serving) + model.config.body()
    if path.exists():
        old_content = path.read_bytes()
        if old_content == content:
            return
        backups = (path.with_name(f"{path.name}.{number}.old") for number in itertools.count(1))
        _write(next(backup for backup in backups if not backup.exists()), old_content)
    _write(path, content)


def add_version(folder: Path, model: TritonModel) -> tuple[int, bool]:
    """Add the model as the next version unless it is the newest already. Return its version, and whether it is new."""
    versions = [int(entry.name) for entry in folder.iterdir() if re.fullmatch("[0-9]+", entry.name)]
    newest = max(versions, default=0)
    # A polling server must never see a version without its files.
    staging = folder / f".{secrets.token_hex(4)}.partial"
    try:
        if all(_holds(folder / str(newest) / name, content) for name, content in model.files.items()):
            return newest, False
        for name, content in {**model.files, **model.records}.items():
            _write(staging / name, content)
        staging.rename(folder / str(newest + 1))
    except OSError as error:
        raise write_error(folder, error) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return newest + 1, True


def _holds(path: Path, content: bytes | Path) -> bool:
    if not path.is_file():
        return False
    wanted = sha256_of([content]) if isinstance(content, Path) else hashlib.sha256(content).hexdigest()
    return sha256_of([path]) == wanted


def _write(path: Path, content: bytes | Path) -> None:
    with atomic_write(path) as file:
        if isinstance(content, Path):
            with content.open("rb") as original:
                shutil.copyfileobj(original, file)
        else:
            file.write(content)
