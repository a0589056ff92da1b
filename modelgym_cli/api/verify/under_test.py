"""Opens the model under test: an engine, a second ONNX file in its place, or the caller's own runner."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from modelgym_cli.compat.python import Self
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.errors import InputError, UnavailableError
from modelgym_cli.files.inputs import is_onnx, read_head, sha256_of
from modelgym_cli.formats.manifest import Manifest, read_manifest
from modelgym_cli.graph.io.loading import load_model
from modelgym_cli.graph.precision.summary import effective_precision
from modelgym_cli.graph.randomness import seed_random_nodes
from modelgym_cli.graph.repair.normalize import normalize
from modelgym_cli.settings.engine import EngineOptions
from modelgym_cli.tensors.engine_io import EngineIo, widened
from modelgym_cli.tensors.feeds import Feed, cast_feed
from modelgym_cli.tensors.runner import Runner
from modelgym_cli.trt.runtime.engine import Engine, open_engine


@dataclass(frozen=True, kw_only=True)
class ModelUnderTest:
    """A runner, with what is known of how it was made."""

    runner: Runner
    description: str
    """What messages call it."""
    manifest: Manifest | None = None
    sha256: str | None = None
    """The hash of an engine's file, as it was when it was loaded."""
    onnx_precision: str | None = None
    """Set for a second ONNX file, whose own types say what precision it has."""
    may_pad: bool = True
    """Whether an engine may pad its inputs up to a `--pin` shape's static profile, as it does by default."""
    io: EngineIo = field(default_factory=EngineIo)
    """How the source's tensors become the runner's."""

    @property
    def is_engine(self) -> bool:
        """Whether it is an engine or the caller's runner, and not a second ONNX file."""
        return self.onnx_precision is None

    def run(self, feed: Feed) -> Feed:
        """Run on the source model's inputs, with the outputs first set to NaN so that an unwritten one shows."""
        feed = cast_feed(self.io.to_engine(feed), self.runner.inputs)
        if isinstance(self.runner, Engine):
            outputs = self.runner.run(feed, poison_outputs=True, pad=self.may_pad)
        else:
            outputs = self.runner.run(feed, poison_outputs=True)
        return widened(outputs) if self.io.fp16 else outputs

    def unpadded(self) -> Self | None:
        """Return the same engine with padding turned off, or None if it has no pinned shape to pad to."""
        # Every profile after the first is a pinned shape.
        has_pins = isinstance(self.runner, Engine) and not self.runner.packing and len(self.runner.profiles) > 1
        return replace(self, may_pad=False) if has_pins else None


def open_under_test(given: Path | Runner, options: EngineOptions, seed: int, cleanup: ExitStack) -> ModelUnderTest:
    """Load what the user gave in the engine's place. `cleanup` closes it, and `seed` is for its random nodes."""
    if not isinstance(given, Path):
        return ModelUnderTest(runner=given, description="the engine")
    if is_onnx(given, "engine"):
        return _open_onnx_file(given, seed)
    manifest = read_manifest(given)
    try:
        engine = cleanup.enter_context(open_engine(given, options, manifest))
    except UnavailableError as error:
        raise type(error)(
            f"The engine was not run. {error.message}",
            f"{error.hint} To check only the graph here, add --no-engine.",
        ) from error
    sha256 = manifest.engine["sha256"] if manifest else sha256_of([given])
    return ModelUnderTest(runner=engine, description=str(given), manifest=manifest, sha256=sha256)


def _open_onnx_file(path: Path, seed: int) -> ModelUnderTest:
    model = load_model(path).model
    seed_random_nodes(model, seed)
    normalize(model)
    precision = effective_precision(model)
    return ModelUnderTest(runner=CpuModel.rounded(model), description=f"{path} on the CPU", onnx_precision=precision)


def manifest_for_no_engine(engine: Path | Runner | None) -> Manifest | None:
    """Return the manifest of an engine that is not to be run, since only that says which graph it came from."""
    if not isinstance(engine, Path):
        return None
    read_head(engine, "engine")
    manifest = read_manifest(engine)
    if manifest is None:
        raise InputError(
            f"{engine} has no manifest of its own, so --no-engine cannot tell which graph it came from.",
            "Leave the engine out and give the precision flags, or drop --no-engine.",
        )
    return manifest
