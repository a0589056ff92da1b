"""The types that an engine's inputs and outputs get in place of the ONNX file's."""

from dataclasses import dataclass

from modelgym_cli.errors import InputError
from modelgym_cli.settings.flags import flags_for


@dataclass(frozen=True)
class IoSettings:
    """How an engine's inputs and outputs differ from the ONNX file's. By default they do not."""

    uint8_images: bool = False
    """Take the image as uint8 [batch, height, width, 3] in RGB, and normalize it in the engine."""
    io_dtype: str | None = None
    """'fp16' gives every float input and output that type. None leaves them as they are."""

    def __post_init__(self) -> None:
        if self.io_dtype is None:
            return
        if str(self.io_dtype).lower() not in ("fp16", "float16"):
            raise InputError(f"--io-dtype is '{self.io_dtype}'.", "Give fp16, or drop it to keep the file's types.")
        object.__setattr__(self, "io_dtype", "fp16")

    def to_flags(self) -> list[str]:
        """Return the flags that give these settings."""
        return flags_for(vars(self))
