"""One execution context: its buffers, its current shapes and the CUDA graph recorded for them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from modelgym_cli.errors import InputError, MgymError, ToolError
from modelgym_cli.settings.shapes import Shape, shape_text
from modelgym_cli.tensors.feeds import Array, Feed, shapes_of
from modelgym_cli.tensors.signature import TensorSpec
from modelgym_cli.trt.cuda import Buffer, Device
from modelgym_cli.trt.log import transcript
from modelgym_cli.trt.sdk import Sdk

# All ones is NaN in every float type, and no valid bool.
_POISON = 0xFF
# The driver uploads a large array sooner than it can be copied to pinned memory and uploaded from there.
# A small one is better left to the CUDA graph, which saves a call.
_LEAST_DIRECT_BYTES = 2**21


class Context:
    """A TensorRT execution context for one profile, with a buffer for each tensor.

    It holds at most one CUDA graph, which is recorded on the second run in a row with the same shapes and addresses.
    """

    def __init__(
        self,
        *,
        sdk: Sdk,
        device: Device,
        engine: Any,
        native: Any,
        profile: int,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        use_graphs: bool,
    ) -> None:
        self._sdk = sdk
        self._device = device
        self.native = native
        self.profile = profile
        self._inputs = inputs
        self._outputs = outputs
        self._buffers = {spec.name: Buffer(device.stream) for spec in [*inputs, *outputs]}
        self._on_host = {
            name for name in self._buffers if engine.get_tensor_location(name) == sdk.api.TensorLocation.HOST
        }
        self._views: dict[str, Array] = {}
        """The host side of each buffer that is bound, as an array of the tensor's current shape."""
        self._allocators: dict[str, Any] = {}
        """One for each output whose shape depends on the data."""
        self._shapes: Mapping[str, Shape] | None = None
        self._output_shapes: dict[str, Shape] = {}
        self._borrowed: Mapping[str, int] | None = None
        """The caller's addresses that are bound. None means that the next run must bind every tensor again."""
        self._can_capture = use_graphs
        self.graph: Any = None

    def set_shapes(self, feed: Feed, shapes: Mapping[str, Shape]) -> None:
        """Prepare for a run on this feed. `shapes` is its `profile_shapes`."""
        if shapes == self._shapes:
            return
        # If the engine refuses the new shapes, the old ones no longer hold either.
        self._shapes = None
        self._borrowed = None
        self._drop_graph()
        self._set_input_shapes(feed, shapes)
        self._read_output_shapes()
        self._shapes = shapes

    @property
    def has_data_dependent_shapes(self) -> bool:
        """Whether only a run can tell some output's shape."""
        return bool(self._allocators)

    def device_output_shapes(self) -> dict[str, Shape]:
        """Return the shapes of the outputs, less any that depend on the data or stay on the host."""
        return {name: shape for name, shape in self._output_shapes.items() if name not in self._on_host}

    def run(self, feed: Feed, poison: bool = False, borrowed: Mapping[str, int] | None = None) -> Feed:
        """Run once and wait, then return copies of the outputs that are not borrowed.

        Args:
            feed: The inputs, in the shapes last given to `set_shapes`.
            poison: Fill the output buffers with NaN first.
            borrowed: The address of each tensor that lies in the caller's GPU memory.
        """
        self.start(feed, poison, borrowed)
        return self.finish()

    def start(self, feed: Feed, poison: bool = False, borrowed: Mapping[str, int] | None = None) -> None:
        """Queue a run without waiting for it. Until `finish`, the GPU owns the feed and the context's buffers."""
        borrowed = borrowed or {}
        is_repeat = borrowed == self._borrowed
        if not is_repeat:
            self._bind(feed, borrowed)
        for name, array in feed.items():
            if name not in borrowed:
                self._stage(name, array)
        self._launch(is_repeat, poison)

    def _stage(self, name: str, array: Array) -> None:
        """Upload a large input now, and leave any other in pinned memory for the run to upload."""
        view = self._views[name]
        if self._is_uploaded_directly(name):
            if array.dtype != view.dtype or not array.flags.c_contiguous:
                np.copyto(view, array)
                array = view
            self._buffers[name].upload_from(array)
        else:
            np.copyto(view, array)

    def _is_uploaded_directly(self, name: str) -> bool:
        return name not in self._on_host and self._views[name].nbytes >= _LEAST_DIRECT_BYTES

    def run_in_place(self, placeholders: Feed, fill: Callable[[Feed], None], poison: bool = False) -> Feed:
        """Run once and wait, then return the outputs' own buffers, which the next run overwrites.

        Args:
            placeholders: Arrays of the shapes last given to `set_shapes`. No output's shape may depend on the data.
            fill: Writes the inputs into the buffers that it is given, by name.
            poison: Fill the output buffers with NaN first.
        """
        is_repeat = self._borrowed == {}
        if not is_repeat:
            self._bind(placeholders, {})
        fill(self._views)
        for name in placeholders:
            if self._is_uploaded_directly(name):
                self._buffers[name].upload_from(self._views[name])
        self._launch(is_repeat, poison)
        return self.finish_in_place()

    def finish_in_place(self) -> Feed:
        """Wait for the queued run, then return the outputs' own buffers, which the next run overwrites."""
        self._device.synchronize()
        return {spec.name: self._views[spec.name] for spec in self._outputs}

    def _launch(self, is_repeat: bool, poison: bool) -> None:
        """Queue a run on what the buffers hold."""
        if poison:
            self._poison_outputs()
        # The first run at a shape does one-time work that must not be recorded.
        if is_repeat and self.graph is None and self._can_capture:
            self.graph = self._device.capture(self._enqueue)
            self._can_capture = self.graph is not None
        if self.graph is None:
            self._enqueue()
        else:
            self._device.launch(self.graph)

    def finish(self) -> Feed:
        """Wait for the run that `start` queued, then return copies of the outputs that are not borrowed."""
        self._device.synchronize()
        borrowed = self._borrowed or {}
        return {spec.name: self._result(spec) for spec in self._outputs if spec.name not in borrowed}

    def _poison_outputs(self) -> None:
        for spec in self._outputs:
            self._buffers[spec.name].fill(_POISON)

    def _set_input_shapes(self, feed: Feed, shapes: Mapping[str, Shape]) -> None:
        with transcript() as log:
            for spec in self._inputs:
                array = feed[spec.name]
                if spec.holds_shape:
                    np.copyto(self._attach(spec, array.shape), array)
                if spec.dynamic_axes():
                    self.native.set_input_shape(spec.name, array.shape)
            try:
                unresolved = bool(self.native.infer_shapes())
            except RuntimeError:  # The shapes contradict each other, and the log says how.
                unresolved = True
            if unresolved or log.errors:
                given = ", ".join(f"{name} {shape_text(shape)}" for name, shape in shapes.items())
                raise InputError(
                    f"The engine cannot take {given}: {log.first_error()}",
                    "Each size is within the profile, but the model does not allow them together.",
                )

    def _read_output_shapes(self) -> None:
        """Note each output's shape, or give it an allocator if only the run will tell."""
        self._output_shapes = {}
        for spec in self._outputs:
            shape = tuple(self.native.get_tensor_shape(spec.name))
            if all(size >= 0 for size in shape):
                self._output_shapes[spec.name] = shape
            elif spec.name not in self._allocators:
                self._allocators[spec.name] = _output_allocator(self._sdk, self._buffers[spec.name])
                self.native.set_output_allocator(spec.name, self._allocators[spec.name])
                # A graph would not repeat the calls to the allocator.
                self._can_capture = False

    def _bind(self, feed: Feed, borrowed: Mapping[str, int]) -> None:
        """Tell TensorRT where each tensor lies: in the caller's memory, or else in its buffer."""
        self._borrowed = None
        self._drop_graph()
        self._views.clear()
        shapes = shapes_of(feed) | self._output_shapes
        for spec in [*self._inputs, *self._outputs]:
            if spec.name in borrowed:
                self._attach_borrowed(spec.name, borrowed[spec.name])
            elif spec.name in shapes:
                self._attach(spec, shapes[spec.name])
        self._borrowed = borrowed

    def _attach_borrowed(self, name: str, address: int) -> None:
        if not self.native.set_tensor_address(name, address):
            raise InputError(f"TensorRT cannot use '{name}' where it lies.", "Pass a copy, which is aligned.")

    def _attach(self, spec: TensorSpec, shape: Shape) -> Array:
        """Bind a tensor to its buffer, and return the buffer's host side."""
        buffer = self._buffers[spec.name]
        buffer.reserve(math.prod(shape) * np.dtype(spec.dtype).itemsize)
        address = buffer.host_address if spec.name in self._on_host else buffer.device_address
        self.native.set_tensor_address(spec.name, address)
        self._views[spec.name] = buffer.view(shape, spec.dtype)
        return self._views[spec.name]

    def _enqueue(self) -> None:
        """Queue a whole run: the small inputs' uploads, the engine and the downloads."""
        staged = self._views.keys() - self._on_host
        for spec in self._inputs:
            if spec.name in staged and not self._is_uploaded_directly(spec.name):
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
        """Return the GPU milliseconds of each run of the engine alone, on the inputs of the last run."""
        graph = self._device.capture(self._execute) if self._can_capture else None
        if graph is None:
            return self._device.time(self._execute, runs)
        try:
            return self._device.time(lambda: self._device.launch(graph), runs)
        finally:
            self._device.discard(graph)

    def layer_times(self, runs: int) -> dict[str, list[float]]:
        """Return each layer's milliseconds in each run, on the inputs of the last run.

        A profiler cannot be taken off a context again, so close the context afterwards.
        """
        times: dict[str, list[float]] = {}

        class Profiler(self._sdk.api.IProfiler):  # type: ignore[misc, name-defined]
            def report_layer_time(self, layer_name: str, milliseconds: float) -> None:
                times.setdefault(layer_name, []).append(milliseconds)

        # TensorRT calls back into it, so a reference is kept.
        self._profiler = Profiler()
        self.native.profiler = self._profiler
        for _ in range(runs):
            self._execute()
            self._device.synchronize()
        return times

    def _result(self, spec: TensorSpec) -> Array:
        if spec.name not in self._allocators:
            return np.copy(self._views[spec.name])
        # Its size was not known when the run was queued, so it is downloaded only now.
        buffer = self._buffers[spec.name]
        # TensorRT may not have asked for memory, if the output is empty.
        buffer.reserve(0)
        view = buffer.view(self._allocators[spec.name].shape, spec.dtype)
        buffer.download(view.nbytes)
        self._device.synchronize()
        return np.copy(view)

    def _drop_graph(self) -> None:
        if self.graph is not None:
            self._device.discard(self.graph)
            self.graph = None

    def close(self) -> None:
        """Destroy the graph and the native context, then free the buffers that they used."""
        self._drop_graph()
        self.native = None
        self._views.clear()
        for buffer in self._buffers.values():
            buffer.free()


def _output_allocator(sdk: Sdk, buffer: Buffer) -> Any:
    """Return an allocator for an output whose shape depends on the data, which TensorRT reports as it runs."""

    class Allocator(sdk.api.IOutputAllocator):  # type: ignore[misc, name-defined]
        shape: Shape = ()

        def reallocate_output(self, tensor_name: str, memory: int, size: int, alignment: int) -> int:
            try:
                buffer.reserve(size)
            except MgymError:  # A null address tells TensorRT that there is no memory.
                return 0
            return buffer.device_address

        def reallocate_output_async(self, tensor_name: str, memory: int, size: int, alignment: int, stream: int) -> int:
            return self.reallocate_output(tensor_name, memory, size, alignment)

        def notify_shape(self, tensor_name: str, shape: Sequence[int]) -> None:
            self.shape = tuple(shape)

    return Allocator()
