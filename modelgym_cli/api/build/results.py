"""What a build made."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelgym_cli.api.verify.results import VerifyResult
from modelgym_cli.formats.manifest import Manifest, manifest_path, processor_folder


@dataclass(frozen=True)
class BuildResult:
    """A finished build. It is accepted wherever the engine's path is."""

    engine: Path
    """The engine's file."""
    manifest: Manifest
    """The record of how the engine was made."""
    verification: VerifyResult | None = None
    """The result of `verify`, if the build was asked to run it."""
    deleted: tuple[Path, ...] = ()
    """The model's files that `delete_onnx` removed."""
    skipped: bool = False
    """Whether the engine was already there, built from the same inputs."""

    @property
    def processor(self) -> Path | None:
        """The folder beside the engine that holds the tokenizer or processor, if the model has one."""
        return processor_folder(self.engine, self.manifest)

    def __fspath__(self) -> str:
        return str(self.engine)

    def to_json(self) -> dict[str, Any]:
        """Return what `mgym build --json` prints."""
        record = self.manifest.to_json()
        processor = self.processor
        return {
            "engine": str(self.engine),
            "manifest": str(manifest_path(self.engine)),
            "processor": str(processor) if processor else None,
            "task": self.manifest.task,
            "io": record.get("io"),
            "bytes": self.manifest.engine["bytes"],
            "precision": self.manifest.precision_name,
            "precision_report": record["precision"],
            **{key: record[key] for key in ("inputs", "outputs", "profiles", "sdk", "settings", "meta")},
            "verify": None if self.verification is None else self.verification.to_json(),
            "skipped": self.skipped,
            "deleted": [str(path) for path in self.deleted],
        }
