"""Reads the manual's pages: their code blocks, links and anchors.

A comment on the line above a block, which readers do not see, tells the tests what to do with it:

    <!-- not run: needs a GPU -->    for an sh or python block that cannot run here; `REASONS` lists the others
    <!-- file: mgym.toml -->         for a block that the reader saves under that name
"""

import re
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

from tests.support import ROOT

PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md"))]

CODE = ("sh", "python")
NOT_CODE = ("text", "toml", "json", "yaml")
REASONS = ("needs a GPU", "needs a server", "installs packages", "is a benchmark", "runs the tests")


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    text: str
    not_run: str | None
    file: str | None


def tokens(page):
    return MarkdownIt().enable("table").parse(Path(page).read_text("utf-8"))


def blocks(page):
    """Return a page's fenced blocks in order. One that the tests would pass over by mistake is an error."""
    found, marks = [], {}
    for token in tokens(page):
        if token.type == "fence":
            place = f"{Path(page).name}:{token.map[0] + 1}"
            found.append(Block(place, token.info, token.content, marks.get("not run"), marks.get("file")))
            assert token.info in CODE + NOT_CODE, f"{place}: name the block's language, one of {CODE + NOT_CODE}"
            assert marks.get("not run") in (None, *REASONS), f"{place}: give one of the reasons {REASONS}"
        else:
            assert not marks, f"{page}: no block follows the comment {marks}"
        is_comment = token.type == "html_block"
        marks = dict(re.findall(r"<!-- (not run|file): (.+?) -->", token.content)) if is_comment else {}
    return found


def links(page):
    """Return the target of each link and image."""
    inline = [child for token in tokens(page) for child in token.children or []]
    return [child.attrs.get("href") or child.attrs["src"] for child in inline if child.type in ("link_open", "image")]


def anchors(page):
    """Return the anchors that GitHub gives a page's headings."""
    parsed, found = tokens(page), []
    for opening, heading in pairwise(parsed):
        if opening.type == "heading_open":
            title = "".join(child.content for child in heading.children if child.type in ("text", "code_inline"))
            anchor = stem = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            repeats = 0
            while anchor in found:
                repeats += 1
                anchor = f"{stem}-{repeats}"
            found.append(anchor)
    return found
