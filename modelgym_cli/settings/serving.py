"""How Triton is to run a model."""

from dataclasses import dataclass

from modelgym_cli.errors import InputError
from modelgym_cli.settings.flags import flags_for


@dataclass(frozen=True, kw_only=True)
class Serving:
    """The arguments of `package` that change a config but not the model's interface. It documents them."""

    warmup: bool = False
    cuda_graphs: bool = False
    instances: int | None = None
    max_batch: int | None = None

    def __post_init__(self) -> None:
        for flag, number in (("--instances", self.instances), ("--max-batch", self.max_batch)):
            if number is not None and not 1 <= number < 2**31:
                raise InputError(f"{flag} is {number}.", "Give 1 or more, and less than 2^31.")

    def to_flags(self) -> list[str]:
        """Return the flags that were given."""
        return flags_for(vars(self))
