"""What `--pack` asks of a model's inputs, and the check that a packed graph must pass."""

from pathlib import Path

import numpy as np
import pytest

from modelgym_cli.errors import InputError
from modelgym_cli.graph.io.saving import save_model
from modelgym_cli.graph.packing import rows
from modelgym_cli.graph.source import Source
from modelgym_cli.rewriting.packing import pack
from tests.support.graphs import mlp, rewritten
from tests.support.text_encoders import HEADS, text_encoder


def test_a_model_with_no_mask_is_refused():
    with pytest.raises(InputError, match="none of its inputs is a padding mask"):
        pack(Source.open(mlp("m.onnx")), 24)


@pytest.mark.parametrize("shape", ["batch, 2, past, 8", "batch, 4", "batch, other"])
def test_an_input_that_is_not_per_token_is_refused(shape):
    with pytest.raises(InputError, match="its input 'extra' is"):
        pack(Source.open(text_encoder(inputs=f", float[{shape}] extra")), 24)


def test_a_16_bit_file_is_refused():
    save_model(rewritten(text_encoder())[0], Path("half.onnx"))
    with pytest.raises(InputError, match="it has fp16 nodes"):
        pack(Source.open("half.onnx"), 24)


def test_the_source_stays_as_it_is():
    source = Source.open(text_encoder())
    before = str(source.model)
    pack(source, 24)
    assert str(source.model) == before


def test_the_check_catches_a_head_that_treats_wide_batches_otherwise():
    nodes = f"""{HEADS["mean"][0].replace("y =", "mean =")}
        limit = Constant<value = int64 {{9}}>()
        is_wide = Greater(length, limit)
        y = Where(is_wide, mean, total)"""
    with pytest.raises(InputError, match=r"'y' changes by .* of 2 tokens"):
        pack(Source.open(text_encoder(head=(nodes, HEADS["mean"][1]))), 24)


def test_the_check_catches_texts_that_see_each_other(monkeypatch):
    monkeypatch.setattr(rows, "_LOWEST", np.float32(-5))
    with pytest.raises(InputError, match="'y' changes by"):
        pack(Source.open(text_encoder()), 24)
