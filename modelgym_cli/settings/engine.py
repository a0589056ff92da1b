"""How an engine is loaded."""

import os
from dataclasses import dataclass
from pathlib import Path

from modelgym_cli.settings.flags import flags_for


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """The settings that every command needs to load an engine."""

    sdk: str | None = None
    """'tensorrt', 'rtx' or 'auto'. None leaves the choice to MGYM_SDK."""
    device: int = 0
    """The index of the GPU."""
    plugins: tuple[str | os.PathLike[str], ...] = ()
    """The plugin libraries to load first."""
    allow_host_code: bool = False
    """Whether native code that the plan embeds may run."""

    def to_flags(self) -> list[str]:
        """Return the flags that give these options, for a command that the user can run from any folder."""
        return flags_for(
            {
                "sdk": self.sdk or None,
                "device": self.device or None,
                "plugin": [Path(plugin).absolute() for plugin in self.plugins],
                "allow_host_code": self.allow_host_code,
            }
        )
