"""Opens each back end behind one interface."""

import resource
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelgym_cli.cpu.session import TunedSession
from modelgym_cli.errors import require
from modelgym_cli.formats.manifest import read_manifest
from modelgym_cli.graph.source import Source
from modelgym_cli.tensors.feeds import Feed
from modelgym_cli.tensors.runner import check_interface
from modelgym_cli.trt.cuda import Device, find_gpu
from modelgym_cli.trt.runtime.engine import Engine


@dataclass(frozen=True)
class Backend:
    kind: str
    name: str
    run: Callable[[Feed], object]
    memory: Callable[[], int | None]
    gpu_times: Callable[[Mapping[str, Any], int], Sequence[float]] | None = None
    layer_times: Callable[[Feed], Mapping[str, float]] | None = None
    dtypes: Mapping[str, str] | None = None
    """Its inputs' types, where they may differ from the file's."""


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@contextmanager
def _growth(device: int | None) -> Iterator[Callable[[], int]]:
    """Yields a function that says how much more memory is in use than at the start."""
    if device is None:
        start = _resident_bytes()
        yield lambda: max(0, _resident_bytes() - start)
        return
    with closing(Device(device)) as gpu:
        start = gpu.used_memory()
        yield lambda: max(0, gpu.used_memory() - start)


@contextmanager
def onnx_backend(source: Source, device: int) -> Iterator[Backend]:
    with _growth(None) as on_host, _growth(device if find_gpu(device) else None) as on_gpu:
        session = TunedSession(source.files[0], device)
        yield Backend("onnx", session.provider, session.run, on_gpu if session.is_on_gpu else on_host)


@contextmanager
def engine_backend(source: Source, path: Path, loading: Mapping[str, Any]) -> Iterator[Backend]:
    manifest = read_manifest(path)
    dla_core = manifest.settings.get("dla_core") if manifest else None
    with _growth(loading["device"]) as memory, Engine(path, dla_core=dla_core, **loading) as engine:
        check_interface(source.signature, engine, str(path))
        dtypes = {spec.name: spec.dtype for spec in engine.inputs}
        yield Backend("trt", str(path), engine.run, memory, engine.gpu_times, engine.layer_times, dtypes)


@contextmanager
def torch_backend(source: Source, model: Any, device: int, compiled: bool) -> Iterator[Backend]:
    require("torch", "export", "The torch back end")
    from modelgym_cli.export.torch_timing import TorchRunner

    with _growth(None) as on_host, closing(TorchRunner(model, source, device, compiled)) as runner:
        kind = "torch-compile" if compiled else "torch"
        if runner.is_on_gpu:
            yield Backend(kind, runner.name, runner.run, runner.memory, runner.gpu_times)
        else:
            yield Backend(kind, runner.name, runner.run, on_host)
