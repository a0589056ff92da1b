"""Prepares an engine for Triton's TensorRT backend, to which clients send tensors."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from modelgym_cli.api.inspect.engines import describe_engine
from modelgym_cli.api.package.repository import TritonModel
from modelgym_cli.errors import InputError, listing
from modelgym_cli.formats.manifest import Manifest, as_text
from modelgym_cli.formats.triton.config import TENSORRT, TritonConfig
from modelgym_cli.formats.triton.profiles import (
    batching_for,
    general_batching,
    shadowed_pins,
    usual_shapes,
    warmup_at,
)
from modelgym_cli.settings.serving import Serving
from modelgym_cli.settings.shapes import shape_text
from modelgym_cli.tensors.packing import POSITIONS
from modelgym_cli.tensors.profiles import Profile
from modelgym_cli.trt.runtime.plan import maker_of, read_plan

_log = logging.getLogger(__name__)


def plan_model(path: Path, name: str, serving: Serving) -> TritonModel:
    """Return the engine as a model of this name."""
    plan, _ = read_plan(path)
    # The plan holds its inputs' names, so this needs neither a manifest nor a GPU.
    if POSITIONS.encode() in plan:
        raise InputError(
            f"{path} is a packed engine, and Triton would not pack the texts that it is sent.",
            "Add --raw, or build it without --pack.",
        )
    info = describe_engine(path)
    if serving.cuda_graphs and any(spec.holds_shape for spec in info.inputs):
        raise InputError("Triton captures no CUDA graph where an input is itself a shape.", "Drop --cuda-graphs.")
    tensors = [*info.inputs, *info.outputs]
    batching = batching_for(tensors, info.profiles)
    shapes = usual_shapes(info.profiles, batching)
    config = TritonConfig(
        name=name,
        backend=TENSORRT,
        inputs=info.inputs,
        outputs=info.outputs,
        batching=batching,
        profile_count=len(info.profiles),
        instances=serving.instances or 1,
        warmups=[warmup_at(each, info.inputs) for each in shapes] if serving.warmup else (),
        graph_shapes=shapes if serving.cuda_graphs else (),
    )
    if maker_of(plan) == "rtx":
        _log.warning("This is a TensorRT-RTX engine. Triton loads only engines from its own TensorRT version.")
    _warn_of_limits(config, info.profiles)
    return TritonModel(
        config=config,
        # Release 0.1 batched by profile 0 alone, and its configs must still be recognized.
        stamp=replace(config, batching=general_batching(tensors, info.profiles)).stamp(),
        files={"model.plan": plan},
        records={"model.plan.json": as_text(info.manifest).encode()} if info.manifest else {},
        profiles=info.profiles,
        backend_config=tuple(_backend_config(info.manifest)) if info.manifest else (),
    )


def _warn_of_limits(config: TritonConfig, profiles: tuple[Profile, ...]) -> None:
    if scalars := [spec.name for spec in (*config.inputs, *config.outputs) if spec.shape == ()]:
        _log.warning(
            "Triton has no scalars, so the config has the shape [1] for %s. Its TensorRT backend compares ranks, and "
            "will refuse that. Build with --freeze for such an input, or give each the shape [1] in the model.",
            listing(scalars),
        )
    if not config.batching.joins_requests:
        _log.warning(
            "A pin lies outside the engine's range, so Triton must not join requests: no profile might take the "
            "result. For dynamic batching, build with a range that holds every pin."
        )
    if shadowed := shadowed_pins(profiles, config.batching):
        _log.warning(
            "Triton never uses the pin for %s, since it finds another profile's optimum as near. "
            "Leave it out, or build with another optimum, as by --opt-batch.",
            listing(shape_text(next(iter(pin.values())).opt) for pin in shadowed),
        )


def _backend_config(manifest: Manifest) -> Iterator[str]:
    """Yield the arguments without which tritonserver does not load this plan."""
    if manifest.settings.get("version_compatible"):
        yield "--backend-config=tensorrt,version-compatible=true"
    if plugins := manifest.settings.get("plugin"):
        yield f"--backend-config=tensorrt,plugins={';'.join(map(str, plugins))}"
