"""Says what a model consists of, without loading it, so that work on an unchanged one can be skipped."""

import re
from pathlib import Path

from modelgym_cli.data.hub_files import hub_file
from modelgym_cli.data.processor import Processor
from modelgym_cli.data.processor_paths import processor_paths
from modelgym_cli.errors import UnavailableError, first_line
from modelgym_cli.files.digests import Digests
from modelgym_cli.formats.export_metadata import ExportMetadata
from modelgym_cli.graph.io.skeleton import bare_schema, read_skeleton

_COMMIT = re.compile(r"[0-9a-f]{40}")
# A model has the first. A repository with only a processor has one of the others.
_TELLTALE_FILES = ("config.json", "tokenizer.json", "preprocessor_config.json")
# What `export` and `build` write. It is often kept in the model's own folder, and no export reads it.
MADE_FROM_A_MODEL = re.compile(r"\.(onnx(\.\w+\.data)?|engine(\.json|\.verified)?)$|\.processor(-\w+)?/")


def is_factory(source: str) -> bool:
    """Return whether the source is `file.py:function`, which may read anything, so that its inputs are not known."""
    return ".py:" in source


def model_identity(source: str, revision: str | None, digests: Digests) -> str:
    """Return a hash of a local model's files, or the commit that a Hub id's revision stands for.

    If the Hub cannot be reached, the commit is the one in its cache, which an export would load.
    """
    if Path(source).exists():
        return digests.of_path(Path(source), ignored=MADE_FROM_A_MODEL)
    if revision and _COMMIT.fullmatch(revision):
        return f"{source}@{revision}"
    hint = "Check the name, the network and `hf auth login`, or give a local folder."
    try:
        file = next(filter(None, (hub_file(source, name, revision) for name in _TELLTALE_FILES)), None)
    except (OSError, ValueError) as error:
        message = f"{source} is not local, and the Hub did not give it: {first_line(error)}"
        raise UnavailableError(message, hint) from error
    if file is None:
        raise UnavailableError(f"{source} is not local, and the Hub has no config.json for it.", hint)
    # The Hub's cache names each snapshot's folder after its commit.
    return f"{source}@{file.parent.name}"


def onnx_files(model: Path) -> list[Path]:
    """Return an ONNX file, its external weights, and the files of the tokenizer or processor that goes with it."""
    skeleton = read_skeleton(model, bare_schema().ModelProto)
    recorded = ExportMetadata.from_properties({entry.key: entry.value for entry in skeleton.proto.metadata_props})
    processor = Processor.locate(None, model, recorded.processor if recorded else None)
    return [model, *(file.path for file in skeleton.weights_files.values()), *processor_paths(processor).values()]
