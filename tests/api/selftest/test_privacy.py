import socket

import pytest

from modelgym_cli.api.selftest.privacy import anonymous


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("No such file: '/data/Top Secret/m.onnx'.", "No such file: <path>."),
        ("cannot load /home/Ann Lee/lib/x.so now", "cannot load <path> now"),
        ("in ~/work, ../venv/a.py and lib/b.so", "in <path> <path> and <path>"),
        ("LD_LIBRARY_PATH=/opt/a:/opt/b is set", "<path> is set"),
        ("ALEE on gpu-7.corp.example, or GPU-7", "<name> on <name>, or <name>"),
        ("pytest-of-alee and ann@other.example", "pytest-of-<name> and <address>"),
        ("Q/DQ and I/O in 'logits' are stalee", "Q/DQ and I/O in 'logits' are stalee"),
    ],
)
def test_names_and_paths_are_taken_out(monkeypatch, text, expected):
    monkeypatch.setenv("USER", "alee")
    monkeypatch.setenv("HOME", "/home/Ann Lee")
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu-7.corp.example")
    assert anonymous(text) == expected
