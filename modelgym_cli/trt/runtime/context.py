"""One execution context: its buffers, its current shapes and the CUDA graph recorded for them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from modelgym_cli.errors import InputError, MgymError, ToolError
from modelgym_cli.settings.shapes import Shape, shape_text
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.signature import TensorSpec
from modelgym_cli.trt.cuda import Buffer, Device
from modelgym_cli.trt.log import transcript
from modelgym_cli.trt.sdk import Sdk

# All ones is NaN in every float type, and no valid bool.
_POISON = 0xFF


class Context:
    """Serves one profile, and holds one CUDA graph: for its current shapes and addresses."""

    def __init__(
        self,
        sdk: Sdk,
        device: Device,
        engine: Any,
        native: Any,
        profile: int,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        use_graphs: bool,
    ) -> None:
        self._sdk, self._device, self.native, self.profile = sdk, device, native, profile
        self._inputs, self._outputs = inputs, outputs
        self._buffers = {spec.name: Buffer(device.stream) for spec in [*inputs, *outputs]}
        self._on_host = {
            name for name in self._buffers if engine.get_tensor_location(name) == sdk.api.TensorLocation.HOST
        }
        self._views: dict[str, Array] = {}
        self._allocators: dict[str, Any] = {}
        self._shapes: Mapping[str, Shape] | None = None
        self._output_shapes: dict[str, Shape] = {}
        self._borrowed: Mapping[str, int] | None = None
        self._can_capture = use_graphs
        self.graph: Any = None

    def set_shapes(self, feed: Feed, shapes: Mapping[str, Shape]) -> Mapping[str, Shape]:
        """Returns the shapes of the outputs, less any that depend on the data or stay on the host."""
        if shapes != self._shapes:
            self._shapes = self._borrowed = None
            self._drop_graph()
            self._infer_shapes(feed, shapes)
            self._shapes = shapes
        return {name: shape for name, shape in self._output_shapes.items() if name not in self._on_host}

    def run(self, feed: Feed, poison: bool = False, borrowed: Mapping[str, int] | None = None) -> Feed:
        """`borrowed` gives the address of each tensor in the caller's GPU memory. Returns the other outputs."""
        borrowed = borrowed or {}
        is_new = borrowed != self._borrowed
        if is_new:
            self._bind(feed, borrowed)
        for name, array in feed.items():
            if name not in borrowed:
                np.copyto(self._views[name], array)
        if poison:
            for spec in self._outputs:
                self._buffers[spec.name].fill(_POISON)
        # The first run at a shape does one-time work that must not be recorded.
        if not is_new and self.graph is None and self._can_capture and not self._allocators:
            self.graph = self._device.capture(self._enqueue)
            self._can_capture = self.graph is not None
        if self.graph is None:
            self._enqueue()
        else:
            self._device.launch(self.graph)
        self._device.synchronize()
        return {spec.name: self._result(spec) for spec in self._outputs if spec.name not in borrowed}

    def _infer_shapes(self, feed: Feed, shapes: Mapping[str, Shape]) -> None:
        with transcript() as log:
            for spec in self._inputs:
                array = feed[spec.name]
                if spec.holds_shape:
                    np.copyto(self._attach(spec, array.shape), array)
                if spec.dynamic_axes():
                    self.native.set_input_shape(spec.name, array.shape)
            try:
                unknown = self.native.infer_shapes()
            except RuntimeError:  # The shapes contradict each other, and the log says how.
                unknown = True
            if unknown or log.errors:
                given = ", ".join(f"{name} {shape_text(shape)}" for name, shape in shapes.items())
                raise InputError(
                    f"The engine cannot take {given}: {log.first_error()}",
                    "Each size is within the profile, but the model does not allow them together.",
                )
        self._output_shapes = {}
        for spec in self._outputs:
            shape = tuple(self.native.get_tensor_shape(spec.name))
            if min(shape, default=0) >= 0:
                self._output_shapes[spec.name] = shape
            elif spec.name not in self._allocators:
                self._allocators[spec.name] = _output_allocator(self._sdk, self._buffers[spec.name])
                self.native.set_output_allocator(spec.name, self._allocators[spec.name])

    def _bind(self, feed: Feed, borrowed: Mapping[str, int]) -> None:
        self._borrowed = None
        self._drop_graph()
        self._views.clear()
        shapes = {**{name: array.shape for name, array in feed.items()}, **self._output_shapes}
        for spec in [*self._inputs, *self._outputs]:
            if spec.name not in borrowed and spec.name in shapes:
                self._attach(spec, shapes[spec.name])
            elif spec.name in borrowed and not self.native.set_tensor_address(spec.name, borrowed[spec.name]):
                raise InputError(f"TensorRT cannot use '{spec.name}' where it lies.", "Pass a copy, which is aligned.")
        self._borrowed = borrowed

    def _attach(self, spec: TensorSpec, shape: Shape) -> Array:
        buffer = self._buffers[spec.name]
        buffer.reserve(math.prod(shape) * np.dtype(spec.dtype).itemsize)
        on_host = spec.name in self._on_host
        self.native.set_tensor_address(spec.name, buffer.host_address if on_host else buffer.device_address)
        self._views[spec.name] = buffer.view(shape, spec.dtype)
        return self._views[spec.name]

    def _enqueue(self) -> None:
        staged = self._views.keys() - self._on_host
        for spec in self._inputs:
            if spec.name in staged:
                self._buffers[spec.name].upload(self._views[spec.name].nbytes)
        self._execute()
        for spec in self._outputs:
            if spec.name in staged:
                self._buffers[spec.name].download(self._views[spec.name].nbytes)

    def _execute(self) -> None:
        """Queue the engine alone, on whatever its input buffers hold."""
        with transcript() as log:
            if not self.native.execute_async_v3(self._device.stream):
                raise ToolError(
                    f"{self._sdk} failed to run the engine: {log.first_error()}", "Run with -v for its log."
                )

    def time(self, runs: int) -> list[float]:
        """GPU milliseconds for the engine alone, on the inputs of the last run."""
        graph = self._device.capture(self._execute) if self._can_capture and not self._allocators else None
        if graph is None:
            return self._device.time(self._execute, runs)
        try:
            return self._device.time(lambda: self._device.launch(graph), runs)
        finally:
            self._device.discard(graph)

    def layer_times(self, runs: int) -> dict[str, list[float]]:
        """Milliseconds by layer, on the inputs of the last run. A profiler cannot be taken off a context again."""
        times: dict[str, list[float]] = {}

        class Profiler(self._sdk.api.IProfiler):  # type: ignore[misc, name-defined]
            def report_layer_time(self, layer_name: str, milliseconds: float) -> None:
                times.setdefault(layer_name, []).append(milliseconds)

        self.native.profiler = self._profiler = Profiler()
        for _ in range(runs):
            self._execute()
            self._device.synchronize()
        return times

    def _result(self, spec: TensorSpec) -> Array:
        if spec.name not in self._allocators:
            return self._views[spec.name].copy()
        buffer = self._buffers[spec.name]
        buffer.reserve(0)
        view = buffer.view(self._allocators[spec.name].shape, spec.dtype)
        buffer.download(view.nbytes)
        self._device.synchronize()
        return view.copy()

    def _drop_graph(self) -> None:
        if self.graph is not None:
            self._device.discard(self.graph)
            self.graph = None

    def close(self) -> None:
        self._drop_graph()
        self.native = None
        self._views.clear()
        for buffer in self._buffers.values():
            buffer.free()


def _output_allocator(sdk: Sdk, buffer: Buffer) -> Any:
    """For an output whose shape depends on the data, which TensorRT reports as it runs."""

    class Allocator(sdk.api.IOutputAllocator):  # type: ignore[misc, name-defined]
        shape: Shape = ()

        def reallocate_output(self, tensor_name: str, memory: int, size: int, alignment: int) -> int:
            try:
                buffer.reserve(size)
            except MgymError:
                return 0
            return buffer.device_address

        def reallocate_output_async(self, tensor_name: str, memory: int, size: int, alignment: int, stream: int) -> int:
            return self.reallocate_output(tensor_name, memory, size, alignment)

        def notify_shape(self, tensor_name: str, shape: Sequence[int]) -> None:
            self.shape = tuple(shape)

    return Allocator()
