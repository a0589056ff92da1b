import re
import shlex

import pytest

from modelgym_cli.cli import views
from modelgym_cli.cli.terminal import Terminal
from modelgym_cli.formats.rewrite_report import KeptNode, PrecisionReport
from modelgym_cli.trt.cuda import Gpu
from modelgym_cli.trt.sdk import load_sdk
from tests.support import graphs

HALF_A_SCREEN = 12


def test_a_success_fits_half_a_screen_and_ends_with_a_command_that_works(mgym):
    built = mgym("build", graphs.encoder("my model.onnx", layers=2))
    lines = built.stdout.splitlines()
    assert len(lines) <= HALF_A_SCREEN
    assert (built.stdout + built.stderr).count("input_ids") == 1
    assert "Sizes: batch 1 to 32 (opt 8), sequence 1 to 128 (opt 128)" in lines
    assert "Kept in" not in built.stdout
    words = shlex.split(lines[-1].partition(": mgym ")[2])
    assert words == ["verify", "my model.onnx", "my model.engine"]
    mgym(*words, "--no-engine")


def test_many_tensors_are_counted_and_listed_only_with_v(mgym):
    inputs = ", ".join(f"float[2] x{n}" for n in range(20))
    graphs.write("m.onnx", f"g ({inputs}) => (float[2] y) {{ y = Sum({inputs.replace('float[2] ', '')}) }}")
    brief = mgym("build", "m.onnx").stdout
    assert len(brief.splitlines()) <= HALF_A_SCREEN
    assert "and 17 more (-v lists all)" in brief
    assert "x19" in mgym("build", "m.onnx", "-v").stdout


def test_a_failed_check_suggests_no_next_step(mgym):
    assert (
        "Next" not in mgym("build", graphs.mlp("m.onnx"), "--verify", "--no-engine", "--max-error=1e-9", code=1).stdout
    )


def test_builder_flags_are_read_back_when_given(mgym):
    assert "workspace_bytes" not in mgym("build", graphs.mlp("m.onnx")).stderr
    assert f"workspace_bytes={2**30}" in mgym("build", "m.onnx", "--workspace-gb", 1).stderr


def test_the_nodes_listed_as_kept_are_those_counted(capsys):
    kept = tuple(KeptNode(f"node_{op}", op, "fp32", "a reason") for op in ("Cast", "Div", "Shape", "Sub"))
    report = PrecisionReport(effective="fp16", nodes={"fp16": 5, "fp32": 2}, kept=kept)
    Terminal().show(report, lambda shown: views.precision(shown, every_node=True))
    assert re.findall(r"node_\w+", capsys.readouterr().out) == ["node_Div", "node_Sub"]


def test_a_cnn_in_int8_gets_no_warning_about_transformers_and_its_float_layers_are_headed_so(mgym):
    data = graphs.write_samples("c.npz", graphs.convnet("m.onnx"), count=4)
    built = mgym("build", "m.onnx", "--int8", "--calib-data", data, "--keep-fp32=Gemm", "-v")
    assert "transformer" not in built.stderr
    assert "Left in float" in built.stdout


@pytest.mark.parametrize(("capability", "warns"), [(90, True), (89, False), (None, False)])
def test_a_quantized_transformer_is_warned_of_only_on_a_gpu_that_rtx_does_not_list(capability, warns):
    sdk = load_sdk(None)
    if sdk.name != "rtx":
        pytest.skip("this checks TensorRT-RTX")
    caveat = sdk.quantized_attention_caveat(capability and Gpu("NVIDIA X", capability, 2**30, "13.0"))
    assert ("NVIDIA X" in (caveat or "")) == warns
