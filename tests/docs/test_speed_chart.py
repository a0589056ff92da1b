import runpy

from tests.support import ROOT

chart = runpy.run_path(str(ROOT / "docs" / "speed_chart.py"))


def test_the_picture_shows_the_current_figures():
    assert (ROOT / "docs" / "speed.svg").read_text() == chart["picture"](), "Run: python docs/speed_chart.py"


def test_a_bar_is_against_the_fastest_peer_even_where_mgym_loses():
    page = """## Engines

| Model | Route | Batch 8 |
|---|---|---|
| A | stock fp16 | 4.0 |
| | `torch.compile` | 1.0 (4.00) |
| | **mgym** | 2.0 (2.00) |
| | **mgym, pinned** | 0.5 (8.00) |
"""
    (bar,) = chart["engine_bars"](chart["table_after"]("Engines", page), "mgym", 8)
    assert (bar.label, bar.ratio) == ("A, against torch.compile", 0.5)
