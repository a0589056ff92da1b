"""Works out where a chart's marks go. The templates draw them."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from modelgym_cli.compat.python import StrEnum

# The edges of the plot area, in the pixels of the template's SVG.
LEFT, RIGHT, TOP, BOTTOM = 86, 620, 16, 270
_Y_TICKS = 5
_HEADROOM = 1.05
_BINS_PER_DECADE = 8

Point = tuple[float, float]
# The points of each series, by its name.
Series = Mapping[str, Sequence[Point]]


class Style(StrEnum):
    """How a series is drawn."""

    DOTS = "dots"
    LINES = "lines"
    STEPS = "steps"


@dataclass(frozen=True, kw_only=True)
class Axis:
    """A scale from values to pixels, with its labels."""

    title: str
    ticks: Sequence[tuple[float, str]]
    """Each tick's pixel and label."""
    place: Callable[[float], float]
    """Returns the pixel of a value."""


@dataclass(frozen=True, kw_only=True)
class Chart:
    """A chart whose points are in pixels."""

    title: str
    x: Axis
    y: Axis
    series: Series
    style: Style
    limit: float | None
    """The pixel at which an error budget crosses the x axis."""
    caption: str


def latency_against_error(points: Mapping[str, Point], limit: float | None, caption: str) -> Chart | None:
    """Plot one (error, milliseconds) dot for each name. An error of 0 has no place on the axis, and is left out."""
    series = {name: [(error, latency)] for name, (error, latency) in points.items() if error > 0}
    if not series:
        return None
    return _chart(
        title="Latency against error",
        x=_error_axis("Relative L2 error of the worst sample", series, limit),
        y_title="GPU milliseconds a batch",
        series=series,
        style=Style.DOTS,
        limit=limit,
        caption=caption,
    )


def by_batch_size(title: str, unit: str, series: Series, caption: str) -> Chart | None:
    """Plot one line of (batch size, value) points for each name. Return None if there are no points."""
    lines = {name: sorted(points) for name, points in series.items() if points}
    if not lines:
        return None
    sizes = sorted({size for size, _ in _all_points(lines)})
    x = _log_axis("Batch size", math.log10(sizes[0]) - 0.1, math.log10(sizes[-1]) + 0.1, ticks=sizes)
    return _chart(title=title, x=x, y_title=unit, series=lines, style=Style.LINES, limit=None, caption=caption)


def error_distribution(errors: Mapping[str, Sequence[float]], limit: float | None, caption: str) -> Chart | None:
    """Plot a histogram of the samples' errors for each name. Return None if no error is above 0."""
    series = {}
    for name, values in errors.items():
        if any(value > 0 for value in values):
            series[name] = _histogram_outline(values)
    if not series:
        return None
    return _chart(
        title="Error distribution",
        x=_error_axis("Relative L2 error of a sample", series, limit),
        y_title="Percent of samples",
        series=series,
        style=Style.STEPS,
        limit=limit,
        caption=caption,
    )


def _histogram_outline(values: Sequence[float]) -> list[Point]:
    """Return the corners of a histogram with logarithmic bins, in percent of all values."""
    counts = Counter(math.floor(math.log10(value) * _BINS_PER_DECADE) for value in values if value > 0)
    first, last = min(counts), max(counts)
    corners = [(first, 0)]
    for index in range(first, last + 1):
        corners += [(index, counts[index]), (index + 1, counts[index])]
    corners.append((last + 1, 0))
    return [(10 ** (edge / _BINS_PER_DECADE), 100 * count / len(values)) for edge, count in corners]


def _chart(
    *, title: str, x: Axis, y_title: str, series: Series, style: Style, limit: float | None, caption: str
) -> Chart:
    """Fit a y axis to the series, and turn their values into pixels."""
    y = _linear_axis(y_title, max(value for _, value in _all_points(series)))
    in_pixels = {}
    for name, points in series.items():
        in_pixels[name] = [(x.place(across), y.place(up)) for across, up in points]
    limit_pixel = x.place(limit) if limit else None
    return Chart(title=title, x=x, y=y, series=in_pixels, style=style, limit=limit_pixel, caption=caption)


def _all_points(series: Series) -> list[Point]:
    return list(itertools.chain.from_iterable(series.values()))


def _linear_axis(title: str, largest: float) -> Axis:
    """Return a vertical axis from 0, whose step is 1, 2 or 5 times a power of ten."""
    rough_step = (largest or 1) * _HEADROOM / _Y_TICKS
    magnitude: float = 10.0 ** math.floor(math.log10(rough_step))
    step = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor >= rough_step)
    steps = math.ceil(rough_step * _Y_TICKS / step)

    def place(value: float) -> float:
        return round(BOTTOM + (TOP - BOTTOM) * value / (steps * step), 1)

    ticks = [step * index for index in range(steps + 1)]
    return Axis(title=title, ticks=[(place(tick), f"{tick:,.10g}") for tick in ticks], place=place)


def _error_axis(title: str, series: Series, limit: float | None) -> Axis:
    """Return a logarithmic axis of whole decades that takes in every point and the limit."""
    errors = [error for error, _ in _all_points(series)]
    if limit:
        errors.append(limit)
    low = math.floor(math.log10(min(errors)) - 0.01)
    high = math.ceil(math.log10(max(errors)) + 0.01)
    decades_per_tick = 1 + (high - low) // 10
    return _log_axis(title, low, high, ticks=[10.0**power for power in range(low, high + 1, decades_per_tick)])


def _log_axis(title: str, low: float, high: float, ticks: Sequence[float]) -> Axis:
    """Return a horizontal axis from 10**low to 10**high."""

    def place(value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (math.log10(value) - low) / (high - low), 1)

    return Axis(title=title, ticks=[(place(tick), f"{tick:g}") for tick in ticks], place=place)
