"""What this machine has, what it can do, and how to get the rest."""

import platform
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import Any, TypeVar

from modelgym_cli.errors import UnavailableError, install_command
from modelgym_cli.trt.cuda import Gpu, describe_gpu
from modelgym_cli.trt.sdk import Sdk, load_sdk
from modelgym_cli.version import __version__

T = TypeVar("T")

_CORE_PACKAGES = ("numpy", "onnx", "onnx-ir", "onnxscript", "onnxruntime")
_EXPORT_PACKAGES = ("torch", "transformers")
_DATA_PACKAGES = ("tokenizers", "pillow", "soundfile", "soxr")
_PACKAGES = (*_CORE_PACKAGES, *_EXPORT_PACKAGES, *_DATA_PACKAGES, "cuda-bindings")


@dataclass(frozen=True)
class Ability:
    """One of mgym's jobs, and whether this machine can do it."""

    name: str
    """The job, such as 'build engines'."""
    available: bool
    """Whether it can be done."""
    detail: str
    """What it is done with, or why it cannot be."""
    hint: str = ""
    """How to get it, or a caveat if it is available."""


@dataclass(frozen=True)
class Diagnosis:
    """What `diagnose` finds."""

    versions: Mapping[str, str | None]
    """The version of mgym, Python and each package. It is None for one that is not installed."""
    sdk: Mapping[str, str] | None
    """The name and version of the SDK that would be used, if any."""
    gpu: Gpu | None
    """The GPU, if there is a usable one."""
    abilities: tuple[Ability, ...]
    """What the machine can and cannot do."""

    def to_json(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        return asdict(self)


def diagnose(*, sdk: str | None = None, device: int = 0) -> Diagnosis:
    """Report what is installed, and which of mgym's jobs this machine can do.

    Args:
        sdk: 'tensorrt', 'rtx' or 'auto'. None leaves the choice to MGYM_SDK.
        device: The index of the GPU.
    """
    versions: dict[str, str | None] = {"mgym": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        versions[package] = _installed_version(package)
    gpu = _found_or_error(lambda: describe_gpu(device))
    loaded = _found_or_error(lambda: load_sdk(sdk))
    return Diagnosis(
        versions=versions,
        sdk=loaded.to_json() if isinstance(loaded, Sdk) else None,
        gpu=gpu if isinstance(gpu, Gpu) else None,
        abilities=(
            _from_packages("export", _EXPORT_PACKAGES, "export", versions),
            _from_packages("read text and images", _DATA_PACKAGES, "data", versions),
            _from_packages("check graphs", ("onnxruntime",), "", versions),
            _building(loaded, gpu),
            _running(loaded, gpu),
        ),
    )


def _found_or_error(find: Callable[[], T]) -> T | UnavailableError:
    try:
        return find()
    except UnavailableError as error:
        return error


def _installed_version(package: str) -> str | None:
    # ONNX Runtime's GPU build installs the same module under another name.
    for name in (package, f"{package}-gpu"):
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return None


def _from_packages(name: str, needed: tuple[str, ...], extra: str, versions: Mapping[str, str | None]) -> Ability:
    """Return an ability that needs only these packages, which `extra` installs."""
    if missing := [package for package in needed if not versions[package]]:
        return Ability(name, False, f"Not installed: {', '.join(missing)}.", install_command(extra))
    *others, last = needed
    packages = f"{', '.join(others)} and {last}" if others else last
    return Ability(name, True, f"with {packages}")


def _building(sdk: Sdk | UnavailableError, gpu: Gpu | UnavailableError) -> Ability:
    name = "build engines"
    if isinstance(sdk, UnavailableError):
        return _unavailable(name, sdk)
    if isinstance(gpu, UnavailableError) and not sdk.builds_without_gpu:
        return _unavailable(name, gpu)
    return Ability(name, True, f"with {sdk}")


def _running(sdk: Sdk | UnavailableError, gpu: Gpu | UnavailableError) -> Ability:
    name = "run engines"
    if isinstance(sdk, UnavailableError):
        return _unavailable(name, sdk)
    if isinstance(gpu, UnavailableError):
        return _unavailable(name, gpu)
    return Ability(name, True, f"on the {gpu}", sdk.gpu_caveat(gpu) or "")


def _unavailable(name: str, reason: UnavailableError) -> Ability:
    return Ability(name, False, reason.message, reason.hint)
