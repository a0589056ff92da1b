"""Finds the tokenizer or processor that belongs to a model."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelgym_cli.errors import InputError, first_line, listing, require

PROCESSOR_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "config.json",
)


@dataclass(frozen=True)
class Processor:
    """Where a model's tokenizer or processor files are: in local folders, or on the Hub."""

    places: Sequence[str]
    """Folders, in the order in which to try them."""
    hub_id: str | None = None

    @classmethod
    def locate(cls, given: str | None, model: Path | None, recorded: str | None) -> "Processor":
        """Find the processor that `--processor` gave, or else the one that `export` recorded or the model has."""
        if given is not None:
            path = Path(given)
            if not path.exists():
                return cls([], hub_id=given)
            return cls([str(path.parent if path.is_file() else path)])
        if model is None:
            return cls([])
        if recorded:
            return cls([str(model.parent / Path(recorded).name)])
        # Optimum saves them beside the model, and Hub repositories one level above their onnx/ folder.
        folder = model.absolute().parent
        if folder.name == "onnx":
            return cls([str(folder), str(folder.parent)])
        return cls([str(folder)])

    def file(self, name: str) -> Path | None:
        """Return the path of one of the processor's files, downloading it if need be, or None if it has none."""
        if self.hub_id is None:
            candidates = (Path(place, name) for place in self.places)
            return next((path for path in candidates if path.is_file()), None)
        hub = require("huggingface_hub", "data", "Fetching a processor")
        try:
            return Path(hub.hf_hub_download(self.hub_id, name))
        except hub.errors.RemoteEntryNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise InputError(
                f"--processor {self.hub_id} is not a folder, and the Hub did not give its {name}: {first_line(error)}",
                "Check the spelling and the network, or give a local folder.",
            ) from error

    def required(self, name: str, purpose: str, alternative: str = "") -> Path:
        """Return a file that must exist. The error says that `purpose` needs it, and its hint adds `alternative`."""
        if found := self.file(name):
            return found
        raise InputError(
            f"{purpose} needs the model's {name}, which is not in {self.hub_id or listing(self.places)}.",
            f"Add --processor with the model's Hub id or folder{alternative}.",
        )

    def feature_settings(self) -> dict[str, Any]:
        """Return the settings of the image processor or audio feature extractor. They are empty if there is none."""
        # transformers 5 nests them in processor_config.json, and prefers those.
        joint = read_settings(self.file("processor_config.json"))
        nested = joint.get("image_processor") or joint.get("feature_extractor")
        return nested or read_settings(self.file("preprocessor_config.json"))

    def config(self) -> dict[str, Any]:
        """Return the model's config.json. It is empty if there is none."""
        return read_settings(self.file("config.json"))

    def labels(self) -> tuple[str, ...] | None:
        """Return the name of each class, by its number, or None if the model's config names none."""
        config = self.config()
        # timm keeps a list, and transformers a table that may have gaps.
        names = config.get("id2label") or dict(enumerate(config.get("label_names") or ()))
        try:
            by_number = {int(number): str(name) for number, name in names.items()}
        except (AttributeError, ValueError) as error:
            raise InputError(
                f"The id2label in {self.file('config.json')} is not a table of class numbers and names.",
                'Write it as {"0": "cat", "1": "dog"}.',
            ) from error
        if not by_number:
            return None
        return tuple(by_number.get(number, f"LABEL_{number}") for number in range(max(by_number) + 1))


def read_settings(path: Path | None) -> dict[str, Any]:
    """Read a processor's JSON file. No file means no settings."""
    if path is None:
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged: {first_line(error)}", "Export or download it again.") from error
