from pathlib import Path

import pytest

from modelgym_cli.files import text
from modelgym_cli.files.text import open_text

WESTERN = [
    "the café\n",
    "é\n",
    "£5\n",
    "ÉTÉ À\n",
    "Où est l\u2019hôtel ? Ça coûte 5 €.\n",
    "„Größe“ für 3 € über Äpfel\n",
    "¿Qué? ¡El niño pagó “20 €”!\n",
]
OTHER = ["ok 😀\n", "日本語のテキスト\n", "Привет мир\n", "# coding: latin-1\ncafé\n"]
UNMARKED = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


def read(content):
    Path("a.txt").write_bytes(content)
    with open_text(Path("a.txt")) as file:
        return file.read()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line", WESTERN + OTHER)
def test_unicode_is_read_without_a_warning(line, encoding, caplog):
    assert read(line.encode(encoding)) == line
    assert not caplog.text


@pytest.mark.parametrize("line", WESTERN)
def test_windows_1252_is_read_with_a_warning(line, caplog):
    assert read(line.encode("cp1252")) == line
    assert "read as Windows-1252" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_stray_zero_byte_does_not_change_the_encoding(encoding):
    content = "the café costs 5 €\0\n"
    assert read(content.encode(encoding)) == content


@pytest.mark.parametrize("encoding", UNMARKED)
@pytest.mark.parametrize("content", ["the café\n", "x 2.5\n", "".join(WESTERN)])
def test_wide_encodings_need_no_byte_order_mark(content, encoding, caplog):
    assert read(content.encode(encoding)) == content
    assert f"read as {encoding.upper()}" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le"])
def test_a_large_file_whose_head_is_ascii(encoding):
    content = "the cat sat\n" * 200_000 + "the café costs 5 €\n"
    assert read(content.encode(encoding)).splitlines()[-2:] == ["the cat sat", "the café costs 5 €"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
@pytest.mark.parametrize("shift", range(12))
def test_a_head_that_ends_inside_a_character(shift, encoding, monkeypatch):
    monkeypatch.setattr(text, "_SAMPLE_BYTES", 64)
    content = "a" * shift + "é€😀" * 40
    assert read(content.encode(encoding)) == content


@pytest.mark.parametrize("content", [b"caf\xe9 \x81\x8d", "the cat".encode("utf-16")[:-1]])
def test_bytes_that_are_no_text_are_refused(content):
    with pytest.raises(UnicodeError, match="not text in UTF-8"):
        read(content)
