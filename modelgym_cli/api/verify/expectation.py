"""Works out what a right engine should give: its precision, its tolerances, and its graph simulated on the CPU."""

from dataclasses import dataclass, field, replace

from modelgym_cli.api.verify.pixels import expected_io
from modelgym_cli.api.verify.request import VerifyRequest
from modelgym_cli.api.verify.under_test import ModelUnderTest
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.errors import InputError, UnavailableError
from modelgym_cli.files.inputs import sha256_of
from modelgym_cli.formats.manifest import Manifest
from modelgym_cli.formats.rewrite_report import PrecisionReport, SdkCapabilities
from modelgym_cli.graph.source import Source
from modelgym_cli.metrics.tolerances import Tolerances, tolerances_for
from modelgym_cli.rewriting.packing import row_length
from modelgym_cli.rewriting.recipe import Recipe
from modelgym_cli.settings.precision import Precision, PrecisionSettings
from modelgym_cli.tensors.engine_io import AsSource, EngineIo
from modelgym_cli.tensors.packing import PackedRunner, packing_of
from modelgym_cli.tensors.profiles import Profile
from modelgym_cli.tensors.runner import Runner
from modelgym_cli.trt.sdk import ANY_SDK, load_sdk


@dataclass(frozen=True, kw_only=True)
class Expectation:
    """What the model under test is held to."""

    precision: str
    tolerances: Tolerances
    simulation: Runner | None = None
    """The rewritten graph with its rounding simulated, which shows what the precision costs this model."""
    recipe: Recipe | None = None
    """Set if the simulation is of the very graph that the engine came from, and not only of a similar one."""
    report: PrecisionReport | None = None
    """What the rewrite did to the simulated graph."""
    was_converted: bool = False
    """Whether mgym chose the types, so that its precision flags can change them."""
    used_data: bool = False
    used_table: bool = False
    """Whether the graph was made with --calib-table. `used_data` says the same of --calib-data."""
    is_stale: bool = False
    """Whether the engine was built from another file, or from a graph that mgym would no longer make."""
    notes: tuple[str, ...] = ()
    io: EngineIo = field(default_factory=EngineIo)
    """The uint8 and fp16 conversions at the engine's inputs and outputs, as the source's processor wants them."""
    built_io: EngineIo = field(default_factory=EngineIo)
    """The same conversions, as the manifest says they were built."""

    @property
    def simulates_same_graph(self) -> bool:
        """Whether the simulated graph is the one under test, so that its own errors count."""
        return self.recipe is not None

    def with_note(self, note: str) -> "Expectation":
        """Return a copy that also tells the user this."""
        return replace(self, notes=(*self.notes, note))


def expectation_for(
    request: VerifyRequest,
    source: Source,
    under_test: ModelUnderTest | None,
    manifest: Manifest | None,
    profile: Profile,
) -> Expectation:
    """Take the precision from a second ONNX file's types, else from the manifest, else from the user's flags."""
    if under_test and under_test.onnx_precision:
        if request.precision:
            raise InputError(
                "The precision flags do not apply to a second ONNX file.", "Drop them: it has its own types."
            )
        return _from_similar_graph(source, profile, under_test.onnx_precision, tf32=False)
    is_packed = _is_packed(request, under_test, manifest)
    if manifest:
        io = expected_io(source, manifest, request.data_options)
        expectation = _from_manifest(source, profile, manifest, request.precision, runs_engine=under_test is not None)
        return _with_io(expectation, source, io, manifest.io)

    settings = request.precision or PrecisionSettings()
    if under_test is None or settings.has_ranges:
        capabilities = _installed_capabilities(request.engine_options.sdk)
        length = row_length(source.signature, profile) if is_packed else None
        recipe = Recipe(settings=settings, profile=profile, capabilities=capabilities, row_length=length)
        return _from_recipe(source, recipe)
    expectation = _from_similar_graph(source, profile, settings.precision, settings.tf32)
    if request.precision:
        return expectation
    return expectation.with_note("The engine has no manifest, so it is held to fp16's limits. --precision sets others.")


def _with_io(expectation: Expectation, source: Source, io: EngineIo, built_io: EngineIo) -> Expectation:
    """Record the I/O conversions, and wrap the simulation so that it takes the source's inputs."""
    expectation = replace(expectation, io=io, built_io=built_io)
    if io and expectation.simulation and expectation.simulates_same_graph:
        expectation = replace(expectation, simulation=AsSource(expectation.simulation, io, source.signature))
    if io.fp16 and expectation.precision == "fp32":
        # Rounding to fp16 keeps as many bits as TF32 does.
        expectation = replace(expectation, tolerances=tolerances_for("fp32", tf32=True))
    return expectation


def _is_packed(request: VerifyRequest, under_test: ModelUnderTest | None, manifest: Manifest | None) -> bool:
    """Return whether what is checked is packed, and refuse the flags that do not agree with that."""
    if manifest:
        is_packed = manifest.packing is not None
    elif under_test:
        is_packed = packing_of(under_test.runner) is not None
    else:
        is_packed = request.shapes.pack
    if request.shapes.pack and not is_packed:
        raise InputError("--pack was given, but the engine is not packed.", "Drop --pack, or build the engine with it.")
    if is_packed and request.locate:
        raise InputError(
            "--locate does not work on a packed model, whose tensors do not line up with the source's.",
            "Build and verify it without --pack, which has the same layers.",
        )
    return is_packed


def _from_manifest(
    source: Source, profile: Profile, manifest: Manifest, flags: PrecisionSettings | None, runs_engine: bool
) -> Expectation:
    """Simulate the engine's graph from its recorded settings, or a similar one if that cannot be made again."""
    recipe = Recipe.from_manifest(manifest, profile)
    built = recipe.settings
    if flags and flags.precision != built.precision:
        raise InputError(
            f"--precision is {flags.precision}, but the engine was built at {built.precision}.",
            "Drop the precision flags: the engine's manifest supplies them.",
        )
    is_from_source = manifest.source["sha256"] == sha256_of(source.files)
    if is_from_source and not manifest.settings["weakly_typed"]:
        expectation = _from_recipe(source, recipe)
    elif runs_engine:
        expectation = _from_similar_graph(source, profile, manifest.precision.effective, built.tf32)
    elif not is_from_source:
        raise InputError(
            f"The engine is stale: it was not built from {source.files[0]} as that file is now.",
            "Build it again, or give the ONNX file that it was built from.",
        )
    else:
        raise InputError("The engine's graph cannot be made again: it is weakly typed.", "Drop --no-engine.")
    if flags and replace(flags, data_options=built.data_options) != built:
        expectation = expectation.with_note("The precision flags have no effect: the engine's manifest supplies them.")
    if staleness := _staleness(source, manifest, expectation, is_from_source):
        expectation = replace(expectation.with_note(f"The engine is stale: {staleness}."), is_stale=True)
    return replace(
        expectation,
        used_data=bool(manifest.settings.get("calib_data")),
        used_table=bool(manifest.settings.get("calib_table")),
    )


def _staleness(source: Source, manifest: Manifest, expectation: Expectation, is_from_source: bool) -> str | None:
    """Return why the engine is not what a build would give today, if it is not."""
    if not is_from_source:
        return f"it was built from another ONNX file than {source.files[0]}, or that file has changed since"
    if expectation.simulates_same_graph and expectation.report and expectation.report.nodes != manifest.precision.nodes:
        return f"mgym {manifest.mgym_version} built it from another graph than this release makes and has simulated"
    return None


def _from_recipe(source: Source, recipe: Recipe) -> Expectation:
    graph = recipe.apply(source)
    simulation = CpuModel.rounded(graph.model)
    return Expectation(
        precision=graph.report.effective,
        tolerances=tolerances_for(graph.report.effective, recipe.settings.tf32),
        simulation=PackedRunner(simulation) if recipe.row_length else simulation,
        recipe=replace(recipe, measurements=graph.measurements),
        report=graph.report,
        was_converted=graph.precision_of_file is None,
        used_data=recipe.settings.calib_data is not None,
        used_table=recipe.settings.calib_table is not None,
    )


def _from_similar_graph(source: Source, profile: Profile, precision: str, tf32: bool) -> Expectation:
    """Simulate mgym's own graph at this precision, for an engine whose real graph is not known."""
    if Precision(precision).is_quantized:
        # An 8-bit graph cannot be made without its ranges.
        return Expectation(precision=precision, tolerances=tolerances_for(precision, tf32))
    recipe = Recipe(settings=PrecisionSettings(Precision(precision), tf32=tf32), profile=profile, capabilities=ANY_SDK)
    return replace(_from_recipe(source, recipe), recipe=None, was_converted=False)


def _installed_capabilities(sdk: str | None) -> SdkCapabilities:
    """Return what the installed SDK runs correctly, or what NVIDIA documents if there is none."""
    try:
        return load_sdk(sdk).capabilities
    except UnavailableError:
        return ANY_SDK
