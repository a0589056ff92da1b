"""Every sh and python block of the manual runs, or says why it cannot. pages.py describes the marks."""

import ast
from pathlib import Path

import pytest

from tests.docs import supplies
from tests.docs.pages import CODE, PAGES, blocks
from tests.docs.runner import Reader, mgym_commands, parse_command
from tests.support import ROOT


def has_code_to_run(page):
    return any(block.language in CODE and not block.not_run for block in blocks(ROOT / page))


@pytest.mark.parametrize("page", [page for page in PAGES if has_code_to_run(page)])
def test_the_blocks_of_a_page_run_in_order(page):
    variables = supplies.VARIABLES.get(page, dict)()
    assert Reader(supplies.supply, variables).follow(ROOT / page)


@pytest.mark.parametrize("page", PAGES)
def test_every_block_parses_whether_or_not_it_runs(page):
    for block in blocks(ROOT / page):
        if block.language == "python":
            ast.parse(block.text, block.place)
        elif block.language in ("sh", "yaml"):
            for arguments in mgym_commands(block.text):
                parse_command(arguments)


def page_of(*parts):
    Path("page.md").write_text("\n\n".join(parts))
    return "page.md"


def test_blocks_share_their_folder_and_variables_and_a_marked_one_is_passed_over():
    page = page_of(
        "<!-- file: a.toml -->\n```toml\nn = 1\n```",
        "1. In a list:\n\n   ```sh\n   cp a.toml \\\n     b.toml  # a copy\n   ```",
        "```python\ntext = open('b.toml').read()\n```",
        "<!-- not run: needs a GPU -->\n```sh\nfalse\n```",
        "```python\nprint(text, end='')\n```",
        "```sh\nname=b.toml\ncat $name\n```",
    )
    assert list(Reader().follow(page).values()) == ["", "", "n = 1\n", "n = 1\n"]


@pytest.mark.parametrize(
    ("block", "complaint"),
    [
        ("```sh\nmgym inspect absent.onnx\n```", "absent.onnx"),
        ("```sh\nfalse | cat\ntrue\n```", "page.md:1"),
        ("```python\nassert 1 == 2, 'planted'\n```", "planted"),
        ("```bash\nfalse\n```", "language"),
        ("```\nfalse\n```", "language"),
        ("<!-- not run: it fails -->\n```sh\nfalse\n```", "reasons"),
        ("<!-- not run: needs a GPU -->\n\nProse.", "no block follows"),
    ],
)
def test_a_block_that_neither_runs_nor_has_a_reason_fails(block, complaint):
    with pytest.raises(AssertionError, match=complaint):
        Reader().follow(page_of(block))


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ("pip install . && mgym doctr", "doctr"),
        ("echo 'a b' | mgym run m.onnx \\\n  --date - > out.jsonl", "--date"),
        ("mgym build m.onnx --max-batch many  # the model's own", "--max-batch"),
        ("mgym --versoin", "--versoin"),
        ("mgym verify", "Missing"),
    ],
)
def test_a_planted_command_does_not_parse(script, complaint):
    [arguments] = mgym_commands(script)
    with pytest.raises(Exception) as caught:
        parse_command(arguments)
    assert complaint in caught.value.format_message()
