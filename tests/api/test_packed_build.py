"""`build --pack`: its profiles, its manifest, and what other commands make of the engine."""

import json
from pathlib import Path

import pytest

from modelgym_cli import ShapeSettings
from modelgym_cli.api.build.packed import PackedBuild
from modelgym_cli.formats.manifest import read_manifest
from modelgym_cli.graph.source import Source
from modelgym_cli.rewriting.packing import pack
from modelgym_cli.settings.build import BuildSpec
from modelgym_cli.tensors.resolving import resolve_profiles
from tests.support.text_encoders import HEADS, WIDTH, text_encoder

SMALL = ("--seq-len=32", "--max-batch=2")


def both_outputs(head="mean", mask_type="int64"):
    return text_encoder(head=HEADS[head], outputs=f", float[batch, sequence, {WIDTH}] h", mask_type=mask_type)


def plan_profiles(**shapes):
    source = Source.open(both_outputs())
    spec = BuildSpec(shapes=ShapeSettings(seq_len=32, pack=True, **shapes))
    build = PackedBuild.of(spec, source.signature, resolve_profiles(source.signature, spec.shapes))
    return build.plan_profiles(pack(source, 32).signature)


@pytest.mark.parametrize(
    ("shapes", "ladder"),
    [
        ({}, [1, 4, 8, 12, 16, 32]),
        ({"max_batch": 100}, [1, 4, 8, 12, 16, 32, 64, 100]),
        ({"max_batch": 1}, []),
        ({"pins": [{"batch": 9}, {"batch": 3}]}, [3, 9]),
    ],
)
def test_the_ladder(shapes, ladder):
    general, *exact = plan_profiles(**shapes)
    most = shapes.get("max_batch", 32)
    assert (general["input_ids"].min, general["input_ids"].max) == ((1, 32), (most, 32))
    assert [(each["input_ids"].min[0], each["input_ids"].max[0]) for each in exact] == [(n, n) for n in ladder]
    assert [(each["mgym.tokens"].min[0], each["mgym.tokens"].max[0]) for each in exact] == [(1, 4 * n) for n in ladder]


def test_a_packed_engine_is_described_as_the_padded_model(mgym):
    model = both_outputs()
    built = mgym("build", model, "--pack", *SMALL, "--verify", "--no-engine")
    assert "Packed: up to 2 rows of 32 tokens" in built.stdout
    manifest, signature = read_manifest(Path("m.engine")), Source.open(model).signature
    assert (manifest.inputs, manifest.outputs) == (signature.inputs, signature.outputs)
    assert [profile["input_ids"].max for profile in manifest.profiles] == [(8, 32)]
    assert [spec.name for spec in manifest.packing.outputs] == ["y", "h.packed"]
    assert manifest.packing.ladder == (1, 2)

    assert "Unchanged" in mgym("build", model, "--pack", *SMALL, "--skip-unchanged").stdout
    assert "is a packed engine" in mgym("package", "m.engine", "--triton", "repository", code=2).stderr
    assert "--locate does not work" in mgym("verify", model, "m.engine", "--no-engine", "--locate", code=2).stderr

    assert "Built" in mgym("build", model, *SMALL, "--skip-unchanged").stdout
    assert "packing" not in json.loads(Path("m.engine.json").read_text())
    assert "is not packed" in mgym("verify", model, "m.engine", "--no-engine", "--pack", code=2).stderr


@pytest.mark.parametrize("flags", [["--precision=bf16"], ["--precision=int8", "--weights-only"], ["--no-optimize"]])
def test_the_packed_graph_verifies_with_no_engine(mgym, flags):
    assert mgym("verify", both_outputs("first"), "--no-engine", "--pack", *SMALL, *flags, "--json").json["passed"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--precision=int8", "--calib-data=m.onnx"], "does not work with calibration"),
        (["--weakly-typed"], "does not work with --weakly-typed"),
        (["--pin=batch=2,sequence=16"], "a pin is up to 32 rows of 32 tokens"),
        (["--seq-len=4"], "too short to pack"),
    ],
)
def test_settings_that_do_not_go_with_it(mgym, flags, message):
    assert message in mgym("build", both_outputs(), "--pack", "--seq-len=32", *flags, code=2).stderr
    assert not Path("m.engine").exists()


@pytest.mark.gpu
@pytest.mark.parametrize(("head", "mask_type"), [("first", "int64"), ("mean", "bool")])
def test_a_packed_engine_passes_verify(mgym, head, mask_type):
    mgym("build", both_outputs(head, mask_type), "--pack", *SMALL)
    result = mgym("verify", "m.onnx", "--json").json
    assert result["passed"]
    assert result["engine_ran"]


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "model_class", "pooling"),
    [
        pytest.param("bert", "BertModel", "pooling_mode_mean_tokens", id="bert"),
        pytest.param("bert", "BertForSequenceClassification", None, id="reranker"),
        pytest.param("bert", "BertForTokenClassification", None, id="tagger"),
        pytest.param("distilbert", "DistilBertForSequenceClassification", None, id="distilbert"),
        pytest.param("roberta", None, None, id="roberta"),
        pytest.param("mpnet", None, "pooling_mode_mean_tokens", id="mpnet"),
        pytest.param("modernbert", None, None, id="modernbert"),
        pytest.param("deberta-v2", None, None, id="deberta"),
        pytest.param("qwen3", "Qwen3Model", "pooling_mode_lasttoken", id="causal"),
    ],
)
def test_exported_encoders_pass_verify(mgym, architecture, model_class, pooling):
    from tests.support import checkpoints

    folder = checkpoints.save("model", architecture, model_class)
    if pooling:
        checkpoints.add_pooling(folder, pooling)
    if architecture == "bert":
        # It gives the model token types, which a pair of texts needs.
        checkpoints.add_tokenizer(folder)
    mgym("export", folder, "-o", "m.onnx")
    # ModernBERT's window reaches 64 tokens to each side, so these rows are longer than that.
    mgym("build", "m.onnx", "--pack", "--seq-len=128", "--max-batch=4", "--pin=batch=4")
    result = mgym("verify", "m.onnx", "--json").json
    assert result["passed"]
    assert {"engine", "neighbours", "company"} <= {stage["name"] for stage in result["stages"]}
