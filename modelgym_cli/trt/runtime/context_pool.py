"""Gives each run an execution context, keeping one for each shape that comes back.

NVIDIA leaves a CUDA graph's behaviour undefined once its context changes shape, so a cache of
graphs is a cache of contexts. They take turns, and so share one block of activation memory.
"""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from modelgym_cli.errors import UnavailableError
from modelgym_cli.settings.shapes import Shape
from modelgym_cli.tensors.feeds import Array, profile_shapes
from modelgym_cli.tensors.profiles import Profile, best_profile, is_exact
from modelgym_cli.tensors.signature import TensorSpec
from modelgym_cli.trt.cuda import Device
from modelgym_cli.trt.log import transcript
from modelgym_cli.trt.runtime.context import Context
from modelgym_cli.trt.runtime.kernel_cache import RuntimeCache
from modelgym_cli.trt.runtime.plan import check_plain_layout
from modelgym_cli.trt.sdk import Sdk

_SHAPES_REMEMBERED = 256

# The shape of each input, in the engine's order.
_Key = tuple[Shape, ...]


class ContextPool:
    """An engine's execution contexts, by the input shapes that each last served."""

    def __init__(
        self,
        *,
        sdk: Sdk,
        device: Device,
        engine: Any,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        profiles: Sequence[Profile],
        max_graphs: int,
    ) -> None:
        self._sdk = sdk
        self._device = device
        self._engine = engine
        self._inputs = inputs
        self._outputs = outputs
        self._profiles = profiles
        self._pinned = {index for index, profile in enumerate(profiles) if is_exact(profile)}
        self._max_graphs = max_graphs
        self.contexts: OrderedDict[_Key, Context] = OrderedDict()
        """The least recently used comes first."""
        self._seen: OrderedDict[_Key, None] = OrderedDict()
        self._activations_address = 0
        self._cache: RuntimeCache | None = None
        self._config: Any = None
        self._was_used = False
        self._has_new_context = False

    def open_runtime_cache(self, folder: Path | None, plan: bytes) -> None:
        """Make the contexts share their compiled kernels, and keep those in `folder`. Only RTX has this."""
        self._config = self._engine.create_runtime_config()
        self._cache = RuntimeCache(self._config, folder, f"{self._sdk} {self._device.gpu}", plan)

    def take(self, shapes: Mapping[str, Shape]) -> Context:
        """Return the context for a run with these shapes, on the narrowest profile that fits them."""
        key = tuple(shapes.values())
        if key not in self.contexts:
            self.contexts[key] = self._reuse_or_create(best_profile(self._profiles, shapes), key)
            self._seen[key] = None
            if len(self._seen) > _SHAPES_REMEMBERED:
                self._seen.popitem(last=False)
        self.contexts.move_to_end(key)
        return self.contexts[key]

    def _reuse_or_create(self, profile: int, key: _Key) -> Context:
        """Give shapes that come back a context of their own while there is room. Others take one over."""
        # A pinned profile keeps its one context for good, and takes no room from the shapes of a range.
        has_room = sum(context.profile not in self._pinned for context in self.contexts.values()) < self._max_graphs
        reusable = [other for other, context in self.contexts.items() if context.profile == profile]
        if not reusable or (has_room and key in self._seen):
            return self.create(profile)
        # One that has no graph to lose goes first, and otherwise the least recently used.
        evicted = min(reusable, key=lambda other: self.contexts[other].graph is not None)
        return self.contexts.pop(evicted)

    def create(self, profile: int) -> Context:
        """Return a new context, which is not yet in the pool."""
        check_plain_layout(self._sdk, self._engine, (*self._inputs, *self._outputs))
        size = self._engine.device_memory_size_v2
        if not self._activations_address:
            self._activations_address = self._device.allocate(size)
        with transcript() as log:
            native = self._create_native()
            if native is None or not self._select_profile(native, profile):
                gpu = self._device.gpu
                raise UnavailableError(
                    f"{self._sdk} cannot run the engine on the {gpu}: {log.first_error()}",
                    self._sdk.gpu_caveat(gpu) or "Free some GPU memory, or build for smaller shapes.",
                )
            native.set_device_memory(self._activations_address, size)
        self._was_used = self._has_new_context = True
        return Context(
            sdk=self._sdk,
            device=self._device,
            engine=self._engine,
            native=native,
            profile=profile,
            inputs=self._inputs,
            outputs=self._outputs,
            use_graphs=self._max_graphs > 0,
        )

    def warm_up(self) -> None:
        """Run every profile on zeros at its opt shape, which compiles its kernels."""
        for index, profile in enumerate(self._profiles):
            feed = {spec.name: _opt_input(spec, profile) for spec in self._inputs}
            shapes = profile_shapes(feed, self._inputs)
            # Where a narrower profile serves these shapes, the pool has no place for this one's context.
            is_kept = best_profile(self._profiles, shapes) == index
            with nullcontext(self.take(shapes)) if is_kept else closing(self.create(index)) as context:
                context.set_shapes(feed, shapes)
                # The second run records the CUDA graph.
                context.run(feed)
                context.run(feed)

    def save_new_kernels(self) -> None:
        """Save the kernels if a context is new. Call it after a run, since the first at a shape compiles more."""
        if self._has_new_context and self._cache:
            self._cache.save()
        self._has_new_context = False

    def _select_profile(self, native: Any, profile: int) -> bool:
        try:
            native.set_optimization_profile_async(profile, self._device.stream)
        except RuntimeError:  # The bindings raise where C++ returns false, and the log says why.
            return False
        return True

    def _create_native(self) -> Any:
        api = self._sdk.api
        shared = api.ExecutionContextAllocationStrategy.USER_MANAGED
        if self._cache is None:
            return self._engine.create_execution_context(shared)
        config = self._config
        config.set_execution_context_allocation_strategy(shared)
        config.set_runtime_cache(self._cache.native)
        # The default swaps kernels in from a background thread, so equal inputs give unequal results.
        config.dynamic_shapes_kernel_specialization_strategy = api.DynamicShapesKernelSpecializationStrategy.EAGER
        return self._engine.create_execution_context(config)

    def close(self) -> None:
        """Save the kernels, close every context, and free the activation memory."""
        if self._cache and self._was_used:
            self._cache.save()
        while self.contexts:
            _, context = self.contexts.popitem()
            context.close()
        self._config = None
        self._cache = None
        self._engine = None
        self._device.release(self._activations_address)


def _opt_input(spec: TensorSpec, profile: Profile) -> Array:
    """Return zeros of the input's opt shape, or its opt values if it is itself a shape."""
    opt = profile[spec.name].opt
    if spec.holds_shape:
        return np.array(opt, spec.dtype).reshape([size for size in spec.axes if isinstance(size, int)])
    return np.zeros(opt, spec.dtype)
