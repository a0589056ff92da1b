"""The shape settings as users state them. `profiles` resolves them against a model."""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from modelgym_cli.errors import InputError

Shape = tuple[int, ...]

# TensorRT holds each dimension in 32 bits.
LARGEST_SIZE = 2**31 - 1

_SHAPE_ENTRY = re.compile(
    r"\s*(?P<name>\S.*?)\s*:\s*(?P<shape>scalar|-?\d{1,18}(?:\s*x\s*-?\d{1,18})*)\s*(?:,|\Z)",
    re.ASCII | re.IGNORECASE,
)


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


@dataclass(frozen=True)
class AxisRange:
    """The smallest, the most common and the largest size of one axis."""

    min: int
    opt: int
    max: int

    def __post_init__(self) -> None:
        if not 0 <= self.min <= self.opt <= self.max <= LARGEST_SIZE:
            raise InputError(
                f"The range {self} is not possible.", f"It needs 0 <= min <= opt <= max <= {LARGEST_SIZE}."
            )

    def __str__(self) -> str:
        return f"{self.min}:{self.opt}:{self.max}"


@dataclass(frozen=True)
class ShapeProfile:
    """The shapes that one input may take. For an input that is itself a shape, its values."""

    input_name: str
    min: Shape
    opt: Shape
    max: Shape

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
        return len(shape) == len(self.min) and all(
            low <= size <= high for low, size, high in zip(self.min, shape, self.max, strict=True)
        )


@dataclass(frozen=True)
class ShapeSettings:
    """What the user said about shapes. None means unsaid."""

    min_batch: int | None = None
    opt_batch: int | None = None
    max_batch: int | None = None
    seq_len: int | None = None
    dims: Mapping[str, AxisRange] = field(default_factory=dict)
    profiles: tuple[ShapeProfile, ...] = ()
    pins: tuple[Mapping[str, int], ...] = ()
    """Each adds a profile for exactly these axis sizes."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "profiles", tuple(self.profiles))
        object.__setattr__(self, "dims", {name: _as_range(given) for name, given in self.dims.items()})
        object.__setattr__(self, "pins", tuple(self.pins))
        for name in ("min_batch", "opt_batch", "max_batch", "seq_len"):
            size = getattr(self, name)
            if size is not None and not 1 <= size <= LARGEST_SIZE:
                raise InputError(f"--{name.replace('_', '-')} is {size}.", f"Give a size from 1 to {LARGEST_SIZE}.")
        if self.batch_sizes != sorted(self.batch_sizes):
            said = {"min": self.min_batch, "opt": self.opt_batch, "max": self.max_batch}
            raise InputError(
                "The batch sizes are out of order: "
                + ", ".join(f"{bound} {size}" for bound, size in said.items() if size)
                + ".",
                "They need --min-batch <= --opt-batch <= --max-batch.",
            )

    def to_flags(self) -> list[str]:
        sizes = {"min-batch": self.min_batch, "opt-batch": self.opt_batch, "max-batch": self.max_batch}
        flags = [f"--{name}={size}" for name, size in {**sizes, "seq-len": self.seq_len}.items() if size]
        flags += [f"--dim={name}={given}" for name, given in self.dims.items()]
        for profile in self.profiles:
            bounds = {"min": profile.min, "opt": profile.opt, "max": profile.max}
            flags += [f"--{end}-shapes={profile.input_name}:{shape_text(shape)}" for end, shape in bounds.items()]
        return flags + ["--pin=" + ",".join(f"{axis}={size}" for axis, size in pin.items()) for pin in self.pins]

    @property
    def batch_sizes(self) -> list[int]:
        return [size for size in (self.min_batch, self.opt_batch, self.max_batch) if size is not None]


def _as_range(given: AxisRange | int | Sequence[int]) -> AxisRange:
    if isinstance(given, AxisRange):
        return given
    sizes = [given] * 3 if isinstance(given, int) else given
    if len(sizes) != 3:
        raise InputError(f"{given!r} is not an axis's range.", "Give one size, or (min, opt, max).")
    return AxisRange(*sizes)


def parse_dims(texts: Iterable[str]) -> dict[str, AxisRange]:
    """Read `--dim NAME=MIN:OPT:MAX` and `--dim NAME=N`."""
    ranges: dict[str, AxisRange] = {}
    for text in texts:
        name, _, value = (part.strip() for part in text.rpartition("="))
        sizes = [_size(part) for part in value.split(":")]
        if not name or len(sizes) not in (1, 3) or -1 in sizes:
            raise InputError(
                f"Cannot read --dim {text}.", "Write NAME=MIN:OPT:MAX or NAME=N, such as height=224:384:512."
            )
        try:
            given = AxisRange(*(sizes if len(sizes) == 3 else sizes * 3))
        except InputError as error:
            raise InputError(f"--dim {text} is not a possible range.", error.hint) from None
        if ranges.setdefault(name, given) != given:
            raise InputError(f"--dim gives '{name}' two ranges, {ranges[name]} and {given}.", "Keep one.")
    return ranges


def parse_pin(text: str) -> dict[str, int]:
    """Read `--pin batch=8,sequence=128`."""
    sizes: dict[str, int] = {}
    for part in text.split(","):
        name, _, value = (word.strip() for word in part.rpartition("="))
        if not name or name in sizes or not 0 <= _size(value) <= LARGEST_SIZE:
            raise InputError(f"Cannot read --pin {text}.", "Name each axis once with its size: batch=8,sequence=128.")
        sizes[name] = int(value)
    return sizes


def _size(text: str) -> int:
    return int(text) if re.fullmatch(r"\s*[0-9]{1,18}\s*", text, re.ASCII) else -1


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
        name, sizes = entry["name"], entry["shape"].lower()
        if len(name) > 2 and name[0] == name[-1] == "'":
            name = name[1:-1]
        if name in shapes:
            raise InputError(f"{flag} names '{name}' twice.", "Give each input once.")
        shapes[name] = () if sizes == "scalar" else tuple(map(int, sizes.split("x")))
        position = entry.end()
    return shapes


def profiles_from_shapes(
    smallest: Mapping[str, Shape], usual: Mapping[str, Shape], largest: Mapping[str, Shape]
) -> tuple[ShapeProfile, ...]:
    """Join per-input shapes. An opt shape alone is exact; min and max without one tune for max."""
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
