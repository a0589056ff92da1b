"""Reads what a sentence-transformers model says of itself, beyond its tokenizer."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelgym_cli.data.processor import Processor, read_settings
from modelgym_cli.errors import InputError, first_line

# Each pooling mode's config key, in the order in which sentence-transformers concatenates their vectors.
_MODE_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
TEXT_SETTINGS_FILES = ("sentence_bert_config.json", "config_sentence_transformers.json")
MODULES_FILE = "modules.json"
# The processor beside an engine has no subfolders, so there the Pooling module's config has this name.
POOLING_COPY = "pooling_config.json"


@dataclass(frozen=True, kw_only=True)
class TextSettings:
    """What sentence-transformers does to a text before its tokenizer sees it, and where it cuts it."""

    max_tokens: int | None = None
    prompt: str = ""
    is_lower_case: bool = False


def read_text_settings(processor: Processor) -> TextSettings:
    """Return the model's settings. Those of a model from another library change nothing."""
    module, model = (read_settings(processor.file(name)) for name in TEXT_SETTINGS_FILES)
    return TextSettings(
        max_tokens=module.get("max_seq_length"),
        prompt=(model.get("prompts") or {}).get(model.get("default_prompt_name")) or "",
        is_lower_case=bool(module.get("do_lower_case")),
    )


def read_modules(processor: Processor) -> dict[str, str]:
    """Return the folder of each module in modules.json, by the name of its class, such as Pooling."""
    path = processor.file(MODULES_FILE)
    if path is None:
        return {}
    try:
        return {entry["type"].rpartition(".")[2]: entry["path"] for entry in json.loads(path.read_bytes())}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{path} is damaged: {first_line(error)}", "Download it again.") from error


def pooling_config(processor: Processor) -> Path | None:
    """Return the file that says how the model pools, if it has one."""
    folder = read_modules(processor).get("Pooling")
    return None if folder is None else processor.file(f"{folder}/config.json") or processor.file(POOLING_COPY)


def pooling_modes(config: Any, hint: str) -> list[str]:
    """Return the modes that a Pooling module's config names. `hint` goes with the error for an unknown one."""
    stated = config.get("pooling_mode") or [mode for mode, flag in _MODE_FLAGS.items() if config.get(flag)]
    modes = [stated] if isinstance(stated, str) else list(stated)
    if not modes or not set(modes) <= set(_MODE_FLAGS):
        raise InputError(f"mgym does not know the pooling mode {stated!r}.", hint)
    return modes
