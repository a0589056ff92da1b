import io

import pytest
from rich.console import Console

from modelgym_cli.cli import views

# The headings of verify, bench and eval, each with its widest usual row.
TABLES = {
    "Stage|Output|Judged as|Max error|Rel. L2|Limit|Cosine|Agreement|Result": (
        "neighbours|sentence_embedding|embedding|3.7e-04|2.1e-03|5.0e-02|0.999998|100.0%|FAIL"
    ),
    "Back end|On|Batch|GPU only|Median|p90|p99|Samples/s|Memory": (
        "onnx|CPUExecutionProvider|32|1.234|116.588|1447.846|1447.847|12,345|213.4 MiB"
    ),
    "Metric|Source|Candidate|Drop|95% interval|Limit": "accuracy|0.9060|0.8991|0.0069|-0.0011 to 0.0138|0.005",
}


def rendered(headings, row, width):
    console = Console(file=io.StringIO(), width=width)
    console.print(views.table(headings, [row]))
    return console.file.getvalue()


@pytest.mark.parametrize("width", [80, 90, 100, 120])
@pytest.mark.parametrize("headings", TABLES)
def test_no_number_is_broken_or_lost_in_a_terminal(headings, width):
    row = TABLES[headings].split("|")
    text = rendered(headings.split("|"), row, width)
    print(text)
    assert [cell for cell in (row[0], *row[2:]) if cell not in text] == []
    assert all(word in text for word in headings.replace("|", " ").split())


def test_a_long_name_wraps_and_is_whole():
    name = "/".join(f"layer.{index}" for index in range(20))
    text = rendered(["Node", "Error"], [name, "3.7e-04"], 40)
    assert name in "".join(text.replace("3.7e-04", "").split())
