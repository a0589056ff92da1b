"""Runs a TensorRT plan: NumPy in, NumPy out, without PyTorch."""

import json
import os
import statistics
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from modelgym_cli.errors import InputError, choices_hint
from modelgym_cli.files.inputs import StrPath
from modelgym_cli.formats.manifest import Manifest
from modelgym_cli.settings.engine import EngineOptions
from modelgym_cli.settings.shapes import Shape, shape_text
from modelgym_cli.tensors.feeds import Array, Feed, conform, profile_shapes
from modelgym_cli.tensors.profiles import best_profile
from modelgym_cli.trt.cuda import Device
from modelgym_cli.trt.log import sdk_logger, transcript
from modelgym_cli.trt.plugins import load_plugins
from modelgym_cli.trt.runtime.context import Context
from modelgym_cli.trt.runtime.context_pool import ContextPool
from modelgym_cli.trt.runtime.dlpack import Borrowed, DeviceTensor, borrow, is_on_gpu
from modelgym_cli.trt.runtime.kernel_cache import cache_folder
from modelgym_cli.trt.runtime.plan import (
    load_failure,
    maker_of,
    read_plan,
    read_profiles,
    read_tensors,
    split_plan,
)
from modelgym_cli.trt.runtime.ragged import RaggedRunner, find_mask
from modelgym_cli.trt.sdk import load_sdk

_USUAL_GRAPHS = 8


class Engine:
    """A loaded engine. Buffers are reused, and repeated shapes are replayed as a CUDA graph.

    Threads may share one; their runs take turns.
    """

    def __init__(
        self,
        source: StrPath | bytes | bytearray | memoryview,
        *,
        sdk: str | None = None,
        device: int = 0,
        cuda_graphs: bool | int = True,
        runtime_cache: bool | StrPath = True,
        plugins: Iterable[StrPath] = (),
        dla_core: int | None = None,
        allow_host_code: bool = False,
        logger: Any = None,
    ) -> None:
        """`source` is a path or the plan itself.

        `cuda_graphs` is how many shapes keep a CUDA graph, and True means 8.
        `runtime_cache` is a folder for the kernels that TensorRT-RTX compiles, and True means the user's cache.
        `allow_host_code` runs native code that the plan embeds, as a version-compatible one does.
        `logger` is a `logging.Logger` or a TensorRT logger, and receives TensorRT's messages.
        """
        if isinstance(source, bytes | bytearray | memoryview):
            (plan, self.prefix), label = split_plan(bytes(source)), "the plan"
        else:
            (plan, self.prefix), label = read_plan(Path(source)), os.fspath(source)
        self._ragged: dict[str, RaggedRunner] = {}
        self._logger = logger
        self._sdk = load_sdk(sdk, prefer=maker_of(plan))
        self._device = Device(device)
        self._pools: list[ContextPool] = []
        self._lock = threading.Lock()
        # TensorRT's objects must go in the reverse of the order in which they were made.
        self._natives: list[Any] = []
        self._release = weakref.finalize(self, _release, self._device, self._pools, self._natives)
        with self._device.current(), transcript(logger) as log:
            self._natives.append(self._sdk.api.Runtime(sdk_logger(self._sdk)))
            load_plugins(self._sdk, plugins)
            if allow_host_code:
                self._natives[0].engine_host_code_allowed = True
            if dla_core is not None:
                self._natives[0].DLA_core = dla_core
            self._natives.append(self._natives[0].deserialize_cuda_engine(plan))
            if self._native is None:
                raise load_failure(plan, label, self._sdk, self._device.gpu, log)
            self.inputs, self.outputs = read_tensors(self._sdk, self._native)
            self.profiles = read_profiles(self._native, self.inputs)
            most_graphs = _USUAL_GRAPHS if cuda_graphs is True else int(cuda_graphs)
            self._pool = ContextPool(self._sdk, self._device, self._native, (self.inputs, self.outputs), most_graphs)
            self._pools.append(self._pool)
            if self._sdk.compiles_at_load:
                self._pool.open_runtime_cache(cache_folder(runtime_cache), plan)

    @property
    def _native(self) -> Any:
        if not self._natives:
            raise InputError("The engine is closed.", "Use it inside its `with` block, or load it again.")
        return self._natives[-1]

    def run(self, inputs: Mapping[str, Any], *, poison_outputs: bool = False) -> Feed:
        """Run on the narrowest profile that fits. The arrays returned are the caller's to keep.

        `poison_outputs` first fills the outputs with NaN, so that one left unwritten shows.
        """
        feed = conform(inputs, self.inputs)
        with self._turn():
            return self._context(feed)[0].run(feed, poison_outputs)

    def run_ragged(self, inputs: Mapping[str, Any], *, mask: str | None = None) -> Feed:
        """Run any number of texts padded on the right, sorted by length and in parts that are padded less.

        Rows come back in their first order, and outputs for each token hold 0 under the padding. The
        first call shows that padding changes nothing for this model, and raises if it does.
        """
        name = find_mask(self.inputs, mask).name
        feed = conform(inputs, [replace(spec, shape=(None,) * len(spec.axes)) for spec in self.inputs])
        if name not in self._ragged:
            # A strong reference would make a cycle, and keep the GPU's memory until the next collection.
            engine = weakref.proxy(self)
            self._ragged[name] = RaggedRunner(lambda part: engine.run(part), self.profiles, name)
        return self._ragged[name].run(feed)

    def run_on_device(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Run on tensors that are already on the GPU, such as PyTorch's or CuPy's, and leave the outputs there.

        Any input may still be a NumPy array. `outputs` names tensors to write into. Reusing the same
        inputs and outputs lets the run be replayed as a CUDA graph. It returns when the results are ready.
        """
        results = dict(outputs or {})
        specs = {spec.name: spec for spec in self.outputs}
        for name in results.keys() - specs.keys():
            raise InputError(f"The engine has no output '{name}'.", choices_hint(name, specs, "Outputs"))
        lent = {name: borrow(name, tensor, self._device) for name, tensor in inputs.items() if is_on_gpu(tensor)}
        for spec in self.inputs:
            if spec.name in lent and (spec.holds_shape or lent[spec.name].dtype != spec.dtype):
                wanted = "a NumPy array, since it is a shape" if spec.holds_shape else spec.dtype
                raise InputError(f"The input '{spec.name}' is {lent[spec.name].dtype} on the GPU.", f"Give {wanted}.")
        feed = conform({**inputs, **{name: _like(tensor) for name, tensor in lent.items()}}, self.inputs)
        lent |= {name: borrow(name, tensor, self._device) for name, tensor in results.items()}
        addresses = {name: tensor.address for name, tensor in lent.items() if all(tensor.shape)}
        with self._turn():
            context, shapes = self._context(feed)
            for name, spec in specs.items():
                if name in results and (lent[name].shape, lent[name].dtype) != (shapes.get(name), spec.dtype):
                    raise InputError(
                        f"The tensor given for '{name}' is {lent[name].dtype} {shape_text(lent[name].shape)}.",
                        f"It must be {spec.dtype} {shape_text(shapes[name])}." if name in shapes else "Leave it out.",
                    )
                if name not in results and name in shapes:
                    results[name] = DeviceTensor(self._device, shapes[name], spec.dtype)
                    addresses[name] = results[name].address
            return context.run(feed, borrowed=addresses) | results

    def gpu_times(self, inputs: Mapping[str, Any], runs: int = 100) -> list[float]:
        """The GPU milliseconds of each of `runs` runs, without the copies to and from the host."""
        feed = conform(inputs, self.inputs)
        with self._turn():
            context = self._context(feed)[0]
            context.run(feed)
            return context.time(runs)

    def layer_times(self, inputs: Mapping[str, Any], runs: int = 20) -> dict[str, float]:
        """Each layer's median milliseconds. Timing them one by one adds a few microseconds to each."""
        feed = conform(inputs, self.inputs)
        shapes = profile_shapes(feed, self.inputs)
        with self._turn(), closing(self._pool.create(best_profile(self.profiles, shapes))) as context:
            context.set_shapes(feed, shapes)
            context.run(feed)
            return {name: statistics.median(times) for name, times in context.layer_times(runs).items()}

    def layers(self) -> list[Any]:
        """What TensorRT says of each layer: its name, or a record if the engine was built with detailed profiling."""
        with self._turn() as native:
            text = native.create_engine_inspector().get_engine_information(self._sdk.api.LayerInformationFormat.JSON)
        return list(json.loads(text or "{}").get("Layers", []))

    @contextmanager
    def _turn(self) -> Iterator[Any]:
        with self._lock, self._device.current(), transcript(self._logger):
            yield self._native

    def _context(self, feed: Feed) -> tuple[Context, Mapping[str, Shape]]:
        shapes = profile_shapes(feed, self.inputs)
        context = self._pool.take(best_profile(self.profiles, shapes), shapes)
        return context, context.set_shapes(feed, shapes)

    def close(self) -> None:
        with self._lock:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_engine(source: Path | memoryview, options: EngineOptions, manifest: Manifest | None) -> Engine:
    """Load an engine with these options, on the DLA core that its manifest names, if any."""
    return Engine(
        source,
        sdk=options.sdk,
        device=options.device,
        plugins=options.plugins,
        dla_core=manifest.settings.get("dla_core") if manifest else None,
        allow_host_code=options.allow_host_code,
    )


def _like(tensor: Borrowed) -> Array:
    """An array of the same shape and type that takes no memory, for the checks."""
    return np.broadcast_to(np.zeros((), tensor.dtype if tensor.dtype.isidentifier() else "uint8"), tensor.shape)


def _release(device: Device, pools: list[ContextPool], natives: list[Any]) -> None:
    with device.current():
        while pools:
            pools.pop().close()
        while natives:
            natives.pop()
        device.close()
