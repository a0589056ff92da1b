"""What this machine has, what it can do, and how to get the rest."""

import platform
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from typing import Any, TypeVar

from modelgym_cli.errors import UnavailableError, install_command
from modelgym_cli.trt.cuda import Gpu, describe_gpu
from modelgym_cli.trt.host import Host, read_host
from modelgym_cli.trt.sdk import Sdk, load_sdk, sdk_choice
from modelgym_cli.version import __version__

T = TypeVar("T")

_CORE_PACKAGES = ("numpy", "onnx", "onnx-ir", "onnxscript", "onnxruntime")
_EXPORT_PACKAGES = ("torch", "transformers")
_DATA_PACKAGES = ("tokenizers", "pillow")
_AUDIO_PACKAGES = ("soundfile", "soxr")
_PACKAGES = (*_CORE_PACKAGES, *_EXPORT_PACKAGES, *_DATA_PACKAGES, *_AUDIO_PACKAGES, "cuda-bindings")
# PyPI's PyTorch is built for CUDA 13, and would bring cuda-bindings 13 with it.
_TORCH_FOR_CUDA_12 = "--extra-index-url https://download.pytorch.org/whl/cpu"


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
    cuda_driver: str | None = None
    """The newest CUDA version that the driver supports, such as '12.8', if there is a driver."""
    is_jetson: bool = False
    """Whether the machine is a Jetson."""
    install: str | None = None
    """The shell command that installs what engines need here. It is None if pip has nothing to add."""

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
    host = read_host()
    name = loaded.name if isinstance(loaded, Sdk) else sdk_choice(sdk)
    if name == "auto":
        name = host.likely_sdk()
    too_new = host.sdk_mismatch(name)
    caveat = host.bindings_caveat()
    if isinstance(loaded, Sdk) and isinstance(gpu, Gpu) and not loaded.supports(gpu):
        name = "tensorrt"
    is_complete = isinstance(loaded, Sdk) and loaded.name == name and versions["cuda-bindings"]
    return Diagnosis(
        versions=versions,
        sdk=loaded.to_json() if isinstance(loaded, Sdk) else None,
        gpu=gpu if isinstance(gpu, Gpu) else None,
        abilities=(
            _from_packages("export", _EXPORT_PACKAGES, _export_command(host), versions),
            _reading(versions),
            _from_packages("check graphs", ("onnxruntime",), install_command(""), versions),
            _building(loaded, too_new or gpu),
            _running(loaded, too_new or gpu, caveat),
        ),
        cuda_driver=host.cuda_text or (gpu.cuda_driver if isinstance(gpu, Gpu) else None),
        is_jetson=host.is_jetson,
        install=None if is_complete and not (too_new or caveat) else host.install_command(name),
    )


def _export_command(host: Host) -> str:
    command = install_command("export")
    return f"{command} {_TORCH_FOR_CUDA_12}" if host.cuda and host.cuda[0] < 13 else command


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


def _from_packages(name: str, needed: tuple[str, ...], command: str, versions: Mapping[str, str | None]) -> Ability:
    """Return an ability that needs only these packages, which `command` installs."""
    if missing := [package for package in needed if not versions[package]]:
        return Ability(name, False, f"Not installed: {', '.join(missing)}.", command)
    *others, last = needed
    packages = f"{', '.join(others)} and {last}" if others else last
    return Ability(name, True, f"with {packages}")


def _reading(versions: Mapping[str, str | None]) -> Ability:
    """Return whether text and images can be read. Audio's packages come in the same extra, and are only a caveat."""
    command = install_command("data")
    ability = _from_packages("read text and images", _DATA_PACKAGES, command, versions)
    missing = [package for package in _AUDIO_PACKAGES if not versions[package]]
    if ability.available and missing:
        return replace(ability, hint=f"Audio needs {' and '.join(missing)} too: {command}")
    return ability


def _building(sdk: Sdk | UnavailableError, gpu: Gpu | UnavailableError) -> Ability:
    name = "build engines"
    if isinstance(sdk, UnavailableError):
        return _unavailable(name, sdk)
    if isinstance(gpu, UnavailableError) and not sdk.builds_without_gpu:
        return _unavailable(name, gpu)
    return Ability(name, True, f"with {sdk}")


def _running(sdk: Sdk | UnavailableError, gpu: Gpu | UnavailableError, caveat: str | None) -> Ability:
    name = "run engines"
    if isinstance(sdk, UnavailableError):
        return _unavailable(name, sdk)
    if isinstance(gpu, UnavailableError):
        return _unavailable(name, gpu)
    return Ability(name, True, f"on the {gpu}", sdk.gpu_caveat(gpu) or caveat or "")


def _unavailable(name: str, reason: UnavailableError) -> Ability:
    return Ability(name, False, reason.message, reason.hint)
