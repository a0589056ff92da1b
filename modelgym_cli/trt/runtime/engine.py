"""Runs a TensorRT plan: NumPy in, NumPy out, without PyTorch."""

import json
import os
import statistics
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from modelgym_cli.compat.python import Self
from modelgym_cli.errors import InputError, choices_hint
from modelgym_cli.files.inputs import StrPath
from modelgym_cli.formats.manifest import Manifest
from modelgym_cli.settings.engine import EngineOptions
from modelgym_cli.settings.shapes import Shape, shape_text
from modelgym_cli.tensors.engine_io import FP16_IO_PLAN_NAME
from modelgym_cli.tensors.feeds import Feed, conform, profile_shapes
from modelgym_cli.tensors.ladder import LADDER_PLAN_NAME
from modelgym_cli.tensors.multiples import check_multiples, limits_in_plan
from modelgym_cli.tensors.packing import Packing, is_packed
from modelgym_cli.tensors.profiles import best_profile
from modelgym_cli.tensors.signature import AxisLimit, TensorSpec
from modelgym_cli.trt.cuda import Device
from modelgym_cli.trt.log import sdk_logger, transcript
from modelgym_cli.trt.plugins import load_plugins
from modelgym_cli.trt.runtime.context import Context
from modelgym_cli.trt.runtime.context_pool import ContextPool
from modelgym_cli.trt.runtime.dlpack import Borrowed, DeviceTensor, aligned_addresses, borrow, is_on_gpu
from modelgym_cli.trt.runtime.fp16_io import Fp16Io
from modelgym_cli.trt.runtime.kernel_cache import cache_folder
from modelgym_cli.trt.runtime.packed import PackedPipeline
from modelgym_cli.trt.runtime.pad_axes import pad_into
from modelgym_cli.trt.runtime.pad_up import Padder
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

_DEFAULT_MAX_GRAPHS = 8


@dataclass(kw_only=True)
class _Resources:
    """What an engine holds on the GPU. It is apart from `Engine`, so that a finalizer can release it."""

    device: Device
    runtime: Any = None
    engine: Any = None
    pool: ContextPool | None = None

    def release(self) -> None:
        # TensorRT's objects must go in the reverse of the order in which they were made.
        with self.device.current():
            if self.pool is not None:
                self.pool.close()
            self.engine = None
            self.runtime = None
            self.device.close()


class Engine:
    """A loaded TensorRT engine. Buffers are reused, and repeated shapes are replayed as a CUDA graph.

    Threads may share one; their runs take turns.

    Attributes:
        inputs: The name, type and shape of each input.
        outputs: The name, type and shape of each output.
        profiles: The ranges of input shapes that it was built for.
        axis_limits: The sizes allowed on each axis that takes only multiples, under a name such as `images[2]`.
        prefix: The JSON in front of the plan in a file from Ultralytics, or None.
        packing: The `row_length` and `ladder` of an engine that was built with `--pack`, or None. Such an engine
            takes any number of texts, and `inputs`, `outputs` and `profiles` are those of the padded source.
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
        """Load an engine onto a GPU.

        Args:
            source: The engine's path, or the plan itself.
            sdk: 'tensorrt', 'rtx' or 'auto', which prefers the SDK that built the plan. None leaves it to MGYM_SDK.
            device: The index of the GPU.
            cuda_graphs: How many shapes keep a CUDA graph, besides the pinned ones. True means 8, and False none.
            runtime_cache: A folder for the kernels that TensorRT-RTX compiles. True means the user's cache folder,
                and False keeps none.
            plugins: The plugin libraries to load first. TensorRT-RTX takes none.
            dla_core: The DLA core to run on, for an engine that was built for DLA.
            allow_host_code: Run native code that the plan embeds, as a version-compatible one does.
            logger: A `logging.Logger` or a TensorRT logger, which receives TensorRT's messages.
        """
        if isinstance(source, bytes | bytearray | memoryview):
            plan, self.prefix = split_plan(bytes(source))
            label = "the plan"
        else:
            plan, self.prefix = read_plan(Path(source))
            label = os.fspath(source)
        self._ragged: dict[str, RaggedRunner] = {}
        self._logger = logger
        self._sdk = load_sdk(sdk, prefer=maker_of(plan))
        self._device = Device(device)
        self._lock = threading.Lock()
        resources = self._resources = _Resources(device=self._device)
        self._release = weakref.finalize(self, resources.release)
        with self._device.current(), transcript(logger) as log:
            resources.runtime = self._sdk.api.Runtime(sdk_logger(self._sdk))
            load_plugins(self._sdk, plugins)
            if allow_host_code:
                resources.runtime.engine_host_code_allowed = True
            if dla_core is not None:
                resources.runtime.DLA_core = dla_core
            resources.engine = resources.runtime.deserialize_cuda_engine(plan)
            if resources.engine is None:
                raise load_failure(plan, label, self._sdk, self._device.gpu, log)
            self.inputs, self.outputs = read_tensors(self._sdk, resources.engine)
            has_fp16_io = FP16_IO_PLAN_NAME in resources.engine.name.split()
            self.profiles = read_profiles(resources.engine, self.inputs)
            self.axis_limits = limits_in_plan(resources.engine.name, self.inputs, self.profiles)
            self._pool = resources.pool = ContextPool(
                sdk=self._sdk,
                device=self._device,
                engine=resources.engine,
                inputs=self.inputs,
                outputs=self.outputs,
                profiles=self.profiles,
                max_graphs=_DEFAULT_MAX_GRAPHS if cuda_graphs is True else int(cuda_graphs),
            )
            # Pins that the user named serve their own shapes and no others.
            has_ladder = LADDER_PLAN_NAME in resources.engine.name.split()
            self._padder = Padder(self.inputs, self.outputs, self.profiles if has_ladder else self.profiles[:1])
            if self._sdk.compiles_at_load:
                self._pool.open_runtime_cache(cache_folder(runtime_cache), plan)
        self._packed: PackedPipeline | None = None
        self.packing: Packing | None = None
        if is_packed(self.inputs):
            self._packed = PackedPipeline(
                pool=self._pool, device=self._device, inputs=self.inputs, outputs=self.outputs, profiles=self.profiles
            )
            self.packing = packing = self._packed.packing
            self.inputs, self.outputs, self.profiles = packing.inputs, packing.outputs, packing.profiles
        self._fp16_io = Fp16Io(self.inputs) if has_fp16_io else None

    def run(self, inputs: Mapping[str, Any], *, poison_outputs: bool = False, pad: bool = True) -> Feed:
        """Run on the narrowest profile that fits, and return the outputs by name. They are the caller's to keep.

        Args:
            inputs: An array for each input, by name. One of another type is cast, if that changes no value. An engine
                that was built with `--io-dtype fp16` also rounds floats, and warns of an output that overflows.
            poison_outputs: Fill the output buffers with NaN first, so that a value left unwritten shows.
            pad: On an engine that was built with `--pin auto`, pad the inputs up to a pinned shape where that is
                faster, and cut the outputs back. The first call that would pad an axis to some size checks that this
                changes no result. If it does, that axis is never padded.
        """
        outputs = self._run(self._conform(inputs), poison_outputs, pad)
        if self._fp16_io:
            self._fp16_io.warn_of_overflow(outputs)
        return outputs

    def _conform(self, inputs: Mapping[str, Any]) -> Feed:
        feed = conform(self._rounded(inputs), self.inputs)
        if self.axis_limits:
            check_multiples(feed, self.inputs, self.axis_limits)
        return feed

    def _rounded(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        return self._fp16_io.rounded(inputs) if self._fp16_io else inputs

    def _run(self, feed: Feed, poison_outputs: bool, pad: bool) -> Feed:
        with self._exclusive():
            if self._packed:
                return self._packed.run(feed, poison_outputs)
            padding = self._padder.choose(feed, self._run_for_proof) if pad else None
            if padding is None:
                return self._context_for(feed).run(feed, poison_outputs)
            context = self._context_for(padding.placeholders)
            outputs = context.run_in_place(padding.placeholders, partial(pad_into, feed=feed), poison_outputs)
            return padding.cut(outputs)

    def warm_up(self) -> None:
        """Compile every profile now, and not when it is first used, by running it on zeros at its opt shape."""
        with self._exclusive():
            self._pool.warm_up()

    def run_ragged(self, inputs: Mapping[str, Any], *, mask: str | None = None) -> Feed:
        """Run any number of texts, sorted by length and in parts that are padded less than the whole batch.

        Rows come back in their first order, and outputs for each token hold 0 under the padding. The first call
        checks that padding changes nothing for this model, and raises an error if it does.

        Args:
            inputs: An array for each input, by name, padded on the right.
            mask: The input that marks real tokens with 1. By default it is the one with 'mask' in its name.
        """
        if self.packing:
            find_mask(self.inputs, mask or self.packing.mask)
            return self.run(inputs)
        mask = find_mask(self.inputs, mask).name
        any_size = [replace(spec, shape=(None,) * len(spec.axes)) for spec in self.inputs]
        feed = conform(self._rounded(inputs), any_size)
        if mask not in self._ragged:
            # A strong reference would make a cycle, and keep the GPU's memory until the next collection.
            engine = weakref.proxy(self)
            multiple = self.axis_limits.get(f"{mask}[1]", AxisLimit()).multiple
            self._ragged[mask] = RaggedRunner(lambda part: engine.run(part, pad=False), self.profiles, mask, multiple)
        return self._ragged[mask].run(feed)

    def run_on_device(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Run on tensors that are already on the GPU, such as PyTorch's or CuPy's, and leave the outputs there.

        It returns when the results are ready. Reusing the same inputs and outputs lets the run be replayed as a
        CUDA graph.

        Args:
            inputs: A contiguous DLPack tensor or a NumPy array for each input, by name.
            outputs: GPU tensors to write into, by name. The other outputs are allocated.
        """
        if self.packing:
            raise InputError(
                "A packed engine packs its texts on the host, so it cannot run on tensors that are on the GPU.",
                "Use run() with NumPy arrays, or build without --pack.",
            )
        results = dict(outputs or {})
        _check_output_names(results, self.outputs)
        # PyTorch shares a tensor only while its GPU is the current one.
        with self._exclusive():
            borrowed = {
                name: borrow(name, tensor, self._device) for name, tensor in inputs.items() if is_on_gpu(tensor)
            }
            feed = self._conform({**inputs, **_placeholders(borrowed, self.inputs)})
            for name, tensor in results.items():
                borrowed[name] = borrow(name, tensor, self._device)
            context = self._context_for(feed)
            shapes = context.device_output_shapes()
            addresses = {}
            for spec in self.outputs:
                if spec.name in results:
                    _check_output_tensor(borrowed[spec.name], spec, shapes.get(spec.name))
                elif spec.name in shapes:
                    results[spec.name] = DeviceTensor(self._device, shapes[spec.name], spec.dtype)
                    addresses[spec.name] = results[spec.name].address
            with aligned_addresses(borrowed, feed.keys(), self._device) as lent:
                return context.run(feed, borrowed=addresses | lent) | results

    def gpu_times(self, inputs: Mapping[str, Any], runs: int = 100, *, pad: bool = True) -> list[float]:
        """Return the GPU milliseconds of each run, without the copies to and from the host.

        Args:
            inputs: An array for each input, by name.
            runs: How many runs to time.
            pad: Time the pinned shape that `run` would pad these inputs to, if there is one.
        """
        feed = self._conform(inputs)
        with self._exclusive():
            if self._packed:
                return self._packed.gpu_times(feed, runs)
            feed = self._padded(feed) if pad else feed
            context = self._context_for(feed)
            context.run(feed)
            return context.time(runs)

    def layer_times(self, inputs: Mapping[str, Any], runs: int = 20, *, pad: bool = True) -> dict[str, float]:
        """Return each layer's median milliseconds. Timing them one by one adds a few microseconds to each.

        Args:
            inputs: An array for each input, by name.
            runs: How many runs to take the median of.
            pad: Time the pinned shape that `run` would pad these inputs to, if there is one.
        """
        feed = self._conform(inputs)
        with self._exclusive():
            if self._packed:
                return self._packed.layer_times(feed, runs)
            feed = self._padded(feed) if pad else feed
            shapes = profile_shapes(feed, self.inputs)
            with closing(self._pool.create(best_profile(self.profiles, shapes))) as context:
                context.set_shapes(feed, shapes)
                context.run(feed)
                return {name: statistics.median(times) for name, times in context.layer_times(runs).items()}

    def layers(self) -> list[Any]:
        """Return what TensorRT says of each layer: its name, or a record if it was built with detailed profiling."""
        as_json = self._sdk.api.LayerInformationFormat.JSON
        with self._exclusive():
            text = self._resources.engine.create_engine_inspector().get_engine_information(as_json)
        return list(json.loads(text or "{}").get("Layers", []))

    def close(self) -> None:
        """Free the engine's GPU memory, once any run in progress has ended. Outputs already returned stay valid."""
        with self._lock:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Give this thread sole use of the engine, with its GPU current and its logger listening."""
        with self._lock, self._device.current(), transcript(self._logger):
            if self._resources.engine is None:
                raise InputError("The engine is closed.", "Use it inside its `with` block, or load it again.")
            yield
            self._pool.save_new_kernels()

    def _context_for(self, feed: Feed) -> Context:
        """Return a context that is set to the feed's shapes."""
        shapes = profile_shapes(feed, self.inputs)
        context = self._pool.take(shapes)
        context.set_shapes(feed, shapes)
        return context

    def _padded(self, feed: Feed) -> Feed:
        """Return the feed as `run` would give it to the engine."""
        padding = self._padder.choose(feed, self._run_for_proof)
        if padding is None:
            return feed
        padded = {name: np.empty(array.shape, array.dtype) for name, array in padding.placeholders.items()}
        pad_into(padded, feed)
        return padded

    def _run_for_proof(self, feed: Feed) -> Feed:
        context = self._context_for(feed)
        if context.has_data_dependent_shapes:
            raise InputError("An output's shape depends on the data, so padding cannot be cut from it.")
        return context.run(feed)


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


def _placeholders(borrowed: Mapping[str, Borrowed], inputs: Sequence[TensorSpec]) -> Feed:
    """Check the types of the inputs on the GPU, and return arrays of their shapes that take no memory."""
    placeholders = {}
    for spec in inputs:
        tensor = borrowed.get(spec.name)
        if tensor is None:
            continue
        if spec.holds_shape or tensor.dtype != spec.dtype:
            wanted = "a NumPy array, since it is a shape" if spec.holds_shape else spec.dtype
            raise InputError(f"The input '{spec.name}' is {tensor.dtype} on the GPU.", f"Give {wanted}.")
        placeholders[spec.name] = np.broadcast_to(np.zeros((), spec.dtype), tensor.shape)
    return placeholders


def _check_output_names(given: Iterable[str], outputs: Sequence[TensorSpec]) -> None:
    names = [spec.name for spec in outputs]
    for name in given:
        if name not in names:
            raise InputError(f"The engine has no output '{name}'.", choices_hint(name, names, "Outputs"))


def _check_output_tensor(tensor: Borrowed, spec: TensorSpec, shape: Shape | None) -> None:
    """Refuse a tensor that cannot take an output. `shape` is None for an output that no tensor can take."""
    if tensor.shape == shape and tensor.dtype == spec.dtype:
        return
    hint = "Leave it out." if shape is None else f"It must be {spec.dtype} {shape_text(shape)}."
    raise InputError(f"The tensor given for '{spec.name}' is {tensor.dtype} {shape_text(tensor.shape)}.", hint)
