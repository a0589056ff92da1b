"""The thing under test: an engine, or a second ONNX file in its place."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.errors import UnavailableError
from modelgym_cli.files.inputs import StrPath, is_plan, read_head
from modelgym_cli.formats.manifest import Manifest, read_manifest
from modelgym_cli.graph.analysis.signature import read_signature
from modelgym_cli.graph.io.loading import load_model
from modelgym_cli.graph.io.saving import temporary_onnx_file
from modelgym_cli.graph.precision.summary import effective_precision
from modelgym_cli.graph.repair.normalize import normalize
from modelgym_cli.settings.builder import BuilderSettings
from modelgym_cli.tensors.feeds import Feed
from modelgym_cli.tensors.profiles import Profile
from modelgym_cli.tensors.runner import Runner
from modelgym_cli.trt.builder.compiler import Compiler
from modelgym_cli.trt.runtime.engine import Engine
from modelgym_cli.trt.sdk import load_sdk


class _OnnxRunner:
    profiles: tuple[Profile, ...] = ()

    def __init__(self, path: Path) -> None:
        model = load_model(path).model
        normalize(model)
        self.precision = effective_precision(model)
        signature = read_signature(model)
        self.inputs, self.outputs = signature.inputs, signature.outputs
        self._model = CpuModel.rounded(model)

    def run(self, inputs: Mapping[str, Any], *, poison_outputs: bool = False) -> Feed:
        return self._model.run(dict(inputs))


@dataclass(frozen=True)
class ModelUnderTest:
    runner: Runner
    description: str
    manifest: Manifest | None = None
    onnx_precision: str | None = None
    """Set for an ONNX file, whose types say what precision it has."""

    @property
    def is_engine(self) -> bool:
        return self.onnx_precision is None

    def run(self, feed: Feed) -> Feed:
        # An engine narrows float64, and one from TensorRT 8 narrows int64 as well.
        narrowed = {spec.name: feed[spec.name].astype(spec.dtype, copy=False) for spec in self.runner.inputs}
        return self.runner.run(narrowed, poison_outputs=True)


def open_subject(given: StrPath | Runner, cleanup: ExitStack, **engine_options: Any) -> ModelUnderTest:
    if isinstance(given, Runner):
        return ModelUnderTest(given, "the engine")
    path = Path(given)
    if read_head(path, "engine")[0] == 0x08 and not is_plan(path):
        runner = _OnnxRunner(path)
        return ModelUnderTest(runner, f"{path} on the CPU", onnx_precision=runner.precision)
    manifest = read_manifest(path)
    try:
        dla_core = manifest.settings.get("dla_core") if manifest else None
        engine = cleanup.enter_context(Engine(path, dla_core=dla_core, **engine_options))
    except UnavailableError as error:
        raise type(error)(
            f"The engine was not run. {error.message}",
            f"{error.hint} To check only the graph here, add --no-engine.",
        ) from error
    return ModelUnderTest(engine, str(path), manifest)


def rebuilder(
    manifest: Manifest | None, profile: Profile, tf32: bool, loading: Mapping[str, Any]
) -> Callable[[ir.Model, Feed], Feed]:
    """Builds a graph as the engine was built, and runs it once."""
    settings = BuilderSettings.from_effective(manifest.settings if manifest else {}, loading["plugins"])
    profiles = manifest.profiles if manifest else (profile,)
    sdk = load_sdk(loading["sdk"], prefer=manifest.sdk["name"] if manifest else None)

    def run(model: ir.Model, feed: Feed) -> Feed:
        with (
            Compiler(sdk, settings, tf32=tf32, device=loading["device"]) as compiler,
            temporary_onnx_file(model) as path,
        ):
            plan = compiler.compile(path, read_signature(model).inputs, profiles, {})
        with Engine(plan, **loading) as engine:
            return ModelUnderTest(engine, "").run(feed)

    return run
