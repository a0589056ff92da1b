"""Finds the files that --data names, and what kind of samples they hold."""

import logging
import re
from pathlib import Path

from modelgym_cli.compat.python import StrEnum
from modelgym_cli.data.audio import AUDIO_SUFFIXES
from modelgym_cli.data.images import IMAGE_SUFFIXES
from modelgym_cli.data.numpy_files import NPY_MAGIC
from modelgym_cli.data.rows import TEXT_SUFFIXES
from modelgym_cli.errors import InputError, listing
from modelgym_cli.files.folders import files_under
from modelgym_cli.files.inputs import read_head
from modelgym_cli.files.stdin import STDIN

_log = logging.getLogger(__name__)


class Kind(StrEnum):
    """What a file of samples holds."""

    ARRAYS = "arrays"
    IMAGES = "images"
    AUDIO = "audio"
    TEXT = "text"
    POLYGRAPHY = "polygraphy"
    MODEL_ZOO = "model zoo"


# In a folder the first kind present is the data, so a labels.txt beside images is passed over.
_SUFFIXES = {
    Kind.ARRAYS: (".npz", ".npy"),
    Kind.IMAGES: IMAGE_SUFFIXES,
    Kind.AUDIO: AUDIO_SUFFIXES,
    Kind.TEXT: (*TEXT_SUFFIXES, ".parquet"),
    Kind.POLYGRAPHY: (".json",),
}
_JSON_HEAD_BYTES = 2**16
_STRING_VALUE = re.compile(rb'(\[|":)\s*"')
_POLYGRAPHY_ARRAY = re.compile(rb'"(array|polygraphy_class)"\s*:')
_SPLIT = re.compile(r"\b(train|validation|test)\b")
_ZIP_MAGIC = b"PK\x03\x04"
_FORMATS = (
    "Give .npz, .npy, Polygraphy's .json, .txt, .jsonl, .csv, .parquet, images, .wav, .flac, .ogg, .mp3, "
    "or a folder of one of them."
)


def find_samples(path: Path, *, model_zoo: bool = False) -> tuple[Kind, list[Path]]:
    """Return the kind of samples that a file or a folder holds, and the files of that kind in sorted order.

    With `model_zoo`, any folders that hold inputs as the ONNX model zoo stores them are returned instead.
    """
    if path == STDIN:
        return Kind.TEXT, [path]
    kind, files = _sample_files_in(path, model_zoo) if path.is_dir() else (_kind_of(path), [path])
    if kind is Kind.POLYGRAPHY and _holds_text(files[0]):
        return Kind.TEXT, files
    return kind, _one_data_set(path, files) if kind is Kind.TEXT else files


def _holds_text(json_file: Path) -> bool:
    """Tell JSON that holds text from Polygraphy's, whose only strings are keys and the parts of its arrays."""
    head = read_head(json_file, "data file", _JSON_HEAD_BYTES).replace(b"\0", b"")
    return bool(_STRING_VALUE.search(head)) and not _POLYGRAPHY_ARRAY.search(head)


def _one_data_set(folder: Path, files: list[Path]) -> list[Path]:
    """Return a folder's text files, or else its Parquet shards, since the one is often a copy of the other."""
    shards = [file for file in files if file.suffix.lower() == ".parquet"]
    if 0 < len(shards) < len(files):
        _log.warning("Reading the text files in %s, and not its Parquet files, which need their own folder.", folder)
        return [file for file in files if file not in shards]
    splits = sorted({split for shard in shards for split in _SPLIT.findall(shard.relative_to(folder).as_posix())})
    if len(splits) > 1:
        _log.warning("%s holds the splits %s, and all are read. To read one, name its file.", folder, listing(splits))
    return files


def _kind_of(path: Path) -> Kind:
    head = read_head(path, "data file")
    suffix = path.suffix.lower()
    # A .npz file is a zip archive, but so is a PyTorch checkpoint.
    if head.startswith((NPY_MAGIC, _ZIP_MAGIC)) and suffix != ".pt":
        return Kind.ARRAYS
    for kind, suffixes in _SUFFIXES.items():
        if suffix in suffixes:
            return kind
    raise InputError(f"mgym does not read samples from a file like {path}.", _FORMATS)


def _sample_files_in(folder: Path, model_zoo: bool) -> tuple[Kind, list[Path]]:
    """Return the kind of samples that a folder and its subfolders hold, and the files of that kind."""
    found = files_under(folder)
    if model_zoo and (sets := sorted(file.parent for file in found if file.name == "input_0.pb")):
        return Kind.MODEL_ZOO, sets
    # A zip archive from macOS keeps each file's resource fork under __MACOSX.
    files = [file for file in found if "__MACOSX" not in file.relative_to(folder).parts]
    for kind, suffixes in _SUFFIXES.items():
        chosen = [file for file in files if file.suffix.lower() in suffixes]
        if not chosen:
            continue
        others = [file.name for file in files if file.suffix.lower() not in suffixes]
        if others:
            _log.info("Reading %d files of %s from %s, and not %s", len(chosen), kind, folder, listing(others))
        return kind, chosen
    raise InputError(f"The folder {folder} holds no samples.", _FORMATS)
