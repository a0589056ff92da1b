"""The verdict of an engine's last check, which `verify` leaves for `package`.

One copy lies beside the engine as `ENGINE.verified`, and travels with it. Another lies in mgym's cache under the
engine's hash, for an engine in a read-only folder or one that is renamed. Either counts only for the very same bytes.
"""

import json
import logging
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from modelgym_cli.errors import MgymError
from modelgym_cli.files.json_records import from_record
from modelgym_cli.files.outputs import atomic_write

_log = logging.getLogger(__name__)

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class _Verdict:
    """The outcome of one check of one engine."""

    format_version: int
    sha256: str
    """The SHA-256 of the engine that was checked."""
    passed: bool
    """Whether it passed."""
    time: float
    """When it was checked, in seconds since 1970. Of two copies, the later one counts."""


def record_verdict(engine: Path, sha256: str, cache: Path | None, *, passed: bool) -> None:
    """Write the verdict wherever that can be done. A check does not fail for want of a place to note it."""
    verdict = _Verdict(format_version=FORMAT_VERSION, sha256=sha256, passed=passed, time=time.time())
    for path in _places(engine, sha256, cache):
        try:
            with atomic_write(path) as file:
                file.write(json.dumps(asdict(verdict)).encode() + b"\n")
        except MgymError as error:
            _log.debug("The verdict is not recorded there. %s", error.message)


def last_verdict(engine: Path, sha256: str, cache: Path | None) -> bool | None:
    """Return whether the engine with this hash passed its last check, or None if there is no record of one."""
    verdicts = []
    for path in _places(engine, sha256, cache):
        with suppress(OSError, ValueError, RecursionError):
            verdict = from_record(json.loads(path.read_bytes()), _Verdict)
            if verdict.sha256 == sha256 and verdict.format_version <= FORMAT_VERSION:
                verdicts.append(verdict)
    return max(verdicts, key=lambda verdict: verdict.time).passed if verdicts else None


def _places(engine: Path, sha256: str, cache: Path | None) -> list[Path]:
    beside = engine.with_name(f"{engine.name}.verified")
    return [beside, cache / "verified" / f"{sha256}.json"] if cache else [beside]
