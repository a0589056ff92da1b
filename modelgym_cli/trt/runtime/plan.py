"""Loads a plan and reads its inputs, outputs and profiles."""

import io
import json
import re
from pathlib import Path
from typing import Any

from modelgym_cli.errors import InputError, MgymError, UnavailableError
from modelgym_cli.files.inputs import PLAN_MAGIC, is_plan, plan_start, read_head, refuse_wrong_file_type
from modelgym_cli.settings.shapes import ShapeProfile
from modelgym_cli.tensors.profiles import Profile
from modelgym_cli.tensors.signature import TensorSpec
from modelgym_cli.trt.cuda import Gpu
from modelgym_cli.trt.log import Transcript
from modelgym_cli.trt.sdk import Sdk

_DTYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "FP8": "float8_e4m3fn",
    **{name.upper(): name for name in ("bool", "int8", "int32", "int64", "uint8")},
}
_REBUILD = "Build it again on this machine: mgym build MODEL.onnx"


def read_plan(path: Path) -> tuple[bytes, Any]:
    """The plan, and the JSON that Ultralytics puts in front of it, if any."""
    check_is_plan(path)
    return split_plan(path.read_bytes())


def split_plan(content: bytes) -> tuple[bytes, Any]:
    start = plan_start(io.BytesIO(content))
    if not start:
        return content, None
    try:
        return content[start:], json.loads(content[4:start])
    except (ValueError, RecursionError):
        return content[start:], content[4:start].decode(errors="replace")


def maker_of(plan: bytes) -> str | None:
    return PLAN_MAGIC.get(plan[:4])


def check_is_plan(path: Path) -> None:
    if is_plan(path):
        return
    head = read_head(path, "engine")
    refuse_wrong_file_type(path, head, "a TensorRT engine")
    if head[0] == 0x08:
        raise InputError(f"{path} looks like an ONNX model, not an engine.", f"Build it with: mgym build {path}")


def load_failure(plan: bytes, label: str, sdk: Sdk, gpu: Gpu, log: Transcript) -> MgymError:
    """Why a plan did not load."""
    maker = maker_of(plan)
    if maker is None:
        return InputError(f"{label} is not a TensorRT engine.", "Make one with: mgym build MODEL.onnx")
    if maker != sdk.name:
        return UnavailableError(
            f"{label} was built with the '{maker}' SDK, and {sdk} cannot load it.",
            f"Install that SDK and pass --sdk {maker}. Or: {_REBUILD}",
        )
    if re.search("host.?code", " ".join(log.errors), re.IGNORECASE):
        return InputError(
            f"{label} embeds native code, as a version-compatible engine does, and mgym runs that only if asked.",
            "If you trust the file, add --allow-host-code (allow_host_code=True).",
        )
    if "plugin" in log.first_error().lower():
        return InputError(f"{label} needs a plugin: {log.first_error()}", "Name its library with --plugin (plugins=).")
    built_with = ".".join(map(str, plan[24:28]))
    if len(plan) >= 28 and tuple(plan[24:26]) != sdk.release:
        return UnavailableError(f"{label} was built with version {built_with}, and this is {sdk}.", _REBUILD)
    if caveat := sdk.gpu_caveat(gpu) if "compute" in log.first_error().lower() else None:
        return UnavailableError(f"{sdk} cannot load {label}: {log.first_error()}", caveat)
    return InputError(
        f"{sdk} cannot load {label} on the {gpu}: {log.first_error()}",
        f"It may be cut short, or built for another GPU. {_REBUILD}",
    )


def read_tensors(sdk: Sdk, engine: Any) -> tuple[tuple[TensorSpec, ...], tuple[TensorSpec, ...]]:
    """The inputs and the outputs. A plan does not keep its axes' names."""
    inputs: list[TensorSpec] = []
    outputs: list[TensorSpec] = []
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        is_input = engine.get_tensor_mode(name) == sdk.api.TensorIOMode.INPUT
        dtype = engine.get_tensor_dtype(name).name
        shape = tuple(None if size < 0 else size for size in engine.get_tensor_shape(name))
        holds_shape = is_input and engine.is_shape_inference_io(name)
        (inputs if is_input else outputs).append(
            TensorSpec(name, _DTYPES.get(dtype, dtype.lower()), shape, holds_shape)
        )
    return tuple(inputs), tuple(outputs)


def read_profiles(engine: Any, inputs: tuple[TensorSpec, ...]) -> tuple[Profile, ...]:
    def bounds(spec: TensorSpec, index: int) -> ShapeProfile:
        if spec.holds_shape:
            sizes = engine.get_tensor_profile_values(index, spec.name)
        else:
            sizes = engine.get_tensor_profile_shape(spec.name, index)
        return ShapeProfile(spec.name, *map(tuple, sizes))

    return tuple(
        {spec.name: bounds(spec, index) for spec in inputs} for index in range(engine.num_optimization_profiles)
    )


def check_plain_layout(sdk: Sdk, engine: Any, specs: tuple[TensorSpec, ...]) -> None:
    """A vectorized tensor would be read as if it were row-major, and give wrong numbers."""
    for spec in specs:
        if engine.get_tensor_format(spec.name) != sdk.api.TensorFormat.LINEAR or spec.dtype not in _DTYPES.values():
            raise UnavailableError(
                f"The engine's tensor '{spec.name}' is {engine.get_tensor_format_desc(spec.name)}.",
                "mgym runs engines whose inputs and outputs are row-major. Build it without I/O formats.",
            )
