"""Which TensorRT is installed, and what it can do, as data. No other module tests a version."""

import importlib
import importlib.util
import os
import re
from dataclasses import dataclass
from typing import Any

from modelgym_cli.errors import (
    InputError,
    MissingDependencyError,
    UnavailableError,
    choices_hint,
    first_line,
    install_command,
)
from modelgym_cli.formats.rewrite_report import SdkCapabilities
from modelgym_cli.trt.cuda import Gpu, find_gpu

SDK_MODULES = {"tensorrt": "tensorrt", "rtx": "tensorrt_rtx"}
_TITLES = {"tensorrt": "TensorRT", "rtx": "TensorRT-RTX"}
_OLDEST = {"tensorrt": (10, 3), "rtx": (1, 4)}
# The compute capabilities in NVIDIA's support matrix for RTX.
_RTX_GPUS = frozenset({75, 80, 86, 89, 120, 121})
# Values that some release has, so that asking this one for them is no typing mistake.
NAMES_IN_OTHER_RELEASES = (
    "CUBLAS",
    "CUBLAS_LT",
    "CUDNN",
    "SAME_COMPUTE_CAPABILITY",
    "PROFILE_SHARING_0806",
    "RUNTIME_ACTIVATION_RESIZE_10_10",
    "MULTIDEVICE_RUNTIME_10_16",
    "70",
    "87",
    "90",
    "100",
)


@dataclass(frozen=True)
class Sdk:
    name: str
    """'tensorrt' or 'rtx'."""
    version: str
    api: Any
    """NVIDIA's module."""

    def __str__(self) -> str:
        return f"{_TITLES[self.name]} {self.version}"

    def to_json(self) -> dict[str, str]:
        return {"name": self.name, "version": self.version}

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(int(part) for part in re.findall(r"\d+", self.version)[:2])

    @property
    def version_number(self) -> int:
        """As in a calibration cache's header: 100300 for 10.3.0."""
        major, minor, patch = map(int, [*re.findall(r"\d+", self.version), "0"][:3])
        return major * 10000 + minor * 100 + patch

    @property
    def has_weak_typing(self) -> bool:
        return "FP16" in self.members("BuilderFlag")

    @property
    def has_lean_runtime(self) -> bool:
        return self.name != "rtx"

    @property
    def unsupported_settings(self) -> dict[str, str]:
        """The builder settings that it cannot follow, each with the alternative."""
        lacking = {}
        if not self.has_weak_typing:
            lacking["weakly_typed"] = "Only TensorRT 10 has it. Drop the flag: --precision works without it."
        if not self.members("TilingOptimizationLevel"):
            lacking["tiling_optimization_level"] = "Drop the flag, or upgrade TensorRT."
        if self.name == "rtx":
            lacking["hardware_compatibility_level"] = (
                "Its engines run on Ampere and later by default. --compute-capability 86,89 names the targets."
            )
        else:
            lacking["compute_capability"] = "It builds for this GPU. For others, use --hardware-compatibility-level."
        return lacking

    @property
    def ignored_settings(self) -> dict[str, str]:
        """The builder settings that cannot change its engines, each with the reason."""
        return {"timing_cache": f"{self} times no kernels when it builds"} if self.name == "rtx" else {}

    @property
    def builds_without_gpu(self) -> bool:
        return self.name == "rtx"

    @property
    def times_kernels(self) -> bool:
        """As it builds, so that two builds on one GPU would disturb each other."""
        return self.name != "rtx"

    @property
    def compiles_at_load(self) -> bool:
        """RTX makes its kernels when a context is created, and takes a runtime config for that."""
        return self.name == "rtx"

    @property
    def unbuildable_operators(self) -> frozenset[str]:
        """The parser claims these, and the builder then fails on them."""
        return frozenset({"NonMaxSuppression", "NonZero"} if self.name == "rtx" else ())

    @property
    def capabilities(self) -> SdkCapabilities:
        """On an H100, RTX 1.4 and 1.6 give inf for fp16 per-channel scales and garbage for FP8 Conv.

        They cannot build INT8 Conv. 1.7 can, and is not known to have mended the other two. None builds a
        bf16 ConvTranspose.
        """
        if self.name != "rtx":
            return SdkCapabilities()
        return SdkCapabilities(
            int8_conv=self.release >= (1, 7), fp8_conv=False, per_channel_matmul=False, bf16_conv_transpose=False
        )

    def quantization_caveat(self, gpu: Gpu | None) -> str | None:
        if self.name != "rtx" or (gpu and gpu.compute_capability in _RTX_GPUS):
            return None
        return (
            "On an H100, TensorRT-RTX 1.6 runs INT8 and FP8 transformers slower than fp16 ones, so there they "
            "only make the engine smaller. Compare both with mgym bench."
        )

    def fp32_convolution_caveat(self, gpu: Gpu | None) -> str | None:
        if gpu is None or not self.gpu_caveat(gpu):
            return None
        return "On an H100, TensorRT-RTX 1.6 gives an fp32 ResNet-50 wrong results on many runs. Run mgym verify."

    def members(self, enum: str) -> dict[str, Any]:
        """An enum's members by name, since their values move between versions. Empty if it is absent."""
        return dict(getattr(getattr(self.api, enum, None), "__members__", {}))

    def gpu_caveat(self, gpu: Gpu) -> str | None:
        if self.name != "rtx" or gpu.compute_capability in _RTX_GPUS:
            return None
        outcome = "refuses" if self.release >= (1, 7) else "is not supported by NVIDIA on"
        return f"{self} {outcome} the {gpu}. Use the full SDK there: {install_command('tensorrt')}"


def sdk_choice(choice: str | None) -> str:
    """The caller's choice, else MGYM_SDK, else 'auto'."""
    name = (choice or os.environ.get("MGYM_SDK") or "auto").lower()
    if name not in ("auto", *SDK_MODULES):
        raise InputError(f"'{name}' is not an SDK.", choices_hint(name, ["auto", *SDK_MODULES], "SDKs"))
    return name


def load_sdk(choice: str | None = None, *, prefer: str | None = None) -> Sdk:
    """'auto' takes `prefer`, then TensorRT, then RTX. With no GPU it starts with RTX, which needs none."""
    name = sdk_choice(choice)
    order = list(SDK_MODULES) if name == "auto" else [name]
    installed = [each for each in order if importlib.util.find_spec(SDK_MODULES[each])]
    if len(installed) > 1:
        first = prefer or ("tensorrt" if find_gpu() else "rtx")
        installed.sort(key=lambda each: each != first)
    failures = []
    for each in installed:
        try:
            return _import_sdk(each)
        except UnavailableError as error:
            failures.append(error)
    if failures:
        raise failures[0]
    commands = {
        "tensorrt": f"{install_command('tensorrt')} (any NVIDIA GPU)",
        "rtx": f"{install_command('rtx')} (RTX GPUs, or building with no GPU)",
    }
    raise MissingDependencyError(
        f"{_TITLES[order[0]]} is not installed.",
        "In mgym's checkout: " + " or ".join(commands[each] for each in order),
    )


def _import_sdk(name: str) -> Sdk:
    try:
        api = importlib.import_module(SDK_MODULES[name])
        sdk = Sdk(name, api.__version__, api)
    except (ImportError, OSError, AttributeError) as error:
        raise MissingDependencyError(
            f"{_TITLES[name]} is installed but does not load: {first_line(error)}",
            f"Install it again. In mgym's checkout: {install_command(name)}",
        ) from error
    if sdk.release < _OLDEST[name]:
        oldest = ".".join(map(str, _OLDEST[name]))
        raise UnavailableError(f"{sdk} is too old.", f"mgym needs {oldest} or later: {install_command(name)} -U")
    return sdk
