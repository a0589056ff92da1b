"""Lists the files that make up a tokenizer or processor."""

import logging
from pathlib import Path

from modelgym_cli.data.processor import PROCESSOR_FILES, Processor, read_settings
from modelgym_cli.data.sentence_config import MODULES_FILE, POOLING_COPY, TEXT_SETTINGS_FILES, pooling_config
from modelgym_cli.errors import InputError, listing

_log = logging.getLogger(__name__)

CONFIG = "config.json"
# A speech model's tokenizer is its vocabulary alone.
_FILES = tuple(dict.fromkeys((*PROCESSOR_FILES, CONFIG, "vocab.json", "added_tokens.json", "special_tokens_map.json")))
_SENTENCE_FILES = (*TEXT_SETTINGS_FILES, MODULES_FILE)
# Many programs have a config.json. A model's has one of these keys.
_MODEL_CONFIG_KEYS = frozenset({"architectures", "id2label", "model_type", "pretrained_cfg"})


def processor_paths(processor: Processor) -> dict[str, Path]:
    """Return where each file of a processor is, by the name that a copy gives it."""
    paths, failures = {}, {}
    for name in (*_FILES, *_SENTENCE_FILES):
        try:
            path = processor.file(name)
        except InputError as error:
            # Offline, the Hub's cache may hold only the files that were needed before.
            failures[name] = error
            continue
        if path and (name != CONFIG or _is_model_config(path)):
            paths[name] = path
    if MODULES_FILE in paths and (pooling := pooling_config(processor)):
        paths[POOLING_COPY] = pooling
    if failures and not paths:
        raise next(iter(failures.values()))
    if failures:
        _log.warning("The Hub did not say whether %s has %s.", processor.hub_id, listing(failures))
    return paths


def _is_model_config(path: Path) -> bool:
    try:
        return not _MODEL_CONFIG_KEYS.isdisjoint(read_settings(path))
    except (InputError, OSError) as error:
        _log.warning("%s is not readable, so it is not copied beside the engine.", path)
        _log.debug("%s", error)
        return False
