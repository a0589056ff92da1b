from pathlib import Path

import pytest

from modelgym_cli import DataOptions, InputError, ShapeSettings
from modelgym_cli.data.text_records import read_records
from modelgym_cli.graph.source import Source
from modelgym_cli.settings.shapes import AxisRange
from tests.data.reading import read
from tests.support import checkpoints, graphs


@pytest.fixture
def text_model():
    checkpoints.tokenizer().save("tokenizer.json")
    return graphs.encoder("m.onnx")


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("a.txt", "the café\n\na cat sat".encode(), None),
        ("a.TXT", "the café\r\na cat sat\r\n".encode("utf-16"), None),
        ("a.txt", "the café\ra cat sat".encode("cp1252"), None),
        ("a.jsonl", b'"the caf\\u00e9"\n{"id": 1, "body": "a cat sat"}\n', None),
        ("a.jsonl", '{"q": "the café", "r": "x"}\n{"q": "a cat sat", "r": "y"}'.encode("utf-8-sig"), "q"),
        ("a.csv", 'id,Text\n1,the café\n,\n2,"a cat\nsat"\n'.encode(), None),
        ("a.csv", "Reviews, May\n\nid;body\n1;the café\n2;a cat sat;\n".encode(), "body"),
        ("a.tsv", "body\tlabel\nthe café\t1\na cat sat\t0\n".encode(), "body"),
    ],
)
def test_text_as_people_save_it(text_model, name, content, column):
    Path(name).write_bytes(content)
    feed = read(text_model, name, column=column)
    assert feed["input_ids"].tolist() == [[2, 4, 12, 3, 0], [2, 5, 6, 8, 3]]
    assert feed["attention_mask"].tolist() == [[1, 1, 1, 1, 0], [1] * 5]


def test_pairs_and_truncation(text_model):
    Path("a.csv").write_text("q,r\nthe cat,a dog\n")
    assert read(text_model, "a.csv", column="q,r")["input_ids"].tolist() == [[2, 4, 6, 3, 5, 7, 3]]
    assert read(text_model, "a.csv", ShapeSettings(seq_len=3), column="q")["input_ids"].tolist() == [[2, 4, 3]]


@pytest.mark.parametrize("batch", [AxisRange(1, 1, 1), AxisRange(1, 4, 4), AxisRange(4, 4, 4)])
@pytest.mark.parametrize(("limit", "count"), [(None, 3), (1, 1), (2, 1), (4, 2)])
def test_truncated_texts_are_counted_without_filler_or_rows_past_the_limit(text_model, batch, limit, count):
    Path("a.txt").write_text("the cat sat\nthe cat\na dog sat\ncat\nthe dog sat\n")
    reader = Source.open(text_model).reader(DataOptions(), ShapeSettings(seq_len=4), batch)
    for _ in range(2):
        list(reader.read("a.txt", limit))
        assert reader.truncated == count


def test_a_pair_that_is_cut_counts_once(text_model, caplog):
    Path("a.csv").write_text("q,r\nthe cat sat,a dog sat\ncat,dog\n")
    reader = Source.open(text_model).reader(DataOptions(column="q,r"), ShapeSettings(seq_len=5))
    list(reader.read("a.csv", warn_truncated=False))
    assert reader.truncated == 1
    assert not caplog.messages


@pytest.mark.parametrize(
    ("length", "warnings"), [(4, ["Texts cut to 4 tokens: 1 of 2 in a.txt. A larger --seq-len keeps more."]), (5, [])]
)
def test_truncation_is_a_warning_that_names_the_flag(text_model, caplog, length, warnings):
    Path("a.txt").write_text("the cat sat\nthe cat\n")
    read(text_model, "a.txt", ShapeSettings(seq_len=length))
    assert caplog.messages == warnings


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "q,r\na,b\n", "Add --column: q, r"),
        ("a.csv", "id,text\n1,the cat, sat\n", "line 2: it has 3 cells"),
        ("a.jsonl", '"a"\n{"q": "a", "r": "b"}', "line 2"),
        ("a.jsonl", '"a"\nthe cat', "line 2, is not JSON"),
        ("a.txt", "\n \n", "no samples"),
    ],
)
def test_ambiguous_text_is_refused(text_model, name, content, message):
    Path(name).write_text(content)
    with pytest.raises(InputError, match=message):
        read(text_model, name)


def test_text_with_no_tokenizer_names_the_flag():
    Path("a.txt").write_text("the cat")
    with pytest.raises(InputError, match="--processor"):
        read(graphs.encoder("m.onnx"), "a.txt")


@pytest.mark.parametrize(
    "content",
    [b"caf\xe9 \x81\x8d", "café\n".encode() * 400_000 + "café\n".encode("cp1252")],
    ids=["in no encoding", "in two"],
)
def test_text_that_cannot_be_decoded_is_refused(content):
    Path("a.txt").write_bytes(content)
    with pytest.raises(InputError, match=r"a\.txt is not text in an encoding that mgym knows"):
        list(read_records(Path("a.txt"), None))
