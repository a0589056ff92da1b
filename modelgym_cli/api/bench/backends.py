"""Opens each back end as a `Runner`, with the means to measure it."""

import resource
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelgym_cli.compat.python import StrEnum
from modelgym_cli.cpu.session import TunedSession
from modelgym_cli.errors import InputError, require
from modelgym_cli.formats.manifest import read_manifest
from modelgym_cli.graph.io.saving import temporary_onnx_file
from modelgym_cli.graph.source import Source
from modelgym_cli.settings.engine import EngineOptions
from modelgym_cli.tensors.engine_io import EngineIo
from modelgym_cli.tensors.feeds import Feed
from modelgym_cli.tensors.runner import Runner, check_interface
from modelgym_cli.trt.cuda import Device, find_gpu
from modelgym_cli.trt.runtime.engine import open_engine

# Returns the bytes of memory that have come into use since the meter was made.
MemoryMeter = Callable[[], int]


class BackendKind(StrEnum):
    """What runs the model."""

    ONNX = "onnx"
    TRT = "trt"
    TORCH = "torch"
    TORCH_COMPILE = "torch-compile"


@dataclass(frozen=True, kw_only=True)
class Backend:
    """A loaded model, ready to be timed."""

    kind: BackendKind
    name: str
    """The engine's path, ONNX Runtime's provider, or PyTorch's device and type."""
    runner: Runner
    memory: MemoryMeter
    gpu_times: Callable[[Feed, int], Sequence[float]] | None = None
    """Returns the GPU milliseconds of so many runs. None where the back end cannot tell."""
    layer_times: Callable[[Feed], Mapping[str, float]] | None = None
    """Returns each layer's milliseconds. Only an engine has it."""
    io: EngineIo = field(default_factory=EngineIo)
    """How the source's inputs become the runner's."""


@contextmanager
def onnx_backend(source: Source, device: int) -> Iterator[Backend]:
    """Open the ONNX file in ONNX Runtime."""
    # Where it runs is known only once it has loaded, so both meters start first.
    on_host = _host_meter()
    with (
        temporary_onnx_file(source.model) if source.edits else nullcontext(source.files[0]) as path,
        _gpu_meter(device) if find_gpu(device) else nullcontext(on_host) as on_gpu,
    ):
        session = TunedSession(path, source.signature, device)
        memory = on_gpu if session.is_on_gpu else on_host
        yield Backend(kind=BackendKind.ONNX, name=session.provider, runner=session, memory=memory)


@contextmanager
def engine_backend(source: Source, path: Path, options: EngineOptions) -> Iterator[Backend]:
    """Open an engine, which must have the model's inputs and outputs."""
    manifest = read_manifest(path)
    if manifest and manifest.edits != source.edits:
        raise InputError(f"{path} is cut or frozen otherwise than the first engine.", "Time each on its own.")
    io = manifest.io if manifest else EngineIo()
    io.check_source(source.signature)
    with _gpu_meter(options.device) as memory, open_engine(path, options, manifest) as engine:
        check_interface(io.engine_signature(source.signature), engine, str(path))
        yield Backend(
            kind=BackendKind.TRT,
            name=str(path),
            runner=engine,
            memory=memory,
            gpu_times=engine.gpu_times,
            layer_times=engine.layer_times,
            io=io,
        )


@contextmanager
def torch_backend(
    source: Source, model: Any, device: int, *, compiled: bool, trust_remote_code: bool
) -> Iterator[Backend]:
    """Open the PyTorch model, eager or compiled. With no `model`, it is the one that the file was exported from."""
    source.refuse_edits("--backends torch")
    require("torch", "export", "The torch back end")
    from modelgym_cli.export.torch_timing import TorchRunner

    on_host = _host_meter()
    with closing(TorchRunner(model, source, device, compiled, trust_remote_code=trust_remote_code)) as runner:
        yield Backend(
            kind=BackendKind.TORCH_COMPILE if compiled else BackendKind.TORCH,
            name=runner.name,
            runner=runner,
            memory=runner.memory if runner.is_on_gpu else on_host,
            gpu_times=runner.gpu_times if runner.is_on_gpu else None,
        )


def _host_meter() -> MemoryMeter:
    start = _resident_bytes()
    return lambda: max(0, _resident_bytes() - start)


def _resident_bytes() -> int:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * resource.getpagesize()


@contextmanager
def _gpu_meter(device: int) -> Iterator[MemoryMeter]:
    with closing(Device(device)) as gpu:
        start = gpu.used_memory()
        yield lambda: max(0, gpu.used_memory() - start)
