"""The dynamic axes that a user states for an export, by `--dynamic-axis` or as `torch.onnx.export` takes them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from modelgym_cli.errors import InputError
from modelgym_cli.settings.shapes import LARGEST_SIZE

# Either {input: {position: name}} or {input: [position]}, or the values of `--dynamic-axis`.
DynamicAxes = Mapping[str, Mapping[int, str] | Sequence[int]] | Sequence[str]

_FLAG = re.compile(
    r"(?P<tensor>\S.*?)\s*:\s*(?P<position>-?\d{1,3})\s*=\s*(?P<name>[^\W\d][\w .-]*?)"
    r"(?:\s*:\s*(?P<min>\d{0,18})\s*:\s*(?P<max>\d{0,18})(?:\s*:\s*(?P<multiple>\d{1,18}))?)?"
)
_HINT = "Give INPUT:AXIS=NAME[:MIN:MAX[:MULTIPLE]], such as images:2=height or images:2=height:64:1280:32."


@dataclass(frozen=True, kw_only=True)
class DynamicAxis:
    """One axis of one input that is to vary. What is None is left for the export to find out."""

    tensor: str
    position: int
    name: str
    min: int | None = None
    max: int | None = None
    multiple: int | None = None

    def __post_init__(self) -> None:
        numbers = [number for number in (self.min, self.max, self.multiple) if number is not None]
        if not all(1 <= number <= LARGEST_SIZE for number in numbers):
            raise InputError(f"A limit of the axis '{self.name}' is out of range.", f"Give 1 to {LARGEST_SIZE}.")
        if self.min and self.max and self.min >= self.max:
            raise InputError(
                f"The axis '{self.name}' is to run from {self.min} to {self.max}.", f"MIN must be below MAX. {_HINT}"
            )
        for size in (self.min, self.max):
            if size and self.multiple and size % self.multiple:
                below = size - size % self.multiple
                nearest = " or ".join(str(each) for each in (below, below + self.multiple) if each)
                raise InputError(
                    f"The axis '{self.name}' has a limit of {size}, which is no multiple of {self.multiple}.",
                    f"Use {nearest}. The order is MIN:MAX:MULTIPLE.",
                )


def parse_dynamic_axes(given: DynamicAxes | None) -> list[DynamicAxis]:
    """Return the stated axes. In a dict, a name may carry its limits as in the flag: `{2: "height:64:1280:32"}`."""
    texts = _as_flag_values(given) if isinstance(given, Mapping) else given or ()
    return [_parse(text) for text in ([texts] if isinstance(texts, str) else texts)]


def dynamic_axis_flags(given: DynamicAxes | None) -> list[str]:
    """Return the values of `--dynamic-axis` that state the same axes."""
    return list(_as_flag_values(given) if isinstance(given, Mapping) else given or ())


def _as_flag_values(given: Mapping[str, Mapping[int, str] | Sequence[int]]) -> Iterator[str]:
    for tensor, axes in given.items():
        if isinstance(axes, Mapping):
            yield from (f"{tensor}:{position}={name}" for position, name in axes.items())
        elif isinstance(axes, list | tuple):
            # A list leaves the names to the exporter.
            yield from (f"{tensor}:{position}={f'{tensor}_{position}' if position else 'batch'}" for position in axes)
        else:
            raise InputError(
                f"dynamic_axes has {axes!r} for '{tensor}'.",
                "Give a dict such as {0: 'batch'}, or a list of positions.",
            )


def _parse(text: str) -> DynamicAxis:
    match = _FLAG.fullmatch(str(text).strip())
    if match is None:
        raise InputError(f"Cannot read the dynamic axis {text!r}.", _HINT)
    limits = {key: int(match[key]) for key in ("min", "max", "multiple") if match[key]}
    return DynamicAxis(tensor=match["tensor"], position=int(match["position"]), name=match["name"], **limits)
