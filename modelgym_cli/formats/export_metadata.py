"""What `export` records inside an ONNX file for the commands that come after it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from modelgym_cli.errors import InputError
from modelgym_cli.tensors.signature import AxisLimit, ValueRange
from modelgym_cli.version import __version__

METADATA_KEY = "mgym"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class ExportMetadata:
    source: str
    revision: str | None = None
    task: str | None = None
    component: str | None = None
    processor: str | None = None
    """The folder beside the ONNX file that holds the tokenizer or image processor."""
    axis_limits: Mapping[str, AxisLimit] = field(default_factory=dict)
    value_ranges: Mapping[str, ValueRange] = field(default_factory=dict)
    mgym_version: str = __version__

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def from_properties(cls, properties: Mapping[str, str]) -> Self | None:
        """Read the record from an ONNX file's `metadata_props`. None for a file from elsewhere."""
        if METADATA_KEY not in properties:
            return None
        try:
            record = json.loads(properties[METADATA_KEY])
            version = record.pop("format_version")
            if version <= FORMAT_VERSION:
                limits = {name: AxisLimit(**limit) for name, limit in record.pop("axis_limits").items()}
                ranges = {name: ValueRange(**values) for name, values in record.pop("value_ranges").items()}
                return cls(axis_limits=limits, value_ranges=ranges, **record)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"The model's '{METADATA_KEY}' metadata is damaged ({error}).", "Export the model again."
            ) from error
        raise InputError(
            f"The model's metadata has format {version}; this mgym reads up to {FORMAT_VERSION}.",
            "Upgrade mgym.",
        )
