import csv
import io
import json
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from modelgym_cli import DataOptions, InputError, PrecisionSettings, ShapeSettings
from modelgym_cli.data.rows import BlankTextError, read_rows
from modelgym_cli.data.sources import Kind, find_samples
from modelgym_cli.data.text_records import read_records
from modelgym_cli.graph.source import Source
from tests.support import checkpoints, graphs


@pytest.fixture
def save(monkeypatch):
    def save(name, content):
        if isinstance(content, dict):
            pq.write_table(pa.table(content), name)
            return Path(name)
        data = content if isinstance(content, bytes) else content.encode()
        if name == "-":
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        else:
            Path(name).write_bytes(data)
        return Path(name)

    return save


def texts(path, column=None):
    return [" + ".join(record) for record in read_records(path, column)]


@pytest.mark.parametrize(
    ("name", "content", "column", "expected"),
    [
        ("a.csv", "text\na, b\nc,d\n", None, ["a, b", "c,d"]),
        ("a.csv", 'text\n"a, b"\n"c", d\nsay "e"\n', None, ["a, b", '"c", d', 'say "e"']),
        ("a.csv", "Report\ntext\na\ntext\nb\n", None, ["a", "text", "b"]),
        ("a.csv", "Reviews, May\nbody,text\nx,a\n", None, ["a"]),
        ("a.csv", "By,Ann\nOn,Monday\nID,Text\n1,a\n,\nID,Text\n2,b\n", None, ["a", "b"]),
        ("a.csv", "Review\nid,review\n1,a\n", "review", ["a"]),
        ("a.csv", "id,type,body\n1,image,a\n2,text,b\n", "body", ["a", "b"]),
        ("a.csv", "Sentence 1;Sentence 2;score\na;b;1\n", None, ["a + b"]),
        ("a.csv", "passage,query\nb,a\n", None, ["a + b"]),
        ("a.csv", "id,text\n1,a\n", "2", ["a"]),
        ("a.csv", "tweet,stars\na,5\n", "1", ["a"]),
        ("a.csv", "0,1\na,b\n", "1", ["b"]),
        ("a.tsv", "a, b\t1\nc, d\t0\n", "1", ["a, b", "c, d"]),
        ("a.tsv", "1\ta\tb\n0\tc\td\n", "2,3", ["a + b", "c + d"]),
        ("a.tsv", 'text\tlabel\n"a\t1\nb\t0\n"c" d\t1\n"e"\t0\n', None, ['"a', "b", '"c" d', '"e"']),
        ("a.tsv", 'text\tlabel\n"a\nb ""c"""\t1\n', None, ['a\nb "c"']),
        ("a.jsonl", '{"id": "1", "premise": "a", "hypothesis": "b"}', None, ["a + b"]),
        ("a.jsonl", '{"body": "a", "tags": ["x"]}\n{"text": null}\n{"content": "b"}', None, ["a", "b"]),
        ("a.json", '["a", "b"]', None, ["a", "b"]),
        ("a.json", '[\n {"text": "a"},\n ["b", "c"]\n]\n', None, ["a", "b + c"]),
        ("a.json", '{"text": "a"}\n{"text": "b"}\n', None, ["a", "b"]),
        ("a.parquet", {"idx": [1, 2, 3], "Sentence": ["a", None, " b"]}, None, ["a", "b"]),
        ("a.parquet", {"n": [1], "tweet": ["a"]}, None, ["a"]),
        ("a.parquet", {"q": ["a"], "r": ["b"]}, "2,1", ["b + a"]),
        ("-", "a, b\r\n\r\ntext\r\n[1] c\r\n", None, ["a, b", "text", "[1] c"]),
        ("-", '\ufeff{"text": "a"}\n"b"\n', None, ["a", "b"]),
        ("-", '["a", "b", "c"]', None, ["a", "b", "c"]),
        ("-", '[{"text": "a"}, {"text": "b"}]', None, ["a", "b"]),
        ("-", '["a", "b"]', None, ["a + b"]),
        ("-", "id,text\n1,a\n", None, ["a"]),
        ("-", "a\t1\nb\t0\n", "1", ["a", "b"]),
    ],
)
def test_the_right_texts_are_read(save, name, content, column, expected):
    path = save(name, content)
    assert find_samples(path) == (Kind.TEXT, [path])
    assert texts(path, column) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,type,body\n1,image,a\n2,text,b\n", "Add --column: id, type, body"),
        ("a.csv", "type,body\nimage,a\n\n\ntext,b\n\n\nvideo,c\n", "Add --column: type, body"),
        ("a.csv", 'id,body\n1,"a\ntext\nb"\n', "Add --column: id, body"),
        ("a.tsv", "id\tbody\n1\ta, text, b\n", "Add --column: id, body"),
        ("a.tsv", "0\tthe cat\n1\ta dog\n", "(?s)no header.*--column 2"),
        ("a.tsv", 'text\tlabel\n"a\t1\nb\t0\nc"\t1\n', "lines 2 to 4 are either one quoted text or rows"),
        ("a.csv", 'text,label\n"a,1\nb,0\n', "line 2: unexpected end"),
        ("a.csv", "query,passage,document\na,b,c\n", "--column query,passage or --column query,document"),
        ("a.jsonl", '{"id": "a1", "n": 1}', "line 1, does not show which column"),
        ("a.jsonl", '{"title": "a", "messages": [{"content": "b"}]}', "Add --column: title, messages"),
        ("a.jsonl", '{"text": "a", "tag": "x"}\n{"tag": "y"}', "line 2, does not show which column"),
        ("a.jsonl", '{"body": null, "author": "x"}', "does not show which column"),
        ("a.json", '["a", "b"', "is not JSON"),
        ("a.txt", "Здравствуйте, добрый день\n".encode("utf-16-le"), "Save it as UTF-8"),
        ("a.parquet", "text\na\n", "Cannot read a.parquet as Parquet"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("a.parquet", {"id": ["a"], "n": [1]}, "Add --column: id, n"),
        ("a.parquet", {"image": [{"bytes": b"x", "path": "a.png"}], "name": ["a"]}, "'image' .* holds images or audio"),
        ("-", b"caf\xe9", "Pipe in UTF-8"),
        ("-", "a cat\n".encode("utf-16-le"), "Pipe in UTF-8"),
    ],
)
def test_what_is_unclear_is_refused_with_its_cause(save, name, content, message):
    with pytest.raises(InputError, match=message):
        texts(save(name, content))


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_whatever_a_csv_writer_quotes_is_read_back(delimiter):
    cells = ['"a" b', "c,; d|\te", "f\n\ng", 'h"', "long " * 40_000 + "i"]
    with Path("a.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("id", "text", "label"), *((1, cell, 0) for cell in cells)])
    rows = [(*row.texts, row.line) for row in read_rows(Path("a.csv"), None)]
    assert rows == list(zip(cells, [2, 3, 4, 7, 8], strict=True))


def test_a_bad_row_is_named_and_the_rest_are_read(save):
    path = save("a.jsonl", 'oops\n\n"a"\n{"text": "b \\ud83d"}\n{"text": 5}\n{"text": " "}\n"c \\ud83d\\ude00"\n')
    rows = list(read_rows(path, None))
    assert [(row.line, row.texts) for row in rows if not row.problem] == [(3, ("a",)), (7, ("c 😀",))]
    assert [row.problem.message for row in rows if row.problem] == [
        "a.jsonl, line 1, is not JSON.",
        "a.jsonl, line 4, holds half of a character, such as an emoji cut in two.",
        "a.jsonl, line 5, holds no text.",
        "a.jsonl, line 6, has a blank text.",
    ]
    assert isinstance(rows[-2].problem, BlankTextError)


def test_a_wrong_column_is_the_files_fault_and_not_each_rows(save):
    with pytest.raises(InputError, match="Did you mean 'body'"):
        next(read_rows(save("a.jsonl", '{"body": "a"}\n' * 200), "bdy"))


@pytest.mark.parametrize(
    ("name", "content", "expected", "warning"),
    [
        ("a.csv", "question,sentence\na,b\n", ["b"], "add --column question,sentence"),
        ("a.csv", "By,Ann\n\nauthor,text\nx,a\n", ["a"], "Line 3 of a.csv is taken as its header"),
        ("a.tsv", 'text\n"a\nb"\n', ["a\nb"], "line 2 of a.tsv joins lines"),
    ],
)
def test_a_likely_reading_comes_with_a_warning(save, caplog, name, content, expected, warning):
    assert texts(save(name, content)) == expected
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "column", "label_column", "expected"),
    [
        ("a.csv", "text,Label,score\na, x,1\nb,,2\n", None, "label", ["x", None]),
        ("a.csv", "sentence1,sentence2,score\na,b,0.5\n", None, "label", ["0.5"]),
        ("a.tsv", "a\t1\nb\t0\n", "1", "2", ["1", "0"]),
        ("a.jsonl", '{"text": "a", "y": 0}', None, "y", [0]),
        ("a.parquet", {"text": ["a"], "labels": [[1, 2]]}, None, "label", [[1, 2]]),
    ],
)
def test_labels(save, name, content, column, label_column, expected):
    assert [row.label for row in read_rows(save(name, content), column, label_column=label_column)] == expected


def test_two_usual_labels_are_not_chosen_between(save):
    with pytest.raises(InputError, match="Add --label-column: text, class, score"):
        list(read_rows(save("a.csv", "text,class,score\na,1,2\n"), None, label_column="label"))


def test_the_hubs_class_numbers_carry_their_names():
    features = {"label": {"names": ["bad", "good"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table({"text": ["a", "b"], "label": [1, -1]}, metadata=metadata), "a.parquet")
    known, withheld = read_rows(Path("a.parquet"), None, label_column="label")
    assert (known.label, known.label.name, withheld.label) == (1, "good", None)


def test_a_folder_of_shards_is_read_in_order(save, caplog):
    Path("set").mkdir()
    save("set/README.md", "About")
    shards = [save(f"set/train-{index}.parquet", {"text": ["a"] * 1500}) for index in range(2)]
    assert find_samples(Path("set")) == (Kind.TEXT, shards)
    assert [row.line for row in read_rows(shards[0], None)] == list(range(1, 1501))
    assert not caplog.text
    save("set/test-0.parquet", {"text": ["b"]})
    find_samples(Path("set"))
    assert "the splits test, train" in caplog.text


def test_streamed_input_is_not_taken_for_empty_the_second_time(save):
    path = save("-", "a\n")
    assert texts(path) == ["a"]
    with pytest.raises(InputError, match="read already"):
        texts(path)


def test_samples_from_standard_input_can_be_read_twice(save):
    checkpoints.tokenizer().save("tokenizer.json")
    reader = Source.open(graphs.encoder("m.onnx")).reader(DataOptions(), ShapeSettings())
    save("-", "the cat\n")
    for _ in range(2):
        assert [feed["input_ids"].tolist() for feed in reader.read("-")] == [[[2, 4, 6, 3]]]
    assert "--calib-data=-" in "=".join(PrecisionSettings("int8", calib_data="-").to_flags())
