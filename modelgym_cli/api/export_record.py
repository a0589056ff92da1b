"""The hidden file beside an export by which `--skip-unchanged` knows it again. It is a cache, and can be deleted."""

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import msgspec

from modelgym_cli.api.identity import is_factory, model_identity, onnx_files
from modelgym_cli.compat.python import Self
from modelgym_cli.errors import MgymError
from modelgym_cli.export.request import ExportRequest
from modelgym_cli.files.digests import Digests, digest_of
from modelgym_cli.files.outputs import atomic_write
from modelgym_cli.version import __version__

_log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class ExportRecord:
    """Holds a hash of what went into an export, the hashes of what came out, and its result."""

    path: Path
    fingerprint: str

    @classmethod
    def of(cls, output: Path, request: ExportRequest, settings: object) -> Self | None:
        """Return the record for an export that is about to start, or None if its inputs cannot be known."""
        if is_factory(request.source):
            _log.warning("--skip-unchanged has no effect on a factory, since what it reads is not known.")
            return None
        try:
            model = model_identity(request.source, request.revision, Digests())
        except MgymError:
            # The export says better what is wrong with the source.
            return None
        fingerprint = digest_of(model, replace(request, source=""), settings, str(output), __version__)
        return cls(path=output.with_name(f".{output.name}.exported"), fingerprint=fingerprint)

    def recall(self, kind: type[T]) -> T | None:
        """Return the earlier result, if it had the same inputs and its files are as it left them."""
        try:
            record = json.loads(self.path.read_bytes())
            if record["fingerprint"] != self.fingerprint or record["hashes"] != _hashes(record["models"]):
                return None
            return msgspec.convert(record["result"], kind, dec_hook=lambda _, path: Path(path))
        except (OSError, ValueError, KeyError, TypeError, msgspec.ValidationError):
            return None

    def save(self, result: object, models: Sequence[Path]) -> None:
        """Record a finished export, which wrote these ONNX files."""
        record = {"fingerprint": self.fingerprint, "models": models, "hashes": _hashes(models), "result": result}
        with atomic_write(self.path) as file:
            file.write(msgspec.json.encode(record, enc_hook=os.fspath))


def _hashes(models: Sequence[str | Path]) -> list[list[str]]:
    return [Digests().of_files(onnx_files(Path(model))) for model in models]
