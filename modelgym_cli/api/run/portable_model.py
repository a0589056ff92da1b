"""Lays out all the files that a `Pipeline` would read, so that a machine with none of them can open the same one."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from modelgym_cli.api.pipeline.model import engine_processor, is_onnx_model
from modelgym_cli.api.pipeline.pipeline import Pipeline
from modelgym_cli.compat.python import Self
from modelgym_cli.data.processor import Processor
from modelgym_cli.data.processor_paths import processor_paths
from modelgym_cli.errors import InputError
from modelgym_cli.files.inputs import read_head
from modelgym_cli.formats.manifest import Manifest, manifest_path, read_manifest
from modelgym_cli.graph.source import Source
from modelgym_cli.settings.data import DataOptions
from modelgym_cli.settings.engine import EngineOptions
from modelgym_cli.trt.runtime.plan import check_is_plan

_MODEL = Path("model")
_PROCESSOR = Path("processor")
_PLUGINS = Path("plugins")


@dataclass(frozen=True, kw_only=True)
class PortableModel:
    """A model and the options of its `Pipeline`, with the place of each file in a folder on another machine."""

    path: Path
    """The engine or the ONNX file, on the driver."""
    options: Mapping[str, Any]
    files: Mapping[Path, Path]
    """Each file on the driver, by its place in that folder."""
    is_engine: bool
    gpu: str | None
    """The name of the GPU that an engine was built on, if its manifest has one."""

    @classmethod
    def of(cls, path: Path, options: Mapping[str, Any]) -> Self:
        """Find the files, and download a processor that is on the Hub. It needs no GPU."""
        loading = options.get("engine_options") or EngineOptions()
        if loading.device:
            raise InputError("--device names a GPU of this machine, and with --ray, Ray picks them.", "Drop --device.")
        if options.get("source"):
            raise InputError("source= cannot be used with ray=.", "Give the source's processor= and task= instead.")
        given = os.fspath(options["processor"]) if options.get("processor") else None
        manifest = None
        is_engine = not is_onnx_model(path)
        if is_engine:
            check_is_plan(path)
            manifest = read_manifest(path)
            own_files = [path, manifest_path(path)] if manifest else [path]
            own, used = _own_processor(path, manifest, given), engine_processor(path, manifest, given, needs_own=False)
        else:
            source = Source.open(path)
            own_files = list(source.files)
            own, used = source.processor(DataOptions()), source.processor(DataOptions(processor=given))
        files = {_place_of(file, path): file for file in own_files}
        files |= {_place_of(Path(own.places[0], name), path): file for name, file in processor_paths(own).items()}
        if given:
            files |= {_PROCESSOR / name: file for name, file in processor_paths(used).items()}
        if is_engine:
            files |= _plugins(loading)
            for plugin in loading.plugins:
                read_head(Path(plugin), "plugin library")
        gpu = manifest.gpu["name"] if manifest and manifest.gpu else None
        return cls(path=path, options=options, files=files, is_engine=is_engine, gpu=gpu)

    def open_in(self, folder: Path) -> Pipeline:
        """Load the model from a folder that holds the files."""
        options = dict(self.options)
        if options.get("processor"):
            # A folder that is missing would be taken for a Hub id.
            options["processor"] = folder / _PROCESSOR
            options["processor"].mkdir(exist_ok=True)
        if loading := options.get("engine_options"):
            options["engine_options"] = replace(loading, plugins=tuple(folder / place for place in _plugins(loading)))
        return Pipeline(folder / _MODEL / self.path.name, **options)

    def drivers_names(self, folder: Path) -> dict[str, str]:
        """Return the user's name for each path in such a folder, for messages. Longer paths come first."""
        names = {str(folder / place): str(file) for place, file in self.files.items()}
        names[str(folder / _PROCESSOR)] = str(self.options.get("processor"))
        names[str(folder / _MODEL)] = str(self.path.parent)
        return names


def _own_processor(engine: Path, manifest: Manifest | None, given: str | None) -> Processor:
    """Return the processor beside an engine. Where another is given, this one is only compared, and may be edited."""
    if given is None:
        return engine_processor(engine, manifest, None, needs_own=True)
    return Processor.locate(None, engine, manifest.processor.folder if manifest and manifest.processor else None)


def _place_of(file: Path, model: Path) -> Path:
    return _MODEL / file.absolute().relative_to(model.absolute().parent)


def _plugins(loading: EngineOptions) -> dict[Path, Path]:
    # Two libraries may have one name.
    return {_PLUGINS / str(index) / Path(plugin).name: Path(plugin) for index, plugin in enumerate(loading.plugins)}
