from html.parser import HTMLParser
from pathlib import Path

import onnx

from tests.support import graphs

NAME = '<script src="x">&[b]é'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.attributes = set()
        self.text = ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def checked(path):
    """Check that a page is self-contained and has its parts in order, and return its text."""
    page = Page(path)
    assert "script" not in page.tags
    assert not page.attributes & {"src", "href"}
    assert page.tags.index("h1") < page.tags.index("svg") < page.tags.index("table")
    return page.text


def test_a_verify_report_keeps_names_as_text_and_never_outlives_a_later_error(mgym):
    model = onnx.load(graphs.mlp("m.onnx"))
    model.graph.output[0].name = model.graph.node[-1].output[0] = NAME
    onnx.save(model, "m.onnx")
    mgym("verify", "m.onnx", "--no-engine", "--report", "r.html")
    assert NAME in checked("r.html")
    assert "Passed, with no engine run" in checked("r.html")
    mgym("verify", "m.onnx", "--no-engine", "--atol", "0", "--report", "r.html", code=1)
    assert "Failed" in checked("r.html")
    mgym("verify", "m.onnx", "gone.engine", "--report", "r.html", code=2)
    assert "Not checked" in Page("r.html").text


def test_a_bench_report(mgym):
    mgym("bench", graphs.mlp("<b>.onnx"), "--runs", 5, "--report", "r.html")
    assert "<b>.onnx" in checked("r.html")
    assert "Throughput by batch size" in checked("r.html")
