"""Loads plugin libraries that the user names. They are native code, so nothing else ever names one."""

import ctypes
from collections.abc import Iterable
from pathlib import Path

from modelgym_cli.errors import InputError, first_line
from modelgym_cli.files.inputs import StrPath, read_head
from modelgym_cli.trt.sdk import Sdk

_loaded: set[tuple[str, Path]] = set()


def load_plugins(sdk: Sdk, paths: Iterable[StrPath]) -> None:
    for given in paths:
        read_head(Path(given), "plugin library")
        path = Path(given).resolve()
        if (sdk.name, path) in _loaded:
            continue
        hint = f"It must be a shared library built against {sdk}. ldd shows what it lacks."
        try:
            # Older plugins register themselves as they load.
            library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise InputError(f"Cannot load the plugin {given}: {first_line(error)}", hint) from error
        offers_creators = any(hasattr(library, symbol) for symbol in ("getCreators", "getPluginCreators"))
        if offers_creators and not sdk.api.get_plugin_registry().load_library(str(path)):
            raise InputError(f"{sdk} refuses the plugin {given}.", hint)
        _loaded.add((sdk.name, path))
