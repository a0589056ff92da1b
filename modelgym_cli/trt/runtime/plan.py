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
    "BOOL": "bool",
    "INT8": "int8",
    "INT32": "int32",
    "INT64": "int64",
    "UINT8": "uint8",
}
# The protobuf tag of a model's first field, ir_version.
_ONNX_FIRST_BYTE = 0x08
# Where a plan's header has the major, minor, patch and build number of the SDK that built it.
_VERSION_BYTES = slice(24, 28)
_REBUILD = "Build it again on this machine: mgym build MODEL.onnx"


class HostCodeError(InputError):
    """A plan embeds native code, and was not allowed to run it."""


def read_plan(path: Path) -> tuple[bytes, Any]:
    """Read an engine file, and return what `split_plan` does."""
    check_is_plan(path)
    return split_plan(path.read_bytes())


def split_plan(content: bytes) -> tuple[bytes, Any]:
    """Return the plan, and the JSON that Ultralytics puts in front of it or None."""
    start = plan_start(io.BytesIO(content))
    if not start:
        return content, None
    # The first four bytes give the prefix's length.
    prefix, plan = content[4:start], content[start:]
    try:
        return plan, json.loads(prefix)
    except (ValueError, RecursionError):
        return plan, prefix.decode(errors="replace")


def maker_of(plan: bytes) -> str | None:
    """Return the name of the SDK that built a plan, or None if these bytes are no plan."""
    return PLAN_MAGIC.get(plan[:4])


def check_is_plan(path: Path) -> None:
    """Refuse a file that is recognizably something else. An unknown one is left for TensorRT to judge."""
    if is_plan(path):
        return
    head = read_head(path, "engine")
    refuse_wrong_file_type(path, head, "a TensorRT engine")
    if head[0] == _ONNX_FIRST_BYTE:
        raise InputError(f"{path} looks like an ONNX model, not an engine.", f"Build it with: mgym build {path}")


def load_failure(plan: bytes, label: str, sdk: Sdk, gpu: Gpu, log: Transcript) -> MgymError:
    """Return an error that says why a plan did not load. `label` names the plan."""
    maker = maker_of(plan)
    if maker is None:
        return InputError(f"{label} is not a TensorRT engine.", "Make one with: mgym build MODEL.onnx")
    if maker != sdk.name:
        return UnavailableError(
            f"{label} was built with the '{maker}' SDK, and {sdk} cannot load it.",
            f"Install that SDK and pass --sdk {maker}. Or: {_REBUILD}",
        )
    if re.search("host.?code", " ".join(log.errors), re.IGNORECASE):
        return HostCodeError(
            f"{label} embeds native code, as a version-compatible engine does, and mgym runs that only if asked.",
            "If you trust the file, add --allow-host-code (allow_host_code=True).",
        )
    if "plugin" in log.first_error().lower():
        return InputError(f"{label} needs a plugin: {log.first_error()}", "Name its library with --plugin (plugins=).")
    version = tuple(plan[_VERSION_BYTES])
    if len(version) == 4 and version[:2] != sdk.release:
        built_with = ".".join(map(str, version))
        return UnavailableError(f"{label} was built with version {built_with}, and this is {sdk}.", _REBUILD)
    caveat = sdk.gpu_caveat(gpu)
    if caveat and "compute" in log.first_error().lower():
        return UnavailableError(f"{sdk} cannot load {label}: {log.first_error()}", caveat)
    return InputError(
        f"{sdk} cannot load {label} on the {gpu}: {log.first_error()}",
        f"It may be cut short, or built for another GPU. {_REBUILD}",
    )


def read_tensors(sdk: Sdk, engine: Any) -> tuple[tuple[TensorSpec, ...], tuple[TensorSpec, ...]]:
    """Return the engine's inputs and outputs. Dynamic axes are unnamed, since a plan does not keep their names."""
    inputs: list[TensorSpec] = []
    outputs: list[TensorSpec] = []
    for index in range(engine.num_io_tensors):
        name = engine.get_tensor_name(index)
        is_input = engine.get_tensor_mode(name) == sdk.api.TensorIOMode.INPUT
        native_dtype = engine.get_tensor_dtype(name).name
        dtype = _DTYPES.get(native_dtype, native_dtype.lower())
        shape = tuple(None if size < 0 else size for size in engine.get_tensor_shape(name))
        if is_input:
            inputs.append(TensorSpec(name, dtype, shape, holds_shape=engine.is_shape_inference_io(name)))
        else:
            outputs.append(TensorSpec(name, dtype, shape))
    return tuple(inputs), tuple(outputs)


def read_profiles(engine: Any, inputs: tuple[TensorSpec, ...]) -> tuple[Profile, ...]:
    """Return the engine's optimization profiles."""
    profiles = []
    for index in range(engine.num_optimization_profiles):
        profiles.append({spec.name: _read_bounds(engine, spec, index) for spec in inputs})
    return tuple(profiles)


def _read_bounds(engine: Any, spec: TensorSpec, profile: int) -> ShapeProfile:
    if spec.holds_shape:
        bounds = engine.get_tensor_profile_values(profile, spec.name)
    else:
        bounds = engine.get_tensor_profile_shape(spec.name, profile)
    return ShapeProfile(spec.name, *map(tuple, bounds))


def check_plain_layout(sdk: Sdk, engine: Any, specs: tuple[TensorSpec, ...]) -> None:
    """Refuse a vectorized or packed tensor, which would be read as row-major and give wrong numbers."""
    for spec in specs:
        if engine.get_tensor_format(spec.name) != sdk.api.TensorFormat.LINEAR or spec.dtype not in _DTYPES.values():
            raise UnavailableError(
                f"The engine's tensor '{spec.name}' is {engine.get_tensor_format_desc(spec.name)}.",
                "mgym runs engines whose inputs and outputs are row-major. Build it without I/O formats.",
            )
