"""Draws the README's picture from the tables of performance.md, so that the two cannot disagree.

python docs/speed_chart.py
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parent
WIDTH = 760
LINE = 21
LABELS_WIDTH = 330
# The scale is logarithmic, so that half as fast and twice as fast are equally far from the peer.
PEER_X = 410
PIXELS_A_DOUBLING = 92
FASTER, SLOWER, INK, GREY = "#2b7a3d", "#b3401f", "#1f2328", "#6a737d"

Table = list[dict[str, str]]


@dataclass(frozen=True)
class Bar:
    """mgym's speed as a multiple of the fastest peer's."""

    label: str
    ratio: float


def table_after(heading: str, page: str, skip: int = 0) -> Table:
    """Return the rows of a table under this heading. An empty first cell repeats the one above it."""
    blocks = page.partition(f"# {heading}\n\n")[2].split("\n\n")
    block = [each for each in blocks if each.startswith("|")][skip]
    header, _, *lines = ([cell.strip(" *") for cell in line.split("|")[1:-1]] for line in block.splitlines())
    rows: Table = []
    for cells in lines:
        cells[0] = cells[0] or rows[-1][header[0]]
        rows.append(dict(zip(header, cells, strict=True)))
    return rows


def number(cell: str) -> float:
    """Return the number that a cell starts with."""
    return float(cell.split()[0].replace(",", ""))


def engine_bars(table: Table, route: str, batch: int) -> Iterator[Bar]:
    """Yield a bar for each model, from a table of milliseconds."""
    column = f"Batch {batch}"
    for ours in (row for row in table if row["Route"] == route):
        peers = [row for row in table if row["Model"] == ours["Model"] and "mgym" not in row["Route"]]
        fastest = min(peers, key=lambda row: number(row[column]))
        peer = fastest["Route"].strip("`").replace("stock fp16", "plain TensorRT")
        yield Bar(f"{ours['Model']}, against {peer}", number(fastest[column]) / number(ours[column]))


def text_bars(table: Table) -> Iterator[Bar]:
    """Yield two bars for each model, from a table of texts a second."""
    rows = {(row["Model"], row["Route"]): row for row in table}
    for model in dict.fromkeys(row["Model"] for row in table):
        for where in ("GPU alone", "NumPy to NumPy"):
            column = f"{where}, 512 a call"
            ratio = number(rows[model, "packed"][column]) / number(rows[model, "PyTorch"][column])
            yield Bar(f"{model}, {where}", ratio)


def best_against_best(label: str, table: Table, column: str) -> Bar:
    """Return a bar for mgym's fastest route, from a table of rates."""
    ours = max(number(row[column]) for row in table if "mgym" in row["Route"])
    return Bar(label, ours / max(number(row[column]) for row in table if "mgym" not in row["Route"]))


def groups_of_bars(page: str) -> dict[str, list[Bar]]:
    """Return the bars under each heading of the picture."""
    engines = table_after("Engines", page)
    packed = table_after("Texts of mixed length", page)
    texts, photos = table_after("From files to answers", page), table_after("From files to answers", page, skip=2)
    return {
        "Default engine, batch 8, on an H100": list(engine_bars(engines, "mgym", 8)),
        "With --pin, batch 8, on an H100": list(engine_bars(engines, "mgym, pinned", 8)),
        "With --pack, against variable-length PyTorch, on an H200": list(text_bars(packed)),
        "mgym run, with the simd extra, on an H200": [
            best_against_best("Text file, against sentence-transformers", texts, "Texts a second"),
            best_against_best("JPEG folder, against a tuned DataLoader", photos, "Images a second"),
        ],
    }


def text(x: float, y: float, words: str, fill: str = INK, style: str = "") -> str:
    """Return an SVG text element."""
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="{fill}"{style}>{escape(words)}</text>'


def draw(groups: dict[str, list[Bar]]) -> str:
    """Return the picture as SVG."""
    title = "Speed relative to the fastest peer in the same run (TensorRT-RTX 1.6.1, fp16)"
    parts, y = [text(12, LINE, title, style=' font-weight="bold"')], LINE
    for heading, bars in groups.items():
        y += LINE + 7
        parts.append(text(12, y, heading, GREY))
        for bar in bars:
            y += LINE
            end = PEER_X + math.log2(bar.ratio) * PIXELS_A_DOUBLING
            colour = FASTER if bar.ratio >= 1 else SLOWER
            box = f'x="{min(end, PEER_X):.0f}" y="{y - 12}" width="{abs(end - PEER_X):.0f}" height="14"'
            parts.append(text(LABELS_WIDTH, y, bar.label, style=' text-anchor="end"'))
            parts.append(f'<rect {box} fill="{colour}"/>')
            parts.append(text(max(end, PEER_X) + 6, y, f"{bar.ratio:.2f}x", colour))
    parts.append(f'<path d="M{PEER_X} {2 * LINE}V{y + 8}" stroke="{GREY}"/>')
    parts.append(text(PEER_X, y + LINE + 2, "as fast as the peer (log scale)", GREY, ' text-anchor="middle"'))
    size = f'width="{WIDTH}" height="{y + 2 * LINE}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([start, f'<rect {size} fill="white"/>', *parts, "</svg>", ""])


def picture() -> str:
    """Return the picture for the figures that performance.md has now."""
    return draw(groups_of_bars((DOCS / "performance.md").read_text(encoding="utf-8")))


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(picture(), encoding="utf-8")
