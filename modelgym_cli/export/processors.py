"""Reads a checkpoint's tokenizer and its image or audio settings."""

import functools
import json
import logging
from pathlib import Path
from typing import Any

import transformers

from modelgym_cli.data.pixels.foreign import timm_settings
from modelgym_cli.data.sentence_config import TEXT_SETTINGS_FILES
from modelgym_cli.errors import MgymError
from modelgym_cli.export.checkpoint import Checkpoint

_log = logging.getLogger(__name__)

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json", "spiece.model")


class Processors:
    """A checkpoint's preprocessing, which sizes the examples and is saved beside the ONNX file."""

    def __init__(self, checkpoint: Checkpoint, config: Any) -> None:
        self._checkpoint = checkpoint
        self._config = config

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The tokenizer, or None if the checkpoint has none that loads."""
        if not any(self._checkpoint.file(name) for name in _TOKENIZER_FILES):
            return None
        try:
            return self._checkpoint.load(transformers.AutoTokenizer)
        except MgymError as error:
            _log.warning("The tokenizer is not saved with the model. %s", error.message)
            return None

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """The settings of the image processor or the audio feature extractor. They are empty if it has neither."""
        # They are read as JSON, since loading an image processor needs torchvision.
        joint = self._checkpoint.json("processor_config.json") or {}
        nested = joint.get("image_processor") or joint.get("feature_extractor")
        stated: dict[str, Any] = nested or self._checkpoint.json("preprocessor_config.json") or {}
        timm = getattr(self._config, "pretrained_cfg", None)
        return timm_settings(timm) if timm else stated

    def write(self, folder: Path) -> None:
        """Save the tokenizer, the settings and the config, which names the labels, into the folder."""
        self._config.to_json_file(folder / "config.json", use_diff=False)
        if self.tokenizer is None and not self.settings:
            self._checkpoint.warn_if_unreachable("tokenizer_config.json", "No tokenizer or processor is saved.")
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder)
            for name in TEXT_SETTINGS_FILES:
                if settings := self._checkpoint.json(name):
                    (folder / name).write_text(json.dumps(settings, indent=2))
        if self.settings:
            (folder / "preprocessor_config.json").write_text(json.dumps(self.settings, indent=2))
