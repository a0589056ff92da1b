"""The files by which Triton's Python backend serves a `Pipeline`: a model.py that never varies, and its settings."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from modelgym_cli.errors import InputError
from modelgym_cli.files.json_records import from_record

FORMAT_VERSION = 1
SETTINGS_FILE = "pipeline.json"
# Users' repositories hold this import, so the module keeps its path.
MODEL_PY = f'''"""Written by mgym, which the server's Python needs. The settings are in {SETTINGS_FILE}."""

from modelgym_cli.api.package.backend import TritonPythonModel  # noqa: F401
'''
TEXT, TEXT_PAIR, IMAGE = "text", "text_pair", "image"


@dataclass(frozen=True, kw_only=True)
class PipelineSettings:
    """The arguments of `Pipeline` and `EngineOptions`. Paths start in the version's folder."""

    model: str
    task: str
    processor: str | None = None
    max_tokens: int | None = None
    batch_size: int | None = None
    output_name: str | None = None
    pooling: str | None = None
    normalize: bool = False
    threshold: float | None = None
    iou: float | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    sdk: str | None = None
    plugins: tuple[str, ...] = ()
    allow_host_code: bool = False

    def to_bytes(self) -> bytes:
        """Return the content of the settings file."""
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=2).encode() + b"\n"


def read_pipeline_settings(path: Path) -> PipelineSettings:
    """Read a version's settings file."""
    try:
        record = json.loads(path.read_bytes())
        if record["format_version"] <= FORMAT_VERSION:
            return from_record(record, PipelineSettings)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not readable: {error!r}", "Run mgym package --raw again.") from error
    raise InputError(f"{path} is from a later mgym.", "Upgrade mgym in the server's Python.")
