from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.pages import PAGES, anchors, links
from tests.support import ROOT


def broken_links(page):
    """Return the links to a file or a heading that is not there. Links to other sites are not followed."""
    broken, anchors_of = [], cache(anchors)
    for link in links(page):
        parts = urlsplit(link)
        if parts.scheme:
            continue
        target = page.parent / unquote(parts.path) if parts.path else page
        names_heading = parts.fragment and target.suffix == ".md"
        if not target.exists() or (names_heading and unquote(parts.fragment) not in anchors_of(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES)
def test_every_link_has_its_file_and_heading(page):
    assert broken_links(ROOT / page) == []


def test_planted_links_are_caught(tmp_path):
    Path("b.md").write_text("# B\n\n## `--pin`, and INT8\n\n## Twice\n\n## Twice\n\n```sh\n# comment\n```\n")
    good = "[a](b.md) [a](b.md#--pin-and-int8) [a](b.md#twice-1) [a](#a) [a](https://example.com/x) `[a](code.md)`"
    bad = "[a](c.md) ![a](c.svg) [a](#b) [a](b.md#comment)\n\n| A |\n|---|\n| [a](b.md#twice-2) |"
    Path("a.md").write_text(f"# A\n\n{good}\n\n{bad}\n")
    assert broken_links(tmp_path / "a.md") == ["c.md", "c.svg", "#b", "b.md#comment", "b.md#twice-2"]
