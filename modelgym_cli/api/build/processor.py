"""Gathers the Hugging Face tokenizer, processor and label files, which are saved beside the engine."""

import json

from modelgym_cli.data.processor import PROCESSOR_FILES
from modelgym_cli.data.processor_paths import CONFIG, processor_paths
from modelgym_cli.errors import InputError, listing
from modelgym_cli.graph.source import Source
from modelgym_cli.settings.data import DataOptions


def processor_files(source: Source, options: DataOptions) -> dict[str, bytes]:
    """Return the content of each file of the model's processor, by name. A model may have none."""
    processor = source.processor(options)
    paths = processor_paths(processor)
    embedded = {name: json.dumps(content, indent=2).encode() for name, content in processor.embedded.items()}
    if options.processor is not None:
        if not paths:
            raise InputError(
                f"--processor {options.processor} holds no tokenizer or processor.",
                f"Give a folder or a Hub id that has one of {listing(PROCESSOR_FILES)}.",
            )
        # The labels are the model's own, whichever checkpoint lends it a tokenizer.
        if own_config := processor_paths(source.processor(DataOptions())).get(CONFIG):
            paths.setdefault(CONFIG, own_config)
    try:
        return embedded | {name: path.read_bytes() for name, path in paths.items()}
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.", "Check its permissions.") from error
