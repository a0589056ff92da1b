"""Gives each run an execution context, keeping one for each shape that comes back.

NVIDIA leaves a CUDA graph's behaviour undefined once its context changes shape, so a cache of
graphs is a cache of contexts. They take turns, and so share one block of activation memory.
"""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from modelgym_cli.errors import UnavailableError
from modelgym_cli.settings.shapes import Shape
from modelgym_cli.tensors.signature import TensorSpec
from modelgym_cli.trt.cuda import Device
from modelgym_cli.trt.log import transcript
from modelgym_cli.trt.runtime.context import Context
from modelgym_cli.trt.runtime.kernel_cache import RuntimeCache
from modelgym_cli.trt.runtime.plan import check_plain_layout
from modelgym_cli.trt.sdk import Sdk

_SHAPES_REMEMBERED = 256


class ContextPool:
    def __init__(
        self,
        sdk: Sdk,
        device: Device,
        engine: Any,
        tensors: tuple[Sequence[TensorSpec], Sequence[TensorSpec]],
        most_graphs: int,
    ) -> None:
        self._sdk, self._device, self._engine, self._tensors = sdk, device, engine, tensors
        self._most_graphs = most_graphs
        self.contexts: OrderedDict[tuple[Shape, ...], Context] = OrderedDict()
        """By their inputs' shapes, the least recently used first."""
        self._seen: OrderedDict[tuple[Shape, ...], None] = OrderedDict()
        self._activations = 0
        self._cache: RuntimeCache | None = None
        self._config: Any = None

    def open_runtime_cache(self, folder: Path | None, plan: bytes) -> None:
        self._config = self._engine.create_runtime_config()
        self._cache = RuntimeCache(self._config, folder, f"{self._sdk} {self._device.gpu}", plan)

    def take(self, profile: int, shapes: Mapping[str, Shape]) -> Context:
        key = tuple(shapes.values())
        if key not in self.contexts:
            # One that has no graph to lose goes first.
            kin = [each for each, context in self.contexts.items() if context.profile == profile]
            kin.sort(key=lambda each: self.contexts[each].graph is not None)
            has_room = len(self.contexts) < self._most_graphs
            reused = self.contexts.pop(kin[0]) if kin and not (has_room and key in self._seen) else None
            self.contexts[key] = reused or self.create(profile)
            self._seen[key] = None
            if len(self._seen) > _SHAPES_REMEMBERED:
                self._seen.popitem(last=False)
        self.contexts.move_to_end(key)
        return self.contexts[key]

    def create(self, profile: int) -> Context:
        sdk, device, (inputs, outputs) = self._sdk, self._device, self._tensors
        check_plain_layout(sdk, self._engine, (*inputs, *outputs))
        size = self._engine.device_memory_size_v2
        self._activations = self._activations or device.allocate(size)
        with transcript() as log:
            native = self._create_native()
            if native is None or not native.set_optimization_profile_async(profile, device.stream):
                raise UnavailableError(
                    f"{sdk} cannot run the engine on the {device.gpu}: {log.first_error()}",
                    sdk.gpu_caveat(device.gpu) or "Free some GPU memory, or build for smaller shapes.",
                )
            native.set_device_memory(self._activations, size)
        if self._cache:
            self._cache.save()
        return Context(sdk, device, self._engine, native, profile, inputs, outputs, self._most_graphs > 0)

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
        if self._cache and self.contexts:
            self._cache.save()
        while self.contexts:
            self.contexts.popitem()[1].close()
        self._config = self._cache = self._engine = None
        self._device.release(self._activations)
