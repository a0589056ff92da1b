"""Reads folders whose layout gives the labels: a folder for each class, or a transcript for each recording."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from modelgym_cli.data.labelled.sets import Example
from modelgym_cli.data.labelled.text_files import numbered_lines, read_text
from modelgym_cli.errors import InputError

_TRANSCRIPTS = (
    "Put a .txt file of the same name beside each recording, or a metadata.csv with the columns file_name and "
    "transcription in the folder."
)


def by_class_folder(folder: Path, files: Sequence[Path]) -> Iterator[Example]:
    """Label each file with the name of the subfolder that it is in. A text file is one sample."""
    for file in files:
        parts = file.relative_to(folder).parts
        if len(parts) == 1:
            raise InputError(
                f"{file} has no label, since it is not in a class's folder.",
                f"Put it in {folder / 'CLASS'}, or add a metadata.csv with the columns file_name and label.",
            )
        yield Example(read_text(file) if file.suffix.lower() == ".txt" else file, parts[0], str(file))


def with_transcripts(recordings: Sequence[Path]) -> Iterator[Example]:
    """Label each recording with the .txt file of its name, or with its line of LibriSpeech's .trans.txt."""
    listed = {}
    for folder in {recording.parent for recording in recordings}:
        for file in folder.glob("*.trans.txt"):
            for _, line in numbered_lines(file):
                stem, _, transcript = " ".join(line.split()).partition(" ")
                listed[folder / stem] = transcript
    for recording in recordings:
        beside = [file for file in map(recording.with_suffix, (".txt", ".TXT")) if file.is_file()]
        if beside:
            yield Example(recording, read_text(beside[0]), str(recording))
        elif recording.with_suffix("") in listed:
            yield Example(recording, listed[recording.with_suffix("")], str(recording))
        else:
            raise InputError(f"{recording} has no transcript.", _TRANSCRIPTS)
