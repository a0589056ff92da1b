"""Applies builder settings. Each is read back, refused, or reported as having no effect.

TensorRT's setters log a refusal instead of raising, so reading back is the only way to know.
"""

from collections.abc import Collection, Sequence
from typing import Any

from modelgym_cli.errors import InputError, MgymError, UnavailableError, choices_hint, listing
from modelgym_cli.settings.builder import BuilderSettings, enum_spelling
from modelgym_cli.settings.flags import flag_name
from modelgym_cli.trt.log import Transcript
from modelgym_cli.trt.sdk import NAMES_IN_OTHER_RELEASES, Sdk

_NUMBERS = ("builder_optimization_level", "max_aux_streams")
_FLAGS = ("sparse_weights", "direct_io", "version_compatible", "exclude_lean_runtime")
# Each setting with the enum that holds its values.
_CHOICES = {
    "tiling_optimization_level": "TilingOptimizationLevel",
    "profiling_verbosity": "ProfilingVerbosity",
    "hardware_compatibility_level": "HardwareCompatibilityLevel",
}
# Without it the engine does not tell `inspect` its layers' types. It costs no speed.
_DEFAULT_CHOICES = {"profiling_verbosity": "detailed"}


class Configuration:
    """Fills in TensorRT's builder config, and records what it took."""

    def __init__(self, sdk: Sdk, config: Any, log: Transcript) -> None:
        self._sdk = sdk
        self._config = config
        self._log = log
        self.effective: dict[str, Any] = {}
        """What the SDK says that it will use."""
        self.no_effect: dict[str, str] = {}
        """The settings that were given and cannot change the result, each with the reason."""

    def apply(self, settings: BuilderSettings, tf32: bool, dla_cores: int) -> None:
        """Apply every setting, or raise an error for the first that the SDK or the machine does not take."""
        self._refuse_unsupported(settings)
        for name, reason in self._sdk.ignored_settings.items():
            if getattr(settings, name):
                self.no_effect[name] = reason
        self._set_workspace(settings.workspace_bytes)
        self.set_flag("tf32", tf32)
        for name in _FLAGS:
            self.set_flag(name, getattr(settings, name))
        for name in _NUMBERS:
            self._set_attribute(name, getattr(settings, name))
        for name in _CHOICES:
            self._set_choice(name, getattr(settings, name) or _DEFAULT_CHOICES.get(name))
        self._set_tactic_sources(settings.tactic_sources)
        self._set_preview_features(settings.preview_features)
        self._set_compute_capabilities([str(target) for target in settings.compute_capability])
        self._set_dla(settings, dla_cores)

    def set_flag(self, name: str, on: bool) -> None:
        """Set or clear the builder flag of this name. One that the SDK does not have counts as cleared."""
        flag = self._sdk.members("BuilderFlag").get(name.upper())
        if flag is None:
            if on:
                raise UnavailableError(f"{self._sdk} has no {name.upper()} builder flag.", f"Drop {flag_name(name)}.")
            return
        if on:
            self._config.set_flag(flag)
        else:
            self._config.clear_flag(flag)
        self._confirm(name, on, self._config.get_flag(flag))

    def _refuse_unsupported(self, settings: BuilderSettings) -> None:
        for name, alternative in self._sdk.unsupported_settings.items():
            if getattr(settings, name):
                raise UnavailableError(f"{self._sdk} has no {flag_name(name)}.", alternative)
        if settings.version_compatible and not settings.exclude_lean_runtime and not self._sdk.has_lean_runtime:
            raise UnavailableError(
                f"{self._sdk} has no lean runtime for --version-compatible to embed.", "Add --exclude-lean-runtime."
            )

    def _set_workspace(self, size: int) -> None:
        pool = self._sdk.api.MemoryPoolType.WORKSPACE
        self._config.set_memory_pool_limit(pool, size)
        self._confirm("workspace_bytes", size, self._config.get_memory_pool_limit(pool))

    def _set_attribute(self, name: str, value: Any) -> None:
        """Set an attribute of the config. None only records the SDK's default."""
        if value is None:
            self.effective[name] = _json_value(getattr(self._config, name))
            return
        setattr(self._config, name, value)
        self._confirm(name, _json_value(value), _json_value(getattr(self._config, name)))

    def _set_choice(self, name: str, given: object) -> None:
        """Set an attribute whose value is a member of an enum, if the SDK has that attribute."""
        enum = _CHOICES[name]
        if not self._sdk.members(enum) or name in self._sdk.unsupported_settings:
            return
        member = None if given is None else self._member(name, enum, str(given))
        self._set_attribute(name, member)

    def _set_tactic_sources(self, words: Sequence[str]) -> None:
        # As in trtexec, +NAME and -NAME change the default set. A bare name starts from an empty one.
        changes_default = all(word[0] in "+-" for word in words)
        mask = self._config.get_tactic_sources() if changes_default else 0
        for source, on in self._toggles("tactic_sources", "TacticSource", words).items():
            if on:
                mask |= 1 << int(source)
            else:
                mask &= ~(1 << int(source))
        if words:
            self._config.set_tactic_sources(mask)
        found = self._config.get_tactic_sources()
        self._confirm("tactic_sources", self._tactic_names(mask), self._tactic_names(found))

    def _tactic_names(self, mask: int) -> list[str]:
        return [name for name, source in self._sdk.members("TacticSource").items() if mask & (1 << int(source))]

    def _set_preview_features(self, words: Sequence[str]) -> None:
        toggles = self._toggles("preview_features", "PreviewFeature", words)
        for feature, on in toggles.items():
            self._config.set_preview_feature(feature, on)
        wanted = [feature.name for feature, on in toggles.items() if on]
        found = [feature.name for feature in toggles if self._config.get_preview_feature(feature)]
        self._confirm("preview_features", wanted, found)

    def _set_compute_capabilities(self, words: Sequence[str]) -> None:
        members = self._sdk.members("ComputeCapability")
        targets = {name.removeprefix("SM"): member for name, member in members.items() if name.startswith("SM")}
        wanted = list(dict.fromkeys(enum_spelling(word).removeprefix("SM") for word in words))
        for number in wanted:
            if number not in targets:
                raise self._wrong_value("compute_capability", number, targets)
        if wanted:
            self._config.num_compute_capabilities = len(wanted)
        for index, number in enumerate(wanted):
            self._config.set_compute_capability(targets[number], index)
        found = [self._config.get_compute_capability(index).name.removeprefix("SM") for index in range(len(wanted))]
        self._confirm("compute_capability", wanted, found)

    def _set_dla(self, settings: BuilderSettings, cores: int) -> None:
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
        self._set_attribute("default_device_type", self._sdk.api.DeviceType.DLA)
        self._config.DLA_core = settings.dla_core
        self._confirm("dla_core", settings.dla_core, self._config.DLA_core)
        self.set_flag("gpu_fallback", settings.gpu_fallback)

    def _confirm(self, name: str, wanted: Any, found: Any) -> None:
        """Record a value that was read back, or raise an error if it is not the one that was set."""
        if found != wanted:
            reason = f": {self._log.first_error()}" if self._log.errors else "."
            raise UnavailableError(
                f"{self._sdk} did not take {name} = {wanted}, and has {found}{reason}",
                "Drop that setting, or give a value that this SDK and GPU support.",
            )
        self.effective[name] = found

    def _toggles(self, setting: str, enum: str, words: Sequence[str]) -> dict[Any, bool]:
        """Read words such as NAME, +NAME and -NAME, and return whether each member named is to be on."""
        return {self._member(setting, enum, word.lstrip("+-")): not word.startswith("-") for word in words}

    def _member(self, setting: str, enum: str, given: str) -> Any:
        """Return the enum's member that `given` names, in Python's, C++'s or trtexec's spelling."""
        members = self._sdk.members(enum)
        for index, (name, member) in enumerate(members.items()):
            if enum_spelling(given) in (enum_spelling(name), enum_spelling(f"k{name}")):
                return member
            # trtexec gives the tiling level as a number.
            if setting == "tiling_optimization_level" and given == str(index):
                return member
        raise self._wrong_value(setting, given, members)

    def _wrong_value(self, setting: str, given: str, allowed: Collection[str]) -> MgymError:
        message = f"{self._sdk} has no {given} for {flag_name(setting)}."
        hint = choices_hint(given.upper(), allowed, "It has")
        if enum_spelling(given) in map(enum_spelling, NAMES_IN_OTHER_RELEASES):
            return UnavailableError(message, hint)
        return InputError(message, hint)


def _json_value(value: Any) -> Any:
    """Return a number as it is, and an enum's member as its name."""
    return value if isinstance(value, int) else value.name
