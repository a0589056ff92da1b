"""Searches over texts of mixed length."""

import pytest

from modelgym_cli import ShapeSettings, tune
from modelgym_cli.tuning import candidates
from tests.support.text_encoders import HEADS, WIDTH, text_encoder
from tests.tuning.helpers import texts

pytestmark = pytest.mark.gpu


def search(model, monkeypatch, names):
    """Search among only these candidates, and return them by name with the result."""
    first_round = candidates.first_round

    def only_these(*arguments, **keywords):
        return {name: spec for name, spec in first_round(*arguments, **keywords).items() if name in names}

    monkeypatch.setattr(candidates, "first_round", only_these)
    feed = texts(range(2, 30), 32)
    feed["input_ids"] %= 20
    result = tune(model, data=[feed], shapes=ShapeSettings(max_batch=2, seq_len=32))
    return {each.name: each for each in result.candidates}, result


def test_a_packed_candidate_is_built_checked_and_timed(monkeypatch):
    found, result = search(text_encoder(head=HEADS["mean"]), monkeypatch, ["fp16", "fp16 packed"])
    assert found["fp16 packed"].status in ("won", "slower")
    assert found["fp16 packed"].error < 0.01
    assert found["fp16 packed"].latency_ms > 0
    assert ("--pack" in result.command) == (result.winner.name == "fp16 packed")


def test_a_refusal_to_pack_costs_only_that_candidate(monkeypatch):
    sees_padding = ("y = ReduceMean<axes = [1], keepdims = 0>(h)", f"batch, {WIDTH}")
    found, result = search(text_encoder(head=sees_padding), monkeypatch, ["fp16", "fp16 pinned", "fp16 packed"])
    assert found["fp16 packed"].status == "failed"
    assert "pack" in found["fp16 packed"].reason
    assert result.winner.name in ("fp16", "fp16 pinned")
