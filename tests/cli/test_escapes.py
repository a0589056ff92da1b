"""Control characters in the user's names are shown, and never obeyed."""

import io
import logging
import re
import sys
from pathlib import Path

import onnx
import pytest
from rich.text import Text

from modelgym_cli import InputError, progress
from modelgym_cli.cli import views
from modelgym_cli.cli.terminal import Terminal
from modelgym_cli.files.escapes import printable
from tests.support import graphs

NAME = "a\x1b[2J\x07\x7f\x9b\u202e\u2066\rb\nPassed"
SHOWN = r"a\x1b[2J\x07\x7f\x9b\u202e\u2066\rb\nPassed"
LOG = logging.getLogger("modelgym_cli.test")


def check_harmless(text):
    assert r"a\x1b[2J" in text
    assert not re.search("a\x1b\\[2J|[\x07\x7f\x9b\u202e\u2066]|\rb", text)
    assert "\nPassed" not in text


@pytest.fixture
def model():
    proto = onnx.load(graphs.mlp("m.onnx"))
    proto.graph.output[0].name = proto.graph.node[-1].output[0] = proto.graph.node[0].name = NAME
    proto.producer_name = NAME
    onnx.save(proto, "m.onnx")
    return "m.onnx"


@pytest.fixture(params=["pipe", "terminal"])
def screen(request, monkeypatch):
    """A function that makes a verbose Terminal, and returns it with the stream that gets all that it writes."""
    stream = io.StringIO()
    stream.isatty = lambda: request.param == "terminal"
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")

    def make():
        monkeypatch.setattr(sys, "stdout", stream)
        monkeypatch.setattr(sys, "stderr", stream)
        return Terminal(verbose=True), stream

    return make


def test_ordinary_text_in_any_script_is_left_alone():
    text = "café кот 猫 שלום می\u200cخواهم 👩\u200d💻 C:\\models"  # noqa: RUF001
    assert printable(text) == text


def test_results_show_escapes_and_json_keeps_the_name(mgym, model):
    for command in (["inspect", "--layers"], ["verify", "--no-engine", "--report", "r.html"]):
        output = mgym(*command, model).stdout
        assert SHOWN in output
        check_harmless(output)
    assert SHOWN in Path("r.html").read_text()
    check_harmless(Path("r.html").read_text())
    assert mgym("inspect", model, "--json").json["outputs"][0]["name"] == NAME


def test_an_error_and_its_traceback_show_escapes(mgym, model):
    outcome = mgym("inspect", NAME, "-v", "--json", code=2)
    assert "Traceback" in outcome.stderr
    check_harmless(outcome.stderr)
    assert NAME in outcome.json["error"]["message"]
    mgym("verify", model, NAME, "--report", "r.html", code=2)
    check_harmless(Path("r.html").read_text())


@pytest.mark.parametrize(
    "part", [NAME, Text(NAME), views.headline("Built", NAME), views.table([NAME], [[NAME]])], ids=type
)
def test_each_kind_of_result_is_escaped(screen, part):
    terminal, stream = screen()
    terminal.show(None, lambda _: [part])
    check_harmless(stream.getvalue())


@pytest.mark.parametrize("level", [logging.DEBUG, logging.INFO, logging.WARNING])
def test_logs_are_escaped(screen, level):
    terminal, stream = screen()
    with terminal.watching():
        LOG.log(level, "In %s.", NAME)
    check_harmless(stream.getvalue())


def test_progress_is_escaped(screen):
    terminal, stream = screen()
    with terminal.watching(), progress.task(f"Writing {NAME}"):
        pass
    check_harmless(stream.getvalue())


def test_hints_and_causes_are_escaped(screen):
    terminal, stream = screen()
    error = InputError(NAME, NAME)
    error.__cause__ = ValueError(NAME)
    terminal.show_traceback(error)
    terminal.fail(error.message, error.hint)
    check_harmless(stream.getvalue())


def test_what_other_libraries_print_is_escaped(screen):
    terminal, stream = screen()
    with terminal.watching():
        sys.stderr.write(NAME.replace("\n", " "))
    check_harmless(stream.getvalue())


def test_a_repeated_warning_is_shown_once(screen):
    terminal, stream = screen()
    with terminal.watching():
        for text in ("first", "second", "first"):
            LOG.warning(text)
    assert re.findall("first|second", stream.getvalue()) == ["first", "second"]
