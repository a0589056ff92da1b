"""What this machine has, what it can do, and how to get the rest."""

import platform
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import Any

from modelgym_cli.errors import UnavailableError, install_command
from modelgym_cli.trt.cuda import Gpu, describe_gpu
from modelgym_cli.trt.sdk import load_sdk
from modelgym_cli.version import __version__

_PACKAGES = (
    *("numpy", "onnx", "onnx-ir", "onnxscript", "onnxruntime", "torch", "transformers", "tokenizers"),
    *("pillow", "cuda-bindings"),
)


@dataclass(frozen=True)
class Ability:
    name: str
    available: bool
    detail: str
    hint: str = ""


@dataclass(frozen=True)
class Diagnosis:
    versions: Mapping[str, str | None]
    sdk: Mapping[str, str] | None
    gpu: Gpu | None
    abilities: tuple[Ability, ...]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def diagnose(*, sdk: str | None = None, device: int = 0) -> Diagnosis:
    versions = {"mgym": __version__, "python": platform.python_version()}
    packages = {name: _installed_version(name) for name in _PACKAGES}
    gpu = found = None
    lacks_gpu = lacks_sdk = None
    try:
        gpu = describe_gpu(device)
    except UnavailableError as error:
        lacks_gpu = error
    try:
        found = load_sdk(sdk)
    except UnavailableError as error:
        lacks_sdk = error
    caveat = found.gpu_caveat(gpu) if found and gpu else None
    needs_gpu = found is not None and not found.builds_without_gpu
    abilities = (
        _from_packages("export", ("torch", "transformers"), "export", packages),
        _from_packages("read text and images", ("tokenizers", "pillow"), "data", packages),
        _from_packages("check graphs", ("onnxruntime",), "", packages),
        _unless("build engines", lacks_sdk or (lacks_gpu if needs_gpu else None), f"with {found}"),
        _unless("run engines", lacks_sdk or lacks_gpu, f"on the {gpu}", caveat or ""),
    )
    return Diagnosis({**versions, **packages}, found.to_json() if found else None, gpu, abilities)


def _installed_version(package: str) -> str | None:
    # ONNX Runtime's GPU build installs the same module under another name.
    for name in (package, f"{package}-gpu"):
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return None


def _from_packages(name: str, needed: tuple[str, ...], extra: str, found: Mapping[str, str | None]) -> Ability:
    if missing := [package for package in needed if not found[package]]:
        return Ability(name, False, f"Not installed: {', '.join(missing)}.", install_command(extra))
    return Ability(name, True, f"with {' and '.join(needed)}")


def _unless(name: str, obstacle: UnavailableError | None, detail: str, caveat: str = "") -> Ability:
    if obstacle:
        return Ability(name, False, obstacle.message, obstacle.hint)
    return Ability(name, True, detail, caveat)
