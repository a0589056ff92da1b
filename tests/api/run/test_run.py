"""`mgym run`: its formats, bad samples, and how it ends."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from PIL import Image

from tests.support import answering, graphs
from tests.support.answering import write_lines

RUN = [sys.executable, "-m", "modelgym_cli", "run"]
TOKEN_VECTORS = ", float[batch, sequence, 32] h"


def read_records(name):
    if name.endswith(".parquet"):
        rows = pyarrow.parquet.read_table(name).to_pylist()
        return [{key: value for key, value in row.items() if value is not None} for row in rows]
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def test_an_array_with_its_counts(mgym):
    texts = [*answering.sentences(800), "a " * 22, "a " * 23]
    data = write_lines("t.txt", ["", *texts[:5], "  ", *texts[5:], ""])
    outcome = mgym("run", answering.encoder(), "--data", data, "-o", "v.npy", "--json")
    np.testing.assert_allclose(np.load("v.npy"), answering.each_alone(texts), atol=1e-5)
    counts = {key: outcome.json[key] for key in ("output", "samples", "truncated", "blank_lines", "failed")}
    assert counts == {"output": "v.npy", "samples": 802, "truncated": 1, "blank_lines": 3, "failed": 0}
    assert outcome.json["samples_per_second"] > 0
    assert "1 of 802 samples were cut to 24 tokens" in outcome.stderr
    assert "3 skipped" in outcome.stderr


def test_blank_rows_of_a_table_are_counted(mgym):
    data = write_lines("t.csv", ["id,text", '1,"a\n\nb"', ",", "", "2,c"])
    result = mgym("run", answering.encoder(), "--data", data, "-o", "v.npy", "--json").json
    assert (result["samples"], result["blank_lines"]) == (2, 2)


@pytest.mark.parametrize("output", ["o.jsonl", "o.parquet"])
def test_records(mgym, output):
    texts = answering.sentences(300)
    mgym("run", answering.encoder(outputs=TOKEN_VECTORS), "--data", write_lines("t.txt", texts), "-o", output)
    records = read_records(output)
    assert [record["index"] for record in records] == list(range(300))
    for name in ("y", "h"):
        for record, expected in zip(records, answering.each_alone(texts, name), strict=True):
            np.testing.assert_allclose(record[name], expected, atol=1e-5)


def test_parquet_knows_the_type_of_entities_before_it_has_seen_one(mgym):
    answering.write_json("config.json", {"id2label": {0: "O", 1: "B-X"}})
    model = answering.lookup(np.eye(20)[:, [5, 4]] * 99, "batch, sequence, 2")
    mgym("run", model, "--task", "ner", "--data", write_lines("t.txt", ["b"] * 300 + ["b a"]), "-o", "o.parquet")
    assert read_records("o.parquet")[-1]["entities"] == [{"label": "X", "score": 1, "start": 2, "end": 3, "text": "a"}]


@pytest.mark.parametrize(("name", "line"), [("t.txt", " \t b a"), ("t.jsonl", '{"text": " \\n b a"}')])
def test_spans_count_the_space_before_a_text(mgym, name, line):
    answering.write_json("config.json", {"id2label": {0: "O", 1: "B-X"}})
    model = answering.lookup(np.eye(20)[:, [5, 4]] * 99, "batch, sequence, 2")
    [entity] = mgym("run", model, "--task", "ner", "--data", write_lines(name, [line])).json["entities"]
    assert (entity["start"], entity["end"]) == (5, 6)


@pytest.mark.parametrize("flags", [("-o", "o.npz"), ("-o", "o.npy", "--output-name", "h")])
def test_rows_of_tokens_are_padded_to_the_longest(mgym, flags):
    texts = [*answering.sentences(256, longest=3), *answering.sentences(512, longest=9), "a"]
    mgym("run", answering.encoder(outputs=TOKEN_VECTORS), "--data", write_lines("t.txt", texts), *flags)
    written = np.load(flags[1])
    expected = [np.pad(rows, [(0, 11 - len(rows)), (0, 0)]) for rows in answering.each_alone(texts, "h")]
    np.testing.assert_allclose(written["h"] if flags[1] == "o.npz" else written, expected, atol=1e-5)


def test_a_bad_row_stops_the_run_and_keeps_the_old_output(mgym):
    data = write_lines("t.jsonl", ['"a"'] * 900 + ["{oops", '"b"'])
    Path("v.npy").write_text("old")
    outcome = mgym("run", answering.encoder(), "--data", data, "-o", "v.npy", code=2)
    assert "t.jsonl, line 901" in outcome.stderr
    assert "--keep-going" in outcome.stderr
    assert Path("v.npy").read_text() == "old"
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize("output", ["o.npy", "o.npz", "o.jsonl", "o.parquet"])
def test_keep_going(mgym, output):
    # Windows of two, of which the first and the third have no good sample.
    Path("images").mkdir()
    is_good = [False, False, True, False, False, False, True]
    for index, good in enumerate(is_good):
        Image.new("RGB", (40, 40), (30 * index, 0, 0)).save(f"images/{index}.png")
        if not good:
            Path(f"images/{index}.png").write_text("not an image")
    flags = ("--mean=0.5", "--std=0.5", "--batch-size=2", "--keep-going", "--json")
    result = mgym("run", graphs.convnet("m.onnx"), "--data", "images", "-o", output, *flags).json
    assert (result["samples"], result["failed"]) == (7, 5)
    if output.startswith("o.np"):
        [array] = np.load(output).values() if output == "o.npz" else [np.load(output)]
        assert np.isnan(array[~np.array(is_good)]).all()
        pixels = np.full((1, 3, 32, 32), -1, np.float32)
        pixels[:, 0] = 180 / 127.5 - 1
        np.testing.assert_allclose(array[6:], *graphs.run_exact("m.onnx", image=pixels).values(), atol=1e-4)
    else:
        records = read_records(output)
        assert [record["file"] for record in records] == [f"images/{index}.png" for index in range(7)]
        assert ["error" not in record for record in records] == is_good


@pytest.mark.parametrize("batch", ["batch", 4])
def test_arrays_as_data(mgym, batch):
    rows = graphs.samples(graphs.mlp("dynamic.onnx"), count=37)["x"]
    np.save("x.npy", rows.astype(np.float64))
    mgym("run", graphs.mlp("m.onnx", batch=batch), "--data", "x.npy", "-o", "o.npy")
    np.testing.assert_allclose(np.load("o.npy"), *graphs.run_exact("dynamic.onnx", x=rows).values(), atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-o o.csv", "does not write results to a file like o.csv"),
        ("-o o.npy", "Pick one with --output-name"),
        ("-o o.npy --output-name hh", "no output 'hh'"),
        ("--json", "cannot share standard output"),
        ("--task embeding", "Did you mean 'embedding'"),
        ("--task raw --normalize", "--normalize is for embedding"),
        ("--batch-size 0", "--batch-size is 0"),
        ("--seq-len 2", "no room for a text"),
        ("--data blank.txt -o o.npz", "blank.txt holds no samples"),
        ("--data t.jsonl -o t.jsonl", "also an input"),
        ("--data x.npy", "one unnamed array"),
        ("--data x.png", "samples are images, and this model takes text"),
    ],
)
def test_bad_requests(mgym, flags, cause):
    model = answering.encoder(outputs=TOKEN_VECTORS)
    write_lines("blank.txt", [""])
    np.save("x.npy", np.zeros(3))
    Image.new("RGB", (4, 4)).save("x.png")
    data = write_lines("t.jsonl", ['"a"'])
    assert cause in mgym("run", model, "--data", data, *flags.split(), code=2).stderr
    assert not list(Path().glob("*o.*"))


def test_a_filter_with_no_torch_whose_reader_leaves():
    data = write_lines("t.txt", answering.sentences(5000))
    command = [sys.executable, "-X", "importtime", *RUN[1:], answering.encoder(), "--data", "-", "-q"]
    with Path(data).open() as stdin, Path("log").open("w") as log:
        process = subprocess.Popen(command, stdin=stdin, stdout=subprocess.PIPE, stderr=log)
    assert json.loads(process.stdout.readline())["index"] == 0
    process.stdout.close()
    assert process.wait(60) == 0
    lines = Path("log").read_text().splitlines()
    assert all(line.startswith("import time:") for line in lines)
    imported = {line.split()[-1].partition(".")[0] for line in lines}
    assert "tokenizers" in imported
    assert not imported & {"torch", "transformers"}


def test_ctrl_c_leaves_nothing():
    command = [*RUN, answering.encoder(), "--data", "-", "-o", "out/v.npy"]
    # A shell makes its background jobs, and so their children, ignore Ctrl-C.
    hear = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True, preexec_fn=hear
    ) as process:
        process.stdin.write("a b\n" * 10_000)
        process.stdin.flush()
        while not list(Path("out").glob(".*.partial")):
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert "Interrupted" in process.stderr.read()
    assert not list(Path("out").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("output", ["o.npy", "o.npz", "o.jsonl", "o.parquet"])
def test_ten_times_the_input_takes_no_more_memory(output):
    model, texts = answering.encoder(), answering.sentences(1000)
    # A child's peak counts that of the process which started it, so a small process starts it.
    measure = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)"
    peaks = []
    for times in (20, 200):
        command = [*RUN, os.fspath(model), "--data", write_lines("t.txt", texts * times), "-o", output]
        lines = subprocess.check_output([sys.executable, "-c", measure, *command], text=True).splitlines()
        assert f"{times * 1000} samples" in lines[0]
        peaks.append(int(lines[1]))
    print(output, peaks)
    assert peaks[1] < 1.1 * peaks[0]


def test_the_output_cannot_be_what_is_redirected_in():
    data = Path(write_lines("t.jsonl", ['"a b"']))
    command = [*RUN, answering.encoder(), "--data", "-", "-o", data]
    with data.open() as file:
        result = subprocess.run(command, stdin=file, capture_output=True, text=True)
    assert result.returncode == 2 and "is also an input" in result.stderr
    assert data.read_text() == '"a b"\n'
