from functools import partial

import numpy as np
import pytest
import transformers

from modelgym_cli import InputError, verify
from modelgym_cli.export.original import pytorch_runner
from modelgym_cli.export.torch_timing import TorchRunner
from modelgym_cli.graph.source import Source
from modelgym_cli.tensors.runner import Runner, check_interface
from tests.export.helpers import Forward
from tests.support import checkpoints, graphs


def test_against_adds_pytorch_as_the_first_stage(mgym):
    mgym("export", checkpoints.save("bert"))
    flags = ("--no-engine", "--max-batch", 4, "--json")
    stages = mgym("verify", "model.onnx", "--against", "bert", *flags).json["stages"]
    assert [stage["name"] for stage in stages] == ["source", "graph"]
    changed = transformers.AutoModelForSequenceClassification.from_pretrained("bert")
    changed.classifier.weight.data *= 1.05
    changed.save_pretrained("changed")
    assert mgym("verify", "model.onnx", "--against", "changed", *flags, code=1).json["blame"] == ["export"]
    assert verify("model.onnx", no_engine=True, against=changed).blame == ("export",)


@pytest.mark.parametrize("make_runner", [pytorch_runner, partial(TorchRunner, device=0, compiled=False)])
def test_the_pytorch_wrappers_are_runners(make_runner):
    source = Source.open(graphs.mlp("mlp.onnx"))
    runner = make_runner(Forward(lambda x: {"logits": 2 * x[:, :10]}), source)
    assert isinstance(runner, Runner)
    check_interface(source.signature, runner, "PyTorch")
    outputs = runner.run({"x": np.ones((3, 64), np.float32)}, poison_outputs=True)
    np.testing.assert_array_equal(outputs["logits"], np.full((3, 10), 2))
    assert outputs["logits"].dtype == runner.outputs[0].dtype


def test_outputs_that_match_by_neither_name_nor_count_are_refused():
    runner = pytorch_runner(Forward(lambda x: (x, x)), Source.open(graphs.mlp("mlp.onnx")))
    with pytest.raises(InputError, match="the --against model gives output_0, output_1"):
        runner.run({"x": np.ones((3, 64), np.float32)})
