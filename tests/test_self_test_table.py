import runpy
import shutil
from pathlib import Path

from tests.support import FIXTURES, ROOT

update = runpy.run_path(str(ROOT / "docs" / "self_tests.py"))["update"]


def test_the_docs_table_is_made_from_the_kept_reports():
    page = Path("self-test.md")
    for name in (page.name, "self-tests.jsonl"):
        shutil.copy(ROOT / "docs" / name, name)
    before = page.read_text()
    update(Path(), [])
    assert page.read_text() == before

    update(Path(), [FIXTURES / "self_test_v1.json"] * 2)
    (added,) = [line for line in page.read_text().splitlines() if line not in before]
    assert "| 2 passed, 1 **failed** | Failed: convolutional-fp16-rewritten. |" in added
    assert page.read_text().replace(f"{added}\n", "") == before
