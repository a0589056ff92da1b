"""Applies builder settings. Each is read back, refused, or reported as having no effect.

TensorRT's setters log a refusal instead of raising, so reading back is the only way to know.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from modelgym_cli.errors import InputError, MgymError, UnavailableError, choices_hint, listing
from modelgym_cli.settings.builder import BuilderSettings, flag_name
from modelgym_cli.trt.log import Transcript
from modelgym_cli.trt.sdk import NAMES_IN_OTHER_RELEASES, Sdk

_NUMBERS = ("builder_optimization_level", "max_aux_streams")
_SWITCHES = ("sparse_weights", "direct_io", "version_compatible", "exclude_lean_runtime")
_CHOICES = {
    "tiling_optimization_level": "TilingOptimizationLevel",
    "profiling_verbosity": "ProfilingVerbosity",
    "hardware_compatibility_level": "HardwareCompatibilityLevel",
}
# Without it the engine does not tell `inspect` its layers' types. It costs no speed.
_DEFAULT_CHOICES = {"profiling_verbosity": "detailed"}


class Configuration:
    def __init__(self, sdk: Sdk, config: Any, log: Transcript) -> None:
        self._sdk, self._config, self._log = sdk, config, log
        self.effective: dict[str, Any] = {}
        """What the SDK says that it will use."""
        self.no_effect: dict[str, str] = {}
        """The settings that were given and cannot change the result, each with the reason."""

    def apply(self, settings: BuilderSettings, tf32: bool, dla_cores: int) -> None:
        config, pool = self._config, self._sdk.api.MemoryPoolType.WORKSPACE
        for name, alternative in self._sdk.unsupported_settings.items():
            if getattr(settings, name):
                raise UnavailableError(f"{self._sdk} has no {flag_name(name)}.", alternative)
        if settings.version_compatible and not settings.exclude_lean_runtime and not self._sdk.has_lean_runtime:
            raise UnavailableError(
                f"{self._sdk} has no lean runtime for --version-compatible to embed.", "Add --exclude-lean-runtime."
            )
        self.no_effect |= {name: why for name, why in self._sdk.ignored_settings.items() if getattr(settings, name)}
        config.set_memory_pool_limit(pool, settings.workspace_bytes)
        self._confirm("workspace_bytes", settings.workspace_bytes, config.get_memory_pool_limit(pool))
        self.switch("tf32", tf32)
        for name in _SWITCHES:
            self.switch(name, getattr(settings, name))
        for name in _NUMBERS:
            self._attribute(name, getattr(settings, name))
        for name, enum in _CHOICES.items():
            if self._sdk.members(enum) and name not in self._sdk.unsupported_settings:
                given = getattr(settings, name) or _DEFAULT_CHOICES.get(name)
                self._attribute(name, None if given is None else self._member(name, enum, str(given)))
        self._tactic_sources(settings.tactic_sources)
        self._preview_features(settings.preview_features)
        self._compute_capabilities([str(each) for each in settings.compute_capability])
        self._dla(settings, dla_cores)

    def switch(self, name: str, on: bool) -> None:
        """Set the builder flag of this name."""
        flag = self._sdk.members("BuilderFlag").get(name.upper())
        if flag is None and on:
            raise UnavailableError(f"{self._sdk} has no {name.upper()} builder flag.", f"Drop {flag_name(name)}.")
        if flag is not None:
            (self._config.set_flag if on else self._config.clear_flag)(flag)
            self._confirm(name, on, self._config.get_flag(flag))

    def _attribute(self, name: str, value: Any) -> None:
        if value is not None:
            setattr(self._config, name, value)
        found = getattr(self._config, name)
        self._confirm(name, _plain(found if value is None else value), _plain(found))

    def _confirm(self, name: str, wanted: Any, found: Any) -> None:
        if found != wanted:
            reason = f": {self._log.first_error()}" if self._log.errors else "."
            raise UnavailableError(
                f"{self._sdk} did not take {name} = {wanted}, and has {found}{reason}",
                "Drop that setting, or give a value that this SDK and GPU support.",
            )
        self.effective[name] = found

    def _member(self, setting: str, enum: str, given: str) -> Any:
        members = self._sdk.members(enum)
        for index, (name, member) in enumerate(members.items()):
            # trtexec gives the tiling level as a number.
            if _folded(given) in (_folded(name), "K" + _folded(name)) or (
                setting.startswith("til") and given == str(index)
            ):
                return member
        raise self._wrong_value(setting, given, members)

    def _wrong_value(self, setting: str, given: str, allowed: Collection[str]) -> MgymError:
        exists_elsewhere = _folded(given) in map(_folded, NAMES_IN_OTHER_RELEASES)
        return (UnavailableError if exists_elsewhere else InputError)(
            f"{self._sdk} has no {given} for {flag_name(setting)}.", choices_hint(given.upper(), allowed, "It has")
        )

    def _signed(self, setting: str, enum: str, words: Sequence[str]) -> Iterator[tuple[Any, bool]]:
        for word in words:
            yield self._member(setting, enum, word.lstrip("+-")), not word.startswith("-")

    def _tactic_sources(self, words: Sequence[str]) -> None:
        config = self._config
        mask = config.get_tactic_sources() if all(word[0] in "+-" for word in words) else 0
        for source, on in self._signed("tactic_sources", "TacticSource", words):
            mask = mask | 1 << int(source) if on else mask & ~(1 << int(source))
        if words:
            config.set_tactic_sources(mask)

        def names(bits: int) -> list[str]:
            return [name for name, source in self._sdk.members("TacticSource").items() if bits >> int(source) & 1]

        self._confirm("tactic_sources", names(mask), names(config.get_tactic_sources()))

    def _preview_features(self, words: Sequence[str]) -> None:
        wanted = dict(self._signed("preview_features", "PreviewFeature", words))
        for feature, on in wanted.items():
            self._config.set_preview_feature(feature, on)
        found = [feature.name for feature in wanted if self._config.get_preview_feature(feature)]
        self._confirm("preview_features", [feature.name for feature, on in wanted.items() if on], found)

    def _compute_capabilities(self, words: Sequence[str]) -> None:
        targets = {name[2:]: each for name, each in self._sdk.members("ComputeCapability").items() if name[:2] == "SM"}
        wanted = list(dict.fromkeys(_folded(word).removeprefix("SM") for word in words))
        for number in wanted:
            if number not in targets:
                raise self._wrong_value("compute_capability", number, targets)
        found = []
        if wanted:
            self._config.num_compute_capabilities = len(wanted)
            for index, number in enumerate(wanted):
                self._config.set_compute_capability(targets[number], index)
            found = [self._config.get_compute_capability(index).name[2:] for index in range(len(wanted))]
        self._confirm("compute_capability", wanted, found)

    def _dla(self, settings: BuilderSettings, cores: int) -> None:
        # RTX takes every DLA setting and ignores it, so the number of cores is what decides.
        if (settings.dla_core is not None or settings.gpu_fallback) and not cores:
            raise UnavailableError(
                f"{self._sdk} finds no DLA on this machine.",
                "Drop --dla-core and --gpu-fallback to build for the GPU. DLA needs a Jetson or DRIVE board.",
            )
        if settings.dla_core is None:
            if settings.gpu_fallback:
                raise InputError("--gpu-fallback needs --dla-core.", "Add it, or drop the flag.")
            return
        if settings.dla_core >= cores:
            raise UnavailableError(f"There is no DLA core {settings.dla_core}.", f"Cores: {listing(range(cores))}.")
        self._attribute("default_device_type", self._sdk.api.DeviceType.DLA)
        self._config.DLA_core = settings.dla_core
        self._confirm("dla_core", settings.dla_core, self._config.DLA_core)
        self.switch("gpu_fallback", settings.gpu_fallback)


def _folded(name: str) -> str:
    """So that trtexec's spellings, such as ampere+ and layer_names_only, match the enums' names."""
    return "".join(filter(str.isalnum, name.upper().replace("+", "PLUS")))


def _plain(value: Any) -> Any:
    return value if isinstance(value, int) else value.name
