"""The generated parts of the reference pages are those of today's code."""

import re

import pytest

import modelgym_cli
from docs.generate import FOLDER, PAGES, regenerated
from modelgym_cli.cli.app import app
from tests.support.surface import flags_of


@pytest.mark.parametrize("page", PAGES)
def test_a_page_is_up_to_date(page):
    assert (FOLDER / page).read_text() == regenerated(page), f"docs/{page} is out of date. Run: python -m docs.generate"


def test_a_changed_docstring_makes_its_page_out_of_date(monkeypatch):
    monkeypatch.setattr(modelgym_cli.verify, "__doc__", "A planted sentence.")
    assert "A planted sentence." in regenerated("python.md")


def test_each_commands_section_and_its_links_hold_exactly_its_flags():
    sections = {}
    for section in (FOLDER / "cli.md").read_text().split("\n### ")[1:]:
        title, _, text = section.partition("\n")
        sections[title] = text
    for command, flags in flags_of(app).items():
        linked = re.findall(r"\[([^\]]+)\]\(#", sections[command])
        cells = [cell for title in (command, *linked) for cell in re.findall(r"^\| `(-.*?)`", sections[title], re.M)]
        assert sorted(re.findall(r"(?<!\S)--?[a-z][\w-]*", " ".join(cells))) == sorted(flags), command


def test_every_public_name_has_an_entry():
    text = (FOLDER / "python.md").read_text()
    entries = re.findall(r"^(?:- `|\| `|### )(\w+)", text.partition("\n## Functions")[2], re.M)
    assert {*entries, "__version__"} == set(modelgym_cli.__all__)
