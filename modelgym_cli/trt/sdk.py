"""Which TensorRT is installed, and what it can do, as data. No other module tests a version."""

import importlib
import importlib.util
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from modelgym_cli.errors import (
    InputError,
    MissingDependencyError,
    UnavailableError,
    choices_hint,
    first_line,
)
from modelgym_cli.formats.rewrite_report import SdkCapabilities
from modelgym_cli.trt.cuda import Gpu, find_gpu
from modelgym_cli.trt.host import read_host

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
# The repair rules that every SDK needs, and those that only RTX does.
_REPAIRS = (
    # ONNX Runtime's own operators
    "fused-conv",
    "fused-gemm",
    "embed-layer-norm",
    "skip-layer-norm",
    "fused-gelu",
    "fused-attention",
    "fused-matmul",
    # Quantized files and uint8
    "integer-operators",
    "qdq-pairs",
    "float-activations",
    "block-weights",
    "uint8-resize",
    "uint8-operators",
    "uint8-casts",
    # Forms that depend on the data and need not
    "decided-if",
    "short-loops",
    "sequences",
    "constant-compress",
    "partial-sort",
    # Operators that TensorRT lacks
    "scatter-nd-reduction",
    "dft",
    "col2im",
    "antialiased-resize",
    "attention-forms",
    "onnx-definition",
    "constant-folding",
)
_RTX_REPAIRS: tuple[str, ...] = (
    "masked-assignment",
    "constant-non-zero",
    "scatter-elements-reduction",
    "recurrent-in-branch",
)
# NVIDIA's operator table lists most of these as supported. But the ONNX parser, which all the SDKs share, refuses the
# type, or expands the operator with fp32 constants that a strongly typed network rejects.
_FP32_ONLY = ("Celu", "MeanVarianceNormalization", *(f"{op} with sequence_lens" for op in ("GRU", "LSTM", "RNN")))
_NO_BF16 = ("DeformConv", "GRU", "GlobalLpPool", "HardSwish", "LpNormalization", "LpPool", "Mish")
# What is assumed where no SDK is asked: the layers that NVIDIA documents, after the repairs that every SDK needs.
ANY_SDK = SdkCapabilities(repairs=_REPAIRS)
_UNDOCUMENTED_WEIGHTS_ONLY = (
    "NVIDIA documents weight-only quantization for INT4 alone, so TensorRT may turn these 8-bit weights back into "
    "floats as it builds. Compare the engine's size with an fp16 one's."
)
_WRONG_FP32_CONVOLUTIONS = (
    "On an H100, TensorRT-RTX 1.6 gives an fp32 ResNet-50 wrong results on many runs. Run mgym verify."
)


@dataclass(frozen=True)
class Sdk:
    """An imported TensorRT or TensorRT-RTX."""

    name: str
    """'tensorrt' or 'rtx'."""
    version: str
    api: Any
    """NVIDIA's Python module."""

    def __str__(self) -> str:
        return f"{_TITLES[self.name]} {self.version}"

    def to_json(self) -> dict[str, str]:
        """Return the name and the version, as a manifest records them."""
        return {"name": self.name, "version": self.version}

    @property
    def release(self) -> tuple[int, ...]:
        """The major and minor version."""
        return tuple(int(part) for part in re.findall(r"\d+", self.version)[:2])

    @property
    def version_number(self) -> int:
        """The version as a calibration cache's header gives it: 100300 for 10.3.0."""
        major, minor, patch = map(int, [*re.findall(r"\d+", self.version), "0"][:3])
        return major * 10000 + minor * 100 + patch

    @property
    def has_weak_typing(self) -> bool:
        """Whether builder flags can set the precision, which ended with TensorRT 10."""
        return "FP16" in self.members("BuilderFlag")

    @property
    def has_lean_runtime(self) -> bool:
        """Whether it has a runtime for a version-compatible engine to embed."""
        return self.name != "rtx"

    @property
    def unsupported_settings(self) -> dict[str, str]:
        """The builder settings that it cannot follow, each with the alternative."""
        unsupported = {}
        if not self.has_weak_typing:
            unsupported["weakly_typed"] = "Only TensorRT 10 has it. Drop the flag: --precision works without it."
        if not self.members("TilingOptimizationLevel"):
            unsupported["tiling_optimization_level"] = "Drop the flag, or upgrade TensorRT."
        if self.name == "rtx":
            unsupported["hardware_compatibility_level"] = (
                "Its engines run on Ampere and later by default. --compute-capability 86,89 names the targets."
            )
        else:
            unsupported["compute_capability"] = (
                "It builds for this GPU. For others, use --hardware-compatibility-level."
            )
        return unsupported

    @property
    def ignored_settings(self) -> dict[str, str]:
        """The builder settings that cannot change its engines, each with the reason."""
        ignored = {}
        if not self.times_kernels:
            ignored["timing_cache"] = f"{self} times no kernels when it builds"
        if not self.takes_plugins:
            ignored["plugin"] = f"{self} takes no plugins"
        return ignored

    @property
    def takes_plugins(self) -> bool:
        """Whether plugins can supply operators. RTX 1.6 refuses a plugin's node, and 1.7's parser aborts on one."""
        return self.name != "rtx"

    @property
    def builds_without_gpu(self) -> bool:
        """Whether it can build on a machine with no GPU."""
        return self.name == "rtx"

    @property
    def times_kernels(self) -> bool:
        """Whether it times kernels as it builds, so that two builds on one GPU would disturb each other."""
        return self.name != "rtx"

    @property
    def compiles_at_load(self) -> bool:
        """Whether it compiles its kernels when a context is created, and takes a runtime config for that."""
        return self.name == "rtx"

    @property
    def unbuildable_operators(self) -> frozenset[str]:
        """The operators that the parser accepts and the builder then fails on."""
        return frozenset({"NonMaxSuppression", "NonZero"} if self.name == "rtx" else ())

    @property
    def capabilities(self) -> SdkCapabilities:
        """The quantized and 16-bit layers that it builds correctly.

        On an H100, RTX 1.4 and 1.6 give inf for fp16 per-channel scales and garbage for FP8 Conv, and cannot build
        INT8 Conv. 1.7 can, and is not known to have fixed the other two. No SDK builds a bf16 ConvTranspose.
        The fitted GELU has been timed only on RTX.
        """
        shared = replace(ANY_SDK, bf16_conv_transpose=False, no_fp16=_FP32_ONLY, no_bf16=(*_FP32_ONLY, *_NO_BF16))
        # RTX 1.5 mended this. The source of TensorRT 10.1's parser has the fault, and no later one is known to lack it.
        if self.name != "rtx" or self.release < (1, 5):
            shared = replace(shared, repairs=(*shared.repairs, "scaled-gemm"))
        if self.name != "rtx":
            return shared
        return replace(
            shared,
            int8_conv=self.release >= (1, 7),
            fp8_conv=False,
            per_channel_matmul=False,
            cast_into_recurrent=False,
            fp32_attention=False,
            fitted_gelu=True,
            repairs=(*shared.repairs, *_RTX_REPAIRS),
        )

    def members(self, enum: str) -> dict[str, Any]:
        """Return an enum's members by name, since their values move between releases. An absent enum has none."""
        if not hasattr(self.api, enum):
            return {}
        return dict(getattr(self.api, enum).__members__)

    def supports(self, gpu: Gpu | None) -> bool:
        """Return whether NVIDIA supports this SDK on the GPU. RTX is not assumed to support an unknown one."""
        if self.name != "rtx":
            return True
        return gpu is not None and gpu.compute_capability in _RTX_GPUS

    def gpu_caveat(self, gpu: Gpu) -> str | None:
        """Return a warning if the GPU is unsupported."""
        if self.supports(gpu):
            return None
        outcome = "refuses" if self.release >= (1, 7) else "is not supported by NVIDIA on"
        return f"{self} {outcome} the {gpu}. Use the full SDK there: {read_host().install_hint('tensorrt')}"

    def quantized_attention_caveat(self, gpu: Gpu | None) -> str | None:
        """Return a warning for a quantized transformer, if the GPU is known to be unsupported."""
        if gpu is None or self.supports(gpu):
            return None
        return (
            f"NVIDIA does not list the {gpu.name} for {self}. On such a GPU an INT8 or FP8 transformer can be "
            "slower than an fp16 one. Compare both with mgym bench."
        )

    @property
    def weights_only_caveat(self) -> str | None:
        """A warning for `--weights-only`, unless this SDK has been seen to keep such weights in 8 bits."""
        return None if self.name == "rtx" else _UNDOCUMENTED_WEIGHTS_ONLY

    def fp32_convolution_caveat(self, gpu: Gpu | None) -> str | None:
        """Return a warning for an fp32 build with convolutions, if the GPU is known to be unsupported."""
        return None if gpu is None or self.supports(gpu) else _WRONG_FP32_CONVOLUTIONS


def sdk_choice(choice: str | None) -> str:
    """Return the caller's choice of SDK, else MGYM_SDK's, else 'auto'."""
    name = (choice or os.environ.get("MGYM_SDK") or "auto").lower()
    allowed = ["auto", *SDK_MODULES]
    if name not in allowed:
        raise InputError(f"'{name}' is not an SDK.", choices_hint(name, allowed, "SDKs"))
    return name


def sdk_stamp(choice: str | None) -> list[str]:
    """Return texts that change with the release of each SDK that `load_sdk` could pick, without importing any.

    A wheel's version is in the name of its metadata folder, and a system package's is in its `__init__.py`.
    """
    name = sdk_choice(choice)
    stamp = []
    for sdk, module in SDK_MODULES.items():
        spec = importlib.util.find_spec(module) if name in (sdk, "auto") else None
        if spec and spec.origin:
            origin = Path(spec.origin)
            wheels = sorted(folder.name for folder in origin.parents[1].glob(f"{module}*-info"))
            stamp += [sdk, origin.read_text(errors="replace"), *wheels]
    return stamp


def load_sdk(choice: str | None = None, *, prefer: str | None = None) -> Sdk:
    """Import the chosen SDK.

    'auto' tries `prefer` first. Without that it starts with TensorRT, or with RTX where there is no GPU, since RTX
    builds without one.
    """
    choice = sdk_choice(choice)
    candidates = list(SDK_MODULES) if choice == "auto" else [choice]
    installed = [name for name in candidates if importlib.util.find_spec(SDK_MODULES[name])]
    if not installed:
        raise _not_installed(candidates)
    if len(installed) > 1:
        first = prefer or ("tensorrt" if find_gpu() else "rtx")
        installed.sort(key=lambda name: name != first)
    failures = []
    for name in installed:
        try:
            return _import_sdk(name)
        except UnavailableError as error:
            failures.append(error)
    raise failures[0]


def _not_installed(candidates: list[str]) -> MissingDependencyError:
    host = read_host()
    name = candidates[0] if len(candidates) == 1 else host.likely_sdk()
    return MissingDependencyError(f"{_TITLES[candidates[0]]} is not installed.", host.install_hint(name))


def _import_sdk(name: str) -> Sdk:
    try:
        api = importlib.import_module(SDK_MODULES[name])
        sdk = Sdk(name, api.__version__, api)
    except (ImportError, OSError, AttributeError) as error:
        raise MissingDependencyError(
            f"{_TITLES[name]} is installed but does not load: {first_line(error)}",
            f"Install it again: {read_host().install_hint(name)}",
        ) from error
    if sdk.release < _OLDEST[name]:
        oldest = ".".join(map(str, _OLDEST[name]))
        raise UnavailableError(f"{sdk} is too old. mgym needs {oldest} or later.", read_host().upgrade_hint(name))
    return sdk
