"""The copy of a model's tokenizer or processor that lies beside its engine, as in `model.engine.processor-1f3a9c07`.

The folder's name ends in a hash of its files. So a build never writes over another processor, and can put its own in
place before the engine that needs it.
"""

import glob
import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from modelgym_cli.compat.python import Self
from modelgym_cli.errors import InputError
from modelgym_cli.files.inputs import sha256_of
from modelgym_cli.files.outputs import atomic_write


@dataclass(frozen=True, kw_only=True)
class ProcessorRecord:
    """What a manifest says of the processor beside its engine."""

    folder: str
    """The folder's name when the engine was built."""
    files: Mapping[str, str]
    """The SHA-256 of each file, by name."""

    def __post_init__(self) -> None:
        if any(name != Path(name).name for name in (self.folder, *self.files)):
            raise ValueError("The processor's folder and files must be plain names.")

    @classmethod
    def of(cls, engine: Path, contents: Mapping[str, bytes]) -> Self:
        """Describe these files as the processor of this engine."""
        hashes = {name: hashlib.sha256(content).hexdigest() for name, content in sorted(contents.items())}
        digest = hashlib.sha256(json.dumps(hashes).encode()).hexdigest()
        return cls(folder=f"{engine.name}.processor-{digest[:8]}", files=hashes)

    def find(self, engine: Path) -> Path | None:
        """Return a folder beside the engine that holds these very files. Either may have been renamed."""
        suffix = Path(self.folder).suffix
        others = sorted(engine.parent.glob(f"*{glob.escape(suffix)}"))
        for folder in (engine.with_name(engine.name + suffix), engine.parent / self.folder, *others):
            if all((folder / name).is_file() for name in self.files) and not self._changed_files(folder):
                return folder
        return None

    def refuse_changes(self, engine: Path, hint: str) -> None:
        """Raise InputError if something else lies where one of the files belongs."""
        folder = engine.parent / self.folder
        if changed := self._changed_files(folder):
            raise InputError(f"{folder / changed[0]} has changed since mgym put it there.", hint)

    def _changed_files(self, folder: Path) -> list[str]:
        present = [name for name in self.files if (folder / name).is_file()]
        return [name for name in present if sha256_of([folder / name]) != self.files[name]]


def check_processor_place(engine: Path, contents: Mapping[str, bytes]) -> None:
    """Refuse to write a processor over a copy that someone has edited."""
    hint = "Move that folder away, or give it as --processor to keep the change."
    ProcessorRecord.of(engine, contents).refuse_changes(engine, hint)


def write_processor(engine: Path, contents: Mapping[str, bytes]) -> None:
    """Write those of the processor's files that are not beside the engine yet."""
    check_processor_place(engine, contents)
    folder = engine.parent / ProcessorRecord.of(engine, contents).folder
    for name, content in contents.items():
        if not (folder / name).is_file():
            with atomic_write(folder / name) as file:
                file.write(content)


def read_processor(folder: Path) -> dict[str, bytes]:
    """Return the content of each file in a processor's folder."""
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def earlier_processors(engine: Path) -> list[Path]:
    """Return the folders that builds of this engine may have left."""
    return sorted(engine.parent.glob(f"{glob.escape(engine.name)}.processor-????????"))


def remove_processor(engine: Path, folder: Path) -> None:
    """Delete a folder, if its name proves that it holds only what a build put there."""
    if folder.is_symlink():
        return
    with suppress(OSError):
        contents = read_processor(folder)
        if ProcessorRecord.of(engine, contents).folder == folder.name:
            for name in contents:
                (folder / name).unlink()
        folder.rmdir()
