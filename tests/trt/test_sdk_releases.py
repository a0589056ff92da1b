"""Runs mgym's build and run code against the real bindings of TensorRT 10.3, 10.16 and 11.4."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT

BINDINGS = [
    "tensorrt-cu12-bindings==10.3.0",
    "tensorrt-cu13-bindings==10.16.1.11",
    "tensorrt-cu13-bindings==11.4.0.106",
]
# The bindings import once empty libraries define these.
SYMBOLS = [
    *(f"create{name}_INTERNAL" for name in ("InferBuilder", "InferRefitter", "InferRuntime", "NvOnnxParser")),
    *("createNvOnnxParserRefitter_INTERNAL", "getNvOnnxParserVersion", "getBuilderPluginRegistry"),
    *("getPluginRegistry", "initLibNvInferPlugins"),
]
# The tests that call the bindings, and are quick on a CPU.
OF_THE_BINDINGS = [
    "tests/support/stand_in/scenarios.py",
    "tests/trt/runtime/test_context_pool.py",
    "tests/trt/runtime/test_dlpack.py",
    "tests/trt/runtime/test_engine.py",
    "tests/trt/runtime/test_kernel_cache.py",
    "tests/trt/runtime/test_plan.py",
    "tests/trt/test_build_and_verify.py",
    "tests/settings/test_builder.py",
    "tests/api/verify/test_dequantization.py::test_an_engines_rows_are_checked_though_the_files_depend_on_each_other",
    "tests/api/bench/test_backends.py",
    "tests/api/inspect/test_engines.py",
    "tests/trt/runtime/test_pad_up.py::test_only_an_engine_with_a_ladder_pads",
]
# Those of what is built on top, which no release changes.
OF_THE_COMMANDS = [
    "tests/trt/runtime/test_packed.py",
    "tests/trt/runtime/test_pad_up.py",
    "tests/tensors/test_multiples.py::test_an_engine_knows_its_multiples_without_a_manifest",
    "tests/tensors/test_multiples.py::test_a_ragged_run_pads_to_the_multiple",
    "tests/graph/speed/test_tanh_forms.py::test_an_engine_is_right_at_every_fp16_value",
    "tests/graph/speed/test_tanh_forms.py::test_a_transformer_with_it_passes_verify",
    "tests/api/test_edits.py::test_run_holds_samples_to_a_frozen_value",
    "tests/api/test_engine_io.py::test_an_engine_takes_pixels",
    "tests/api/test_engine_io.py::test_eval_scores_images_and_the_sources_arrays[engine]",
    "tests/api/test_engine_io.py::test_an_engine_with_another_mean_than_its_manifest_fails",
    "tests/api/test_engine_io.py::test_only_an_engine_built_for_fp16_rounds_its_inputs",
    "tests/api/test_edits.py::test_an_edited_engine_is_verified_and_timed",
    "tests/api/test_packed_build.py::test_a_packed_engine_passes_verify",
    "tests/api/verify/test_advice.py::test_a_stale_engine_that_fails_is_to_be_built_again",
    "tests/api/pipeline/test_pipeline.py::test_an_engine_that_was_copied_alone",
    "tests/api/pipeline/test_pipeline.py::test_an_engine_refuses_tokens_past_its_table",
    "tests/api/pipeline/test_pipeline.py::test_an_engine_keeps_its_mean_and_std",
    "tests/api/pipeline/test_pipeline.py::test_the_engine_of_a_foreign_encoder_still_knows_how_to_pool",
    "tests/api/evaluate/test_gate.py::test_an_engine_passes_in_fp16_and_fails_with_a_bad_table",
    "tests/api/evaluate/test_gate.py::test_the_source_is_cut_where_the_engine_is",
    "tests/api/pipeline/test_decoders.py",
    "tests/api/selftest/test_run.py::test_a_planted_fault_in_a_real_engine_fails",
    "tests/api/selftest/test_run.py::test_the_same_engine_without_the_fault_passes_and_is_timed",
    "tests/api/package/test_package.py::test_verify_leaves_its_last_verdict",
    "tests/tuning/test_tune.py",
    "tests/tuning/test_packed.py",
    "tests/api/test_engine_io.py::test_tune_keeps_the_flags",
    "tests/tuning/test_labelled.py::test_a_candidate_that_loses_accuracy_does_not_win",
]


def install_bindings(requirement, major, folder):
    """Install NVIDIA's bindings, with empty libraries for them to load."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
    subprocess.run([*pip, requirement], check=True)
    source = "".join(f"void *{symbol}(void) {{ return 0; }}" for symbol in SYMBOLS).encode()
    for library in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        name = f"lib{library}.so.{major}"
        command = ["cc", "-shared", "-xc", "-", f"-Wl,-soname,{name}", "-o", folder / name]
        subprocess.run(command, input=source, check=True)


@pytest.mark.parametrize(
    "requirement", [*(pytest.param(older, marks=pytest.mark.slow) for older in BINDINGS[:-1]), BINDINGS[-1]]
)
def test_release(tmp_path, requirement):
    run_on_stand_in(OF_THE_BINDINGS, requirement, tmp_path)


@pytest.mark.slow
def test_commands_that_run_engines(tmp_path):
    run_on_stand_in(OF_THE_COMMANDS, BINDINGS[-1], tmp_path)


def run_on_stand_in(tests, requirement, tmp_path):
    major = requirement.partition("==")[2].split(".")[0]
    install_bindings(requirement, major, tmp_path)
    (tmp_path / "sitecustomize.py").write_text("from tests.support.stand_in import install\ninstall()\n")
    paths = {"PYTHONPATH": f"{tmp_path}:{ROOT}", "LD_LIBRARY_PATH": str(tmp_path)}
    selection = [*tests, "-m", "not real_gpu", "--require-gpu"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *selection],
        cwd=ROOT,
        env={**os.environ, **paths, "MGYM_SDK": "tensorrt"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
