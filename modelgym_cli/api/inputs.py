"""Lists the files that a command reads through each kind of argument, so that they can be sent to another machine."""

import glob
from pathlib import Path

from modelgym_cli.api.identity import MADE_FROM_A_MODEL, is_factory, onnx_files
from modelgym_cli.data.labelled.reading import files_named_by
from modelgym_cli.data.processor import Processor
from modelgym_cli.data.processor_paths import processor_paths
from modelgym_cli.files.folders import files_under


def of_onnx(name: str) -> list[Path]:
    """Return an ONNX file with its weights and its processor."""
    return onnx_files(Path(name))


def of_engine(name: str) -> list[Path]:
    """Return an engine with its manifest and its processor."""
    engine = Path(name)
    return [file for path in sorted(engine.parent.glob(f"{glob.escape(engine.name)}*")) for file in files_under(path)]


def of_path(name: str) -> list[Path]:
    """Return a file, or all that a folder holds. A path that does not exist is left for the command to refuse."""
    return [file for file in files_under(Path(name)) if file.is_file()]


def of_labelled(name: str, column: str | None) -> list[Path]:
    """Return labelled data with the files that it names. `column` is that flag's value."""
    files = of_path(name)
    return [*files, *(named for file in files for named in files_named_by(file, column))]


def of_processor(name: str) -> list[Path]:
    """Return the files of a local tokenizer or processor, without the weights of a checkpoint that holds it."""
    if not Path(name).exists():
        return []
    own = [Path(name)] if Path(name).is_file() else []
    return [*own, *processor_paths(Processor.locate(name, None, None)).values()]


def of_model(name: str) -> list[Path]:
    """Return the files of anything that `export` takes. A Hub id has none.

    What a factory reads is not known. It gets the files beside it, and the folders there that hold Python modules.
    """
    if is_factory(name):
        folder = Path(name.rpartition(":")[0]).parent
        beside = [path for path in sorted(folder.glob("[!.]*")) if not path.is_dir() or any(path.glob("*.py"))]
        files = [file for path in beside for file in of_path(str(path)) if file.suffix != ".pyc"]
    else:
        folder, files = Path(name), of_path(name)
    return [file for file in files if not MADE_FROM_A_MODEL.search(str(file.relative_to(folder)))]


def of_metric(name: str) -> list[Path]:
    """Return the files of a metric in a Python file, as for a factory. A built-in one has none."""
    return of_model(name) if is_factory(name) else []
