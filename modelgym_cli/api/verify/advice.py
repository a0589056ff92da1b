"""Says what a failure means, and offers only steps that could help with this build."""

import shlex

from modelgym_cli.api.verify.expectation import Expectation
from modelgym_cli.api.verify.request import VerifyRequest
from modelgym_cli.api.verify.results import Blame


def advice_for(cause: Blame, request: VerifyRequest, expectation: Expectation) -> str:
    """Return a sentence on the cause, and the steps to try."""
    if cause == Blame.INPUTS:
        step = "Give valid ones with --data." if request.data is None else "Check the samples and their preprocessing."
        return f"The model itself gives NaN on these inputs. {step}"
    if cause == Blame.EXPORT:
        return "The ONNX file does not compute what the PyTorch model does. Export it again, or check --against."
    if cause == Blame.NORMALIZATION:
        return (
            "The engine normalizes images otherwise than the model's processor, or --mean and --std, say. "
            "Build it again, or give verify the --processor, or the --mean and --std, that the build had."
        )
    if cause == Blame.DEQUANTIZATION:
        step = "Try real samples with --data, or build" if request.data is None else "Build"
        return f"With float activations, this is no longer the file's model. {step} from the float model."
    if cause == Blame.ONNX:
        return "The two ONNX files do not compute the same thing."
    if expectation.is_stale:
        command = shlex.join(["mgym", "build", str(request.model), "-o", str(request.engine)])
        return f"The engine is stale. Build it again, with the flags that it had: {command}"
    if cause == Blame.PACKING:
        return "A text's result depends on the texts that are packed with it. Build without --pack."
    if cause == Blame.ENGINE:
        step = (
            " mgym verify --locate finds the node at which they diverge." if _could_locate(request, expectation) else ""
        )
        return f"The engine does not compute what the model does.{step}"
    return f"The precision loses too much. Try {'; or '.join(_precision_steps(request, expectation))}."


def _could_locate(request: VerifyRequest, expectation: Expectation) -> bool:
    return expectation.simulates_same_graph and not request.locate


def _precision_steps(request: VerifyRequest, expectation: Expectation) -> list[str]:
    steps = ["building without --io-dtype, since fp16 ends at 65504"] if expectation.io.fp16 else []
    if expectation.precision == "fp32":
        return steps + _fp32_steps(request, expectation)
    is_quantized = expectation.precision in ("int8", "fp8")
    if request.data is None and (is_quantized or expectation.used_data):
        steps.append("real samples, since generated inputs are unlike those that it was calibrated on")
    elif request.data is None:
        steps.append("real samples with --data, since a model can be less stable on generated inputs")
    if expectation.was_converted:
        if not expectation.used_data:
            steps.append(
                "building with --calib-data SAMPLES" + (" in place of the table" if expectation.used_table else "")
            )
        elif is_quantized:
            steps.append("building with another --calib-method or more varied samples")
        if _could_locate(request, expectation):
            steps.append("mgym verify --locate, which finds the nodes to name in --keep-fp32")
    wider = {"fp16": "fp32", "bf16": "fp16 or fp32"}.get(expectation.precision, "fp16")
    return [*steps, f"building with --precision {wider}"]


def _fp32_steps(request: VerifyRequest, expectation: Expectation) -> list[str]:
    steps = []
    settings = expectation.recipe.settings if expectation.recipe else None
    if settings and settings.tf32 and not request.no_engine:
        steps.append("building with --no-tf32")
    if settings and settings.optimize:
        steps.append("building with --no-optimize")
    if request.tolerance or request.budget.to_flags():
        steps.append("looser limits than those given, since fp32 rounds too")
    return steps or ["other inputs, in case the model is ill-conditioned on these"]
