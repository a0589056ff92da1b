"""Loads plugin libraries that the user names. They are native code, so nothing else ever names one."""

import ctypes
from collections.abc import Iterable
from pathlib import Path

from modelgym_cli.errors import InputError, first_line
from modelgym_cli.files.inputs import StrPath, read_head
from modelgym_cli.trt.sdk import Sdk

_loaded: set[tuple[str, Path]] = set()


def load_plugins(sdk: Sdk, paths: Iterable[StrPath]) -> None:
    """Register the plugins of each library, once in the life of the process. An SDK that takes none loads none."""
    for path in map(Path, paths):
        read_head(path, "plugin library")
        key = (sdk.name, path.resolve())
        if sdk.takes_plugins and key not in _loaded:
            _load_library(sdk, path)
            _loaded.add(key)


def _load_library(sdk: Sdk, path: Path) -> None:
    absolute = str(path.resolve())
    hint = f"It must be a shared library built against {sdk}. ldd shows what it lacks."
    try:
        # Older plugins register themselves as they load.
        library = ctypes.CDLL(absolute, ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise InputError(f"Cannot load the plugin {path}: {first_line(error)}", hint) from error
    offers_creators = hasattr(library, "getCreators") or hasattr(library, "getPluginCreators")
    if offers_creators and not sdk.api.get_plugin_registry().load_library(absolute):
        raise InputError(f"{sdk} refuses the plugin {path}.", hint)
