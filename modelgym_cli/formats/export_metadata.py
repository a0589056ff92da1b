"""What `export` records inside an ONNX file for the commands that come after it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from modelgym_cli.compat.python import Self
from modelgym_cli.errors import InputError
from modelgym_cli.files.json_records import from_record
from modelgym_cli.tensors.signature import AxisLimit, ValueRange
from modelgym_cli.version import __version__

METADATA_KEY = "mgym"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class ExportMetadata:
    """Where an exported model came from, and which inputs it accepts."""

    source: str
    """The Hub id, folder or other name that was exported."""
    revision: str | None = None
    """The model's revision on the Hub."""
    task: str | None = None
    """The task that the model was exported for."""
    component: str | None = None
    """Which part this is, of a model that has several."""
    processor: str | None = None
    """The folder beside the ONNX file that holds the tokenizer or image processor."""
    axis_limits: Mapping[str, AxisLimit] = field(default_factory=dict)
    """The limits of dynamic axes, by axis name."""
    value_ranges: Mapping[str, ValueRange] = field(default_factory=dict)
    """The valid values of inputs, by input name."""
    mgym_version: str = __version__
    """The release that exported the model."""

    def to_json(self) -> dict[str, Any]:
        """Return the record that the ONNX file holds."""
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def from_properties(cls, properties: Mapping[str, str]) -> Self | None:
        """Read the record from an ONNX file's `metadata_props`. Return None if mgym did not export the file."""
        if METADATA_KEY not in properties:
            return None
        try:
            record = json.loads(properties[METADATA_KEY])
            version = record["format_version"]
            if version <= FORMAT_VERSION:
                return from_record(record, cls)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(
                f"The model's '{METADATA_KEY}' metadata is damaged ({error}).", "Export the model again."
            ) from error
        raise InputError(
            f"The model's metadata has format {version}; this mgym reads up to {FORMAT_VERSION}.",
            "Upgrade mgym.",
        )
