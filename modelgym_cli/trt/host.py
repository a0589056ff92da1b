"""The machine's driver and platform, and which of mgym's extras fits them. None of this needs a package of NVIDIA's."""

import ctypes
import importlib.util
import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from modelgym_cli.errors import UnavailableError, install_command

_JETSON_FILE = Path("/etc/nv_tegra_release")
_SYSTEM_EXTRA = "system-tensorrt"
_OLDEST_DRIVERS = {12: 535, 13: 580}
"""The driver that NVIDIA asks for with each major version of CUDA."""
_WHEEL = re.compile(r"tensorrt(-rtx)?(-cu1\d(-libs|-bindings)?)?|cuda-bindings")
_WHEEL_PREFIXES = {"tensorrt": "tensorrt", "rtx": "tensorrt-rtx"}
_JETPACK_HINT = (
    "A Jetson uses JetPack's own: run `sudo apt install python3-libnvinfer`, "
    "and make the environment with `python3 -m venv --system-site-packages`."
)


@dataclass(frozen=True, kw_only=True)
class Host:
    """What decides which of NVIDIA's packages work here. `sdk` is 'tensorrt' or 'rtx' throughout."""

    cuda: tuple[int, int] | None
    """The newest CUDA version that the driver supports, or None if there is no driver."""
    is_jetson: bool
    has_tensorrt: bool
    """Whether Python finds the `tensorrt` module, whatever installed it."""
    wheels: Mapping[str, str]
    """The versions of NVIDIA's installed distributions, by name."""

    @property
    def cuda_text(self) -> str | None:
        """`cuda` as it is written, such as '12.8'."""
        return None if self.cuda is None else f"{self.cuda[0]}.{self.cuda[1]}"

    @property
    def uses_system_tensorrt(self) -> bool:
        """Whether TensorRT comes with the machine or the container, and not from pip."""
        return self.is_jetson or (self.has_tensorrt and self.cuda_of_wheels("tensorrt") is None)

    def cuda_of_wheels(self, sdk: str) -> int | None:
        """Return the major version of CUDA that the SDK's libraries need, if pip installed them."""
        installed = [major for major in _OLDEST_DRIVERS if f"{_WHEEL_PREFIXES[sdk]}-cu{major}-libs" in self.wheels]
        return max(installed, default=None)

    def extra(self, sdk: str) -> str:
        """Return the extra that gives this machine the SDK."""
        if sdk == "tensorrt" and self.uses_system_tensorrt:
            return _SYSTEM_EXTRA
        if self.cuda is None:
            return sdk
        # A newer driver runs older wheels, so those that are installed stay.
        major = min(self.cuda[0], self.cuda_of_wheels(sdk) or max(_OLDEST_DRIVERS))
        return f"{sdk}-cu{max(major, min(_OLDEST_DRIVERS))}"

    def install_command(self, sdk: str) -> str:
        """Return the one shell command that gives this machine the SDK."""
        command = install_command(self.extra(sdk))
        if not self._has_newer_wheels(sdk):
            return command
        # The wheels for CUDA 12 and 13 write the same files, so pip cannot put one in the place of the other.
        of_the_sdk = re.compile(rf"{_WHEEL_PREFIXES[sdk]}(-cu.*)?")
        return f"pip uninstall -y {' '.join(sorted(filter(of_the_sdk.fullmatch, self.wheels)))} && {command}"

    def install_hint(self, sdk: str) -> str:
        """Return the command for the SDK, after any step that pip cannot take."""
        command = self.install_command(sdk)
        needs_jetpack = sdk == "tensorrt" and self.is_jetson and not self.has_tensorrt
        return f"{_JETPACK_HINT} Then: {command}" if needs_jetpack else command

    def upgrade_hint(self, sdk: str) -> str:
        """Return how to get a newer release of the SDK."""
        if self.extra(sdk) != _SYSTEM_EXTRA:
            return self.install_command(sdk)
        return "Upgrade to JetPack 6.1 or later." if self.is_jetson else "Upgrade the system's TensorRT, or the image."

    def sdk_mismatch(self, sdk: str) -> UnavailableError | None:
        """Return an error if the driver is too old for the SDK as it is installed."""
        if self.cuda is None:
            return None
        driver = f"the driver supports CUDA {self.cuda_text}"
        if self.cuda[0] < min(_OLDEST_DRIVERS):
            upgrade = "JetPack 6" if self.is_jetson else f"driver {_OLDEST_DRIVERS[12]}"
            return UnavailableError(f"mgym needs CUDA 12, and {driver}.", f"Upgrade to {upgrade} or later.")
        if self._has_newer_wheels(sdk):
            needed = self.cuda_of_wheels(sdk) or 0
            return UnavailableError(
                f"The installed wheels are for CUDA {needed}, which needs driver {_OLDEST_DRIVERS[needed]}, "
                f"and {driver}.",
                self.install_command(sdk),
            )
        return None

    def bindings_caveat(self) -> str | None:
        """Return a warning if cuda-bindings is for a newer CUDA than the driver, which NVIDIA does not support."""
        version = self.wheels.get("cuda-bindings", "0")
        if self.cuda is None or int(version.partition(".")[0]) <= self.cuda[0]:
            return None
        return f"cuda-bindings {version} is newer than the driver, which supports CUDA {self.cuda_text}."

    def likely_sdk(self) -> str:
        """Return the SDK that is installed, else the one that suits the machine."""
        if self.is_jetson or self.has_tensorrt:
            return "tensorrt"
        return "rtx" if self.cuda is None or self.cuda_of_wheels("rtx") else "tensorrt"

    def _has_newer_wheels(self, sdk: str) -> bool:
        return self.cuda is not None and self.cuda[0] < (self.cuda_of_wheels(sdk) or 0)


def read_host() -> Host:
    """Read the driver, the platform and the installed wheels."""
    names = {re.sub(r"[_.]", "-", each.name or "").lower() for each in metadata.distributions()}
    return Host(
        cuda=_driver_cuda(),
        # pip's TensorRT refuses by the kernel's name. A custom kernel may have another, but keeps the file.
        is_jetson="tegra" in platform.release() or _JETSON_FILE.exists(),
        has_tensorrt=importlib.util.find_spec("tensorrt") is not None,
        wheels={name: metadata.version(name) for name in filter(_WHEEL.fullmatch, names)},
    )


def _driver_cuda() -> tuple[int, int] | None:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    # The toolkit's stub of the library loads too, and answers with an error.
    if library.cuDriverGetVersion(ctypes.byref(version)) or not version.value:
        return None
    return version.value // 1000, version.value % 1000 // 10
