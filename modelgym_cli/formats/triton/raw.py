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
    """The engine or the ONNX file."""
    task: str
    """The task that turns its outputs into answers."""
    processor: str | None = None
    """The folder of the tokenizer or processor."""
    max_tokens: int | None = None
    """The length to which texts are cut, from `--seq-len`."""
    batch_size: int | None = None
    """The most samples in one run of the model."""
    output_name: str | None = None
    """The output to use, if the model has several."""
    pooling: str | None = None
    """How token vectors become an embedding."""
    normalize: bool = False
    """Whether embeddings are scaled to length 1."""
    threshold: float | None = None
    """The lowest score of a detection that is kept."""
    iou: float | None = None
    """The overlap above which NMS drops a detection."""
    mean: tuple[float, ...] | None = None
    """The mean that normalizes images, if there is no processor."""
    std: tuple[float, ...] | None = None
    """The standard deviation that goes with it."""
    sdk: str | None = None
    """The SDK that loads the engine."""
    plugins: tuple[str, ...] = ()
    """The plugin libraries to load first."""
    allow_host_code: bool = False
    """Whether to run native code that the engine embeds."""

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
