from pathlib import Path

import pytest

from modelgym_cli import InputError
from modelgym_cli.data.labelled.beir import find_judgements, read_beir


def read(qrels):
    Path("qrels").mkdir()
    Path("corpus.jsonl").write_text('{"_id": "7", "title": "Wings", "text": "lift"}\n{"_id": 8, "text": "drag"}')
    Path("queries.jsonl").write_text('{"_id": "1", "text": "why"}\n\n{"_id": "2", "text": "not judged"}')
    Path("qrels/train.tsv").write_text("2\t8\t1")
    Path("qrels/test.tsv").write_text(qrels)
    return read_beir(find_judgements(Path()))


@pytest.mark.parametrize(
    "qrels",
    [
        "query-id\tcorpus-id\tscore\n1\t7\t2\n1\t8\t0\n",
        "1\t7\t2\n\n1\t8\t0",
        "1 0 7 2\n1 0 8 0",
        'Judgements\n\nScore;Query_ID;Note;Corpus ID\n2;1;a note;"7"\n0;1;;8\n;;;',
    ],
)
def test_judgements_as_people_save_them(qrels):
    collection = read(qrels)
    assert collection.judgements == {"1": {"7": 2, "8": 0}}
    assert (collection.queries, collection.documents) == ({"1": "why"}, {"7": "Wings lift", "8": "drag"})


@pytest.mark.parametrize(
    ("qrels", "message"),
    [
        ("1\t7\tn/a\n1\t8\t1", "line 1, is not a judgement"),
        ("query-id\tcorpus-id\tscore\n1\t7\n1\t8\t1", "line 2, is not a judgement"),
        ("1\t7\t0", "marks no document as relevant"),
        ("3\t7\t1", "queries.jsonl lacks: 3"),
        ("1\td7\t1", "none of the documents"),
    ],
)
def test_judgements_that_do_not_fit(qrels, message):
    with pytest.raises(InputError, match=message):
        read(qrels)
