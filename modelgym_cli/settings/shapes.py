"""The shape settings as users state them. `tensors.resolving` resolves them against a model."""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from modelgym_cli.errors import InputError
from modelgym_cli.settings.flags import flag_name, flags_for

Shape = tuple[int, ...]

# TensorRT holds each dimension in 32 bits.
LARGEST_SIZE = 2**31 - 1

# The pin that stands for a ladder of exact shapes, which mgym chooses.
AUTO_PIN = "auto"

# One `NAME:1x3x224x224` of a list, with the comma after it.
_SHAPE_ENTRY = re.compile(
    r"\s*(?P<name>\S.*?)\s*:\s*(?P<shape>scalar|-?\d{1,18}(?:\s*x\s*-?\d{1,18})*)\s*(?:,|\Z)",
    re.ASCII | re.IGNORECASE,
)


def shape_text(shape: Sequence[int]) -> str:
    """Return a shape as the shape flags spell it: `1x3x224x224`, or `scalar`."""
    return "x".join(map(str, shape)) or "scalar"


@dataclass(frozen=True)
class AxisRange:
    """The smallest, the most common and the largest size of one axis."""

    min: int
    """The smallest size that the engine accepts."""
    opt: int
    """The size that its kernels are chosen for."""
    max: int
    """The largest size that it accepts."""

    def __post_init__(self) -> None:
        if not 0 <= self.min <= self.opt <= self.max <= LARGEST_SIZE:
            raise InputError(
                f"The range {self} is not possible.", f"It needs 0 <= min <= opt <= max <= {LARGEST_SIZE}."
            )

    def __str__(self) -> str:
        return f"{self.min}:{self.opt}:{self.max}"


@dataclass(frozen=True)
class ShapeProfile:
    """The shapes that one input may take. For an input that is itself a shape, they bound its values."""

    input_name: str
    """The input's name in the model."""
    min: Shape
    """The smallest shape that the engine accepts."""
    opt: Shape
    """The shape that its kernels are chosen for."""
    max: Shape
    """The largest shape that it accepts."""

    def __post_init__(self) -> None:
        for bound in ("min", "opt", "max"):
            given = getattr(self, bound)
            try:
                object.__setattr__(self, bound, tuple(operator.index(size) for size in given))
            except TypeError:
                raise InputError(
                    f"The {bound} shape of '{self.input_name}' is {given!r}.",
                    "Give a tuple of whole numbers, such as (8, 128).",
                ) from None
        if not len(self.min) == len(self.opt) == len(self.max):
            raise InputError(f"The shapes of '{self.input_name}' differ in rank: {self}.", "Give every axis in each.")
        for axis, (low, usual, high) in enumerate(zip(self.min, self.opt, self.max, strict=True)):
            if not low <= usual <= high <= LARGEST_SIZE:
                raise InputError(
                    f"Axis {axis} of '{self.input_name}' has min {low}, opt {usual} and max {high}.",
                    f"It needs min <= opt <= max <= {LARGEST_SIZE}.",
                )

    def __str__(self) -> str:
        return f"min {shape_text(self.min)}, opt {shape_text(self.opt)}, max {shape_text(self.max)}"

    def admits(self, shape: Sequence[int]) -> bool:
        """Return whether a shape lies within these bounds.

        Args:
            shape: The size of each axis.
        """
        if len(shape) != len(self.min):
            return False
        return all(low <= size <= high for low, size, high in zip(self.min, shape, self.max, strict=True))


@dataclass(frozen=True)
class ShapeSettings:
    """The input shapes that the user asks for. What is left unset is filled in from the model."""

    min_batch: int | None = None
    """The smallest batch. None means 1."""
    opt_batch: int | None = None
    """The batch that kernels are chosen for. None means 8 if that fits, else half the largest."""
    max_batch: int | None = None
    """The largest batch. None means 32."""
    seq_len: int | None = None
    """The longest sequence, and the one that kernels are chosen for. None means the export's, else 128."""
    dims: Mapping[str, AxisRange] = field(default_factory=dict)
    """The range of any axis, by its name. One size, or (min, opt, max), is accepted too."""
    profiles: tuple[ShapeProfile, ...] = ()
    """The whole shapes of single inputs."""
    pins: Sequence[Mapping[str, int] | str] = ()
    """Each adds a profile for exactly these axis sizes. 'auto', alone or among them, adds a short ladder of such."""
    pack: bool = False
    """Whether several texts share a row of `seq_len` tokens. The batch sizes then count rows."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "profiles", tuple(self.profiles))
        object.__setattr__(self, "dims", {name: _as_range(given) for name, given in self.dims.items()})
        object.__setattr__(self, "pins", _as_pins(self.pins))
        for name, size in self._sizes().items():
            if size is not None and not 1 <= size <= LARGEST_SIZE:
                raise InputError(f"{flag_name(name)} is {size}.", f"Give a size from 1 to {LARGEST_SIZE}.")
        if self.batch_sizes != sorted(self.batch_sizes):
            bounds = {"min": self.min_batch, "opt": self.opt_batch, "max": self.max_batch}
            given = ", ".join(f"{bound} {size}" for bound, size in bounds.items() if size)
            raise InputError(
                f"The batch sizes are out of order: {given}.", "They need --min-batch <= --opt-batch <= --max-batch."
            )

    def _sizes(self) -> dict[str, int | None]:
        return {name: getattr(self, name) for name in ("min_batch", "opt_batch", "max_batch", "seq_len")}

    def to_flags(self) -> list[str]:
        """Return the flags that give these settings."""
        flags = flags_for({**self._sizes(), "pack": self.pack})
        flags += [f"--dim={name}={sizes}" for name, sizes in self.dims.items()]
        for profile in self.profiles:
            bounds = {"min": profile.min, "opt": profile.opt, "max": profile.max}
            flags += [f"--{bound}-shapes={profile.input_name}:{shape_text(shape)}" for bound, shape in bounds.items()]
        for pin in self.pins:
            text = pin if isinstance(pin, str) else ",".join(f"{axis}={size}" for axis, size in pin.items())
            flags.append(f"--pin={text}")
        return flags

    @property
    def batch_sizes(self) -> list[int]:
        """The batch sizes that are set, in the order min, opt, max."""
        return [size for size in (self.min_batch, self.opt_batch, self.max_batch) if size is not None]


def _as_range(given: AxisRange | int | Sequence[int]) -> AxisRange:
    if isinstance(given, AxisRange):
        return given
    if isinstance(given, int):
        return AxisRange(given, given, given)
    if len(given) != 3:
        raise InputError(f"{given!r} is not an axis's range.", "Give one size, or (min, opt, max).")
    return AxisRange(*given)


def _as_pins(given: Sequence[Mapping[str, int] | str]) -> tuple[Mapping[str, int] | str, ...]:
    pins = [given] if isinstance(given, str) else list(given)
    for pin in pins:
        if not isinstance(pin, Mapping) and not _is_auto(pin):
            raise InputError(f"{pin!r} is not a pin.", "Give 'auto', or a list of sizes by axis: [{'batch': 8}].")
    return tuple(AUTO_PIN if _is_auto(pin) else pin for pin in pins)


def _is_auto(pin: object) -> bool:
    return isinstance(pin, str) and pin.strip().lower() == AUTO_PIN


def parse_dims(texts: Iterable[str]) -> dict[str, AxisRange]:
    """Read `--dim NAME=MIN:OPT:MAX` and `--dim NAME=N`."""
    ranges: dict[str, AxisRange] = {}
    for text in texts:
        name, given = _parse_dim(text)
        earlier = ranges.setdefault(name, given)
        if earlier != given:
            raise InputError(f"--dim gives '{name}' two ranges, {earlier} and {given}.", "Keep one.")
    return ranges


def _parse_dim(text: str) -> tuple[str, AxisRange]:
    name, value = _split_assignment(text)
    parts = value.split(":")
    if not name or len(parts) not in (1, 3) or not all(map(_is_size, parts)):
        raise InputError(f"Cannot read --dim {text}.", "Write NAME=MIN:OPT:MAX or NAME=N, such as height=224:384:512.")
    sizes = [int(part) for part in parts]
    try:
        return name, _as_range(sizes[0] if len(sizes) == 1 else sizes)
    except InputError as error:
        raise InputError(f"--dim {text} is not a possible range.", error.hint) from None


def parse_pin(text: str) -> dict[str, int] | str:
    """Read `--pin batch=8,sequence=128` or `--pin auto`."""
    if _is_auto(text):
        return AUTO_PIN
    sizes: dict[str, int] = {}
    for part in text.split(","):
        name, value = _split_assignment(part)
        if not name or name in sizes or not _is_size(value) or int(value) > LARGEST_SIZE:
            raise InputError(
                f"Cannot read --pin {text}.", "Write auto, or name each axis once with its size: batch=8,sequence=128."
            )
        sizes[name] = int(value)
    return sizes


def _split_assignment(text: str) -> tuple[str, str]:
    """Split `NAME=VALUE` at its last equals sign, since an axis's name may hold one."""
    name, _, value = text.rpartition("=")
    return name.strip(), value.strip()


def _is_size(text: str) -> bool:
    return re.fullmatch(r"\s*[0-9]{1,18}\s*", text, re.ASCII) is not None


def parse_shapes(text: str, flag: str) -> dict[str, Shape]:
    """Read trtexec's `a:1x3x224x224,b:1x8`. A name may hold colons and may be in single quotes."""
    shapes: dict[str, Shape] = {}
    position = 0
    while position < len(text.rstrip()) or not shapes:
        entry = _SHAPE_ENTRY.match(text, position)
        if entry is None:
            raise InputError(
                f"Cannot read {flag} {text}.", "Write NAME:SHAPE for each input: image:1x3x224x224,ids:1x8."
            )
        name = _unquote(entry["name"])
        if name in shapes:
            raise InputError(f"{flag} names '{name}' twice.", "Give each input once.")
        shapes[name] = _parse_shape(entry["shape"].lower())
        position = entry.end()
    return shapes


def _unquote(name: str) -> str:
    is_quoted = len(name) > 2 and name.startswith("'") and name.endswith("'")
    return name[1:-1] if is_quoted else name


def _parse_shape(text: str) -> Shape:
    return () if text == "scalar" else tuple(map(int, text.split("x")))


def profiles_from_shapes(
    smallest: Mapping[str, Shape], usual: Mapping[str, Shape], largest: Mapping[str, Shape]
) -> tuple[ShapeProfile, ...]:
    """Join the min, opt and max shapes of each input into its profile.

    An opt shape alone is exact. With min and max but no opt shape, kernels are chosen for the max shape.
    """
    profiles = []
    for name in {**smallest, **usual, **largest}:
        if (name in smallest) != (name in largest):
            given, missing = ("min", "max") if name in smallest else ("max", "min")
            raise InputError(
                f"'{name}' is in --{given}-shapes but not in --{missing}-shapes.",
                "Give both, or use --shapes for one exact shape.",
            )
        opt = usual[name] if name in usual else largest[name]
        profiles.append(ShapeProfile(name, smallest.get(name, opt), opt, largest.get(name, opt)))
    return tuple(profiles)
