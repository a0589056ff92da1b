"""The changes that a user asks to have made to a model before anything else reads it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from modelgym_cli.compat.python import Self
from modelgym_cli.errors import InputError
from modelgym_cli.settings.flags import flags_for


@dataclass(frozen=True)
class ModelEdits:
    """Where a model is cut short, and which of its inputs become constants. By default it is left whole."""

    cut_at: Sequence[str] = ()
    """The tensors that become outputs, in place of the outputs that follow from them."""
    freeze: Mapping[str, Any] = field(default_factory=dict)
    """The value of each input that becomes a constant: a number, a bool, a list of them, or text such as '1,2'."""

    def __post_init__(self) -> None:
        names = [self.cut_at] if isinstance(self.cut_at, str) else self.cut_at
        object.__setattr__(self, "cut_at", tuple(dict.fromkeys(map(str, names))))
        if not isinstance(self.freeze, Mapping):
            raise InputError(f"freeze is {self.freeze!r}.", "Give a dict of values by input name.")
        # Values are held as text, so that the edits are equal to themselves read back from JSON or from flags.
        object.__setattr__(self, "freeze", {name: _as_text(self.freeze[name]) for name in sorted(self.freeze)})

    def __bool__(self) -> bool:
        return bool(self.cut_at or self.freeze)

    @classmethod
    def from_flags(cls, cut_at: Iterable[str], freeze: Iterable[str]) -> Self:
        """Read the flags' texts.

        Args:
            cut_at: The text of each `--cut-at`.
            freeze: The text of each `--freeze`, as INPUT=VALUE.
        """
        values: dict[str, str] = {}
        for text in freeze:
            name, _, value = map(str.strip, text.rpartition("="))
            if not name or not value or name in values:
                raise InputError(f"Cannot use --freeze {text}.", "Write INPUT=VALUE, and give each input once.")
            values[name] = value
        return cls(tuple(cut_at), values)

    def to_flags(self) -> list[str]:
        """Return the flags that give these edits."""
        return flags_for({"freeze": [f"{name}={value}" for name, value in self.freeze.items()], "cut_at": self.cut_at})


def _as_text(value: Any) -> str:
    """Return a value's elements in lower case, with commas between them."""
    text = str(value.tolist() if hasattr(value, "tolist") else value).lower()
    return ",".join(text.translate(str.maketrans("[](),;", "      ")).split())
