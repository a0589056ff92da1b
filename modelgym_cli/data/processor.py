"""Finds the tokenizer or processor that belongs to a model."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelgym_cli.data.hub_files import UncachedFileError, hub_file
from modelgym_cli.errors import InputError, first_line, listing

_log = logging.getLogger(__name__)

TOKENIZER = "tokenizer.json"
PROCESSOR_FILES = (
    TOKENIZER,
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
    revision: str | None = None
    """The Hub's branch, tag or commit. None means main."""
    embedded: Mapping[str, dict[str, Any]] = field(default_factory=dict, compare=False)
    """The contents of JSON files, by name, that the model's own metadata stands in for."""
    own_tokenizer: Path | None = None
    """The model's own tokenizer.json, where `--processor` names other files."""

    @classmethod
    def locate(cls, given: str | None, model: Path | None, recorded: str | None) -> "Processor":
        """Find the processor that `--processor` gave, or else the one that `export` recorded or the model has."""
        if given is not None:
            path = Path(given)
            own = cls.locate(None, model, recorded).file(TOKENIZER)
            if not path.exists():
                hub_id, _, revision = given.partition("@")
                return cls([], hub_id=hub_id, revision=revision or None, own_tokenizer=own)
            return cls([str(path.parent if path.is_file() else path)], own_tokenizer=own)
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
        found = self._find(name)
        # Older checkpoints hold only a vocabulary, from which `export` made the model's own tokenizer.json.
        if found is None and name == TOKENIZER and self.own_tokenizer and self._find("config.json"):
            return self.own_tokenizer
        return found

    def _find(self, name: str) -> Path | None:
        if self.hub_id is None:
            candidates = (Path(place, name) for place in self.places)
            return next((path for path in candidates if path.is_file()), None)
        try:
            return hub_file(self.hub_id, name, self.revision)
        except (OSError, ValueError) as error:
            given = f"{self.hub_id}@{self.revision}" if self.revision else self.hub_id
            raise InputError(
                f"--processor {given} is not a folder, and the Hub did not give its {name}: {first_line(error)}",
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
        joint = self._settings_if_cached("processor_config.json") or {}
        nested = joint.get("image_processor") or joint.get("feature_extractor")
        return nested if isinstance(nested, dict) else self._settings("preprocessor_config.json")

    def config(self) -> dict[str, Any]:
        """Return the model's config.json. It is empty if there is none."""
        config = self._settings_if_cached("config.json")
        if config is None:
            _log.warning("The Hub cannot be reached and %s's config.json is not cached: labels are lost.", self.hub_id)
        return config or {}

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

    def _settings(self, name: str) -> dict[str, Any]:
        return read_settings(self.file(name)) or self.embedded.get(name, {})

    def _settings_if_cached(self, name: str) -> dict[str, Any] | None:
        """Return None offline where the cache does not say whether there is such a file."""
        try:
            return self._settings(name)
        except InputError as error:
            if isinstance(error.__cause__, UncachedFileError):
                return None
            raise


def read_settings(path: Path | None) -> dict[str, Any]:
    """Read a processor's JSON file. No file means no settings."""
    if path is None:
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged: {first_line(error)}", "Export or download it again.") from error
