"""Puts an engine into a Triton Inference Server model repository."""

import hashlib
import itertools
import logging
import re
import secrets
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelgym_cli.api.inspect.engines import describe_engine
from modelgym_cli.errors import InputError, choices_hint
from modelgym_cli.files.inputs import StrPath, sha256_of
from modelgym_cli.files.outputs import atomic_write, check_outputs, folder_lock, write_error
from modelgym_cli.formats.manifest import Manifest, as_text
from modelgym_cli.tensors.profiles import Profile
from modelgym_cli.tensors.signature import TensorSpec
from modelgym_cli.trt.runtime.plan import maker_of, read_plan

_log = logging.getLogger(__name__)

_TYPES = {"float32": "FP32", "float16": "FP16", "bfloat16": "BF16"}
_TYPES |= {name: name.upper() for name in ("bool", "int8", "int32", "int64", "uint8")}
_CONFIG_CHOICES = ("keep", "replace")
_QUEUE_MICROSECONDS = 100


@dataclass(frozen=True)
class PackageResult:
    folder: Path
    version: int
    is_new: bool
    """False if the newest version already was this engine."""
    max_batch_size: int
    config_written: bool

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "folder": str(self.folder)}


def package(engine: StrPath, triton: StrPath, *, name: str | None = None, config: str | None = None) -> PackageResult:
    """Add the engine to the repository `triton` as the next version of the model `name`.

    A config.pbtxt that mgym wrote for the same interface stays, with any edits. For any other,
    `config` must say 'keep' or 'replace'.
    """
    path, name = Path(engine), Path(engine).stem if name is None else name
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise InputError(f"'{name}' cannot name a Triton model.", "Give --name letters, digits, '.', '_' and '-'.")
    if config is not None and config.lower() not in _CONFIG_CHOICES:
        raise InputError(f"--config is '{config}'.", choices_hint(config, _CONFIG_CHOICES, "The choices are"))
    plan, _ = read_plan(path)
    known, folder = describe_engine(path), Path(triton, name)
    largest = _max_batch_size(known.inputs, known.outputs, known.profiles)
    body = "\n".join(_config_lines(name, known.inputs, known.outputs, known.profiles, largest)) + "\n"
    header = f"# Written by mgym for the interface {hashlib.sha256(body.encode()).hexdigest()[:16]}.\n"
    check_outputs([file := folder / "config.pbtxt"], [path])
    if maker_of(plan) == "rtx":
        _log.warning("This is a TensorRT-RTX engine. Triton loads only engines from its own TensorRT version.")
    with folder_lock(folder):
        old = file.read_bytes() if file.exists() else None
        choice = "replace" if old is None else config.lower() if config else None
        if choice is None and header.encode() not in (old or b""):
            raise InputError(
                f"{file} was not written for an engine with these inputs, outputs and profiles.",
                "Add --config keep or --config replace, which keeps a copy. Or give another --name.",
            )
        if choice == "replace" and old != (header + body).encode():
            copies = (folder / f"config.pbtxt.{number}.old" for number in itertools.count(1))
            writes = [] if old is None else [(next(each for each in copies if not each.exists()), old)]
            for target, content in [*writes, (file, (header + body).encode())]:
                with atomic_write(target) as stream:
                    stream.write(content)
        version, is_new = _add_version(folder, plan, known.manifest)
    return PackageResult(folder, version, is_new, largest, choice == "replace")


def _add_version(folder: Path, plan: bytes, manifest: Manifest | None) -> tuple[int, bool]:
    newest = max((int(each.name) for each in folder.iterdir() if re.fullmatch("[0-9]+", each.name)), default=0)
    served = folder / str(newest) / "model.plan"
    if served.is_file() and sha256_of([served]) == hashlib.sha256(plan).hexdigest():
        return newest, False
    # A polling server must never see a version without its plan.
    staging = folder / f".{secrets.token_hex(4)}.partial"
    try:
        with atomic_write(staging / "model.plan") as file:
            file.write(plan)
        if manifest:
            (staging / "model.plan.json").write_text(as_text(manifest))
        staging.rename(folder / str(newest + 1))
    except OSError as error:
        raise write_error(folder, error) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return newest + 1, True


def _max_batch_size(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], profiles: Sequence[Profile]) -> int:
    """0 unless Triton may join requests along one named axis that leads every tensor and can be 1."""
    leading = {spec.axes[0] if spec.axes and not spec.holds_shape else 0 for spec in (*inputs, *outputs)}
    if any(isinstance(axis, int) for axis in leading) or len(leading) > 1 or None in leading:
        return 0
    ranges = {(bounds.min[0], bounds.max[0]) for bounds in profiles[0].values()}
    low, high = ranges.pop()
    return high if low <= 1 and not ranges else 0


def _config_lines(
    name: str, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], profiles: Sequence[Profile], largest: int
) -> Iterator[str]:
    yield from (f"name: {_quoted(name)}", 'platform: "tensorrt_plan"', f"max_batch_size: {largest}")
    for role, spec in [*(("input", each) for each in inputs), *(("output", each) for each in outputs)]:
        if spec.dtype not in _TYPES or spec.shape is None:
            raise InputError(
                f"Triton cannot describe '{spec.name}', which is {spec.dtype} {spec.shape_text()}.",
                "Give it a plain type and a known rank in the model.",
            )
        dims = [axis if isinstance(axis, int) else -1 for axis in spec.axes[bool(largest) :]]
        yield from (f"{role} {{", f"  name: {_quoted(spec.name)}", f"  data_type: TYPE_{_TYPES[spec.dtype]}")
        # Triton has no tensor without axes, and takes one of a single element in its place.
        yield f"  dims: {dims}" if dims else "  dims: [1]\n  reshape { shape: [] }"
        yield "  is_shape_tensor: true\n}" if spec.holds_shape else "}"
    if largest:
        pinned = sorted(
            {bounds.max[0] for profile in profiles[1:] for bounds in profile.values() if bounds.min == bounds.max}
        )
        preferred = [size for size in pinned if 1 < size <= largest]
        yield "dynamic_batching {"
        yield from [f"  preferred_batch_size: {preferred}"] if preferred else []
        yield f"  max_queue_delay_microseconds: {_QUEUE_MICROSECONDS}\n}}"
    numbers = ", ".join(f'"{index}"' for index in range(len(profiles)))
    yield f"instance_group {{\n  kind: KIND_GPU\n  count: 1\n  profile: [{numbers}]\n}}"


def _quoted(text: str) -> str:
    """Protobuf's text form reads any byte from three octal digits."""
    return '"' + "".join(chr(b) if 32 <= b < 127 and chr(b) not in '"\\' else f"\\{b:03o}" for b in text.encode()) + '"'
