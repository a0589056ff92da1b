"""Compiles an ONNX file into a plan: one strongly typed path for every SDK."""

import logging
import shlex
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from modelgym_cli.compat.python import Self
from modelgym_cli.errors import InputError, UnavailableError, install_command, listing
from modelgym_cli.formats.tables.table import Table
from modelgym_cli.settings.builder import BuilderSettings
from modelgym_cli.settings.flags import flag_name
from modelgym_cli.settings.shapes import shape_text
from modelgym_cli.tensors.profiles import Profile, is_exact
from modelgym_cli.tensors.signature import TensorSpec
from modelgym_cli.trt.builder.configure import Configuration
from modelgym_cli.trt.builder.failures import build_failure, check_warnings, parse_failure, shape_input_failure
from modelgym_cli.trt.builder.fallbacks import Fallbacks, layers_on_gpu, tensors_without_scales
from modelgym_cli.trt.builder.monitor import build_monitor
from modelgym_cli.trt.builder.timing_cache import TimingCache
from modelgym_cli.trt.builder.weak_typing import WeakTyping, apply_weak_typing, cache_calibrator
from modelgym_cli.trt.cuda import Device, Gpu, find_gpu, load_bindings
from modelgym_cli.trt.log import Transcript, sdk_logger, transcript
from modelgym_cli.trt.plugins import load_plugins
from modelgym_cli.trt.sdk import Sdk

_log = logging.getLogger(__name__)

MIN_COMPUTE_CAPABILITY = {"bf16": 80, "fp8": 89}


class Compiler:
    """A configured TensorRT builder, for use in a `with` block.

    The settings are applied when it is made, so that a refusal comes before any long work.
    """

    def __init__(self, sdk: Sdk, settings: BuilderSettings, *, tf32: bool, device: int, logger: Any = None) -> None:
        self.sdk = sdk
        self._settings = settings
        self.gpu = _gpu_to_build_on(sdk, device)
        # TensorRT 10 runs DLA only from a weakly typed network.
        self.is_weak = settings.weakly_typed or (settings.dla_core is not None and sdk.has_weak_typing)
        self.fallbacks = Fallbacks()
        """What the last build did in place of what it was asked."""
        with ExitStack() as stack:
            if self.gpu is not None:
                cuda = Device(device)
                stack.enter_context(cuda.current())
                stack.callback(cuda.close)
            self._log = stack.enter_context(transcript(logger))
            self._builder = create_builder(sdk, self._log)
            self._config = self._builder.create_builder_config()
            self._configuration = Configuration(sdk, self._config, self._log)
            self._log.errors.clear()
            self._configuration.apply(settings, tf32, self._builder.num_DLA_cores)
            load_plugins(sdk, settings.plugin)
            self._timing_cache = None
            if settings.timing_cache and "timing_cache" not in self._configuration.no_effect:
                self._timing_cache = TimingCache(Path(settings.timing_cache), sdk, self._config, self._log)
            self._check_typing_flags()
            for name, reason in self._configuration.no_effect.items():
                _log.warning("%s has no effect: %s.", flag_name(name), reason)
            self._cleanup = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _check_typing_flags(self) -> None:
        """Refuse the typing flags that conflict, and record those that have no effect."""
        no_effect = self._configuration.no_effect
        if self.is_weak and self._settings.strongly_typed:
            raise UnavailableError(f"{self.sdk} cannot use DLA with --strongly-typed.", "Drop one of the two.")
        if not self.is_weak:
            for name in self._settings.constraint_flags:
                no_effect[name] = "the types in the graph are always obeyed"
        if self._settings.strongly_typed:
            no_effect["strongly_typed"] = "every build is strongly typed, though alone it means --precision none"

    @property
    def effective(self) -> dict[str, Any]:
        """The settings that the SDK will really use, as a manifest records them."""
        return {
            **self._configuration.effective,
            "weakly_typed": self.is_weak,
            "timing_cache": str(self._settings.timing_cache) if self._timing_cache else None,
            "plugin": list(self._settings.plugin) if self.sdk.takes_plugins else [],
            "no_effect": self._configuration.no_effect,
        }

    def check_target(self, precision: str) -> None:
        """Refuse a precision that a target GPU does not have.

        RTX would build FP8 for any target without a warning, and the engine would then fail where it is used.
        """
        needed = MIN_COMPUTE_CAPABILITY.get(precision, 0)
        targets = [int(number) for number in self._configuration.effective["compute_capability"]]
        if not targets and self.gpu:
            targets = [self.gpu.compute_capability]
        if too_old := [target / 10 for target in targets if target < needed]:
            raise UnavailableError(
                f"{precision} needs compute capability {needed / 10} or more, and the target has {listing(too_old)}.",
                "Use --precision fp16 or int8, or build for a newer GPU.",
            )
        if not targets and precision == "fp8":
            _log.warning("With no GPU the target is unknown. fp8 needs 8.9 or more: --compute-capability 89,120")

    def check_profiles(self, profiles: Sequence[Profile]) -> None:
        """Refuse a range of shapes on a DLA. With GPU fallback, TensorRT would move the whole model to the GPU."""
        general = profiles[0]
        if self._settings.dla_core is None:
            return
        if is_exact(general):
            if any(pin != general for pin in profiles[1:]):
                raise InputError("A DLA takes one exact shape, and a pin adds another.", "Drop --pin.")
            return
        ranges = listing(f"'{name}' is {bounds}" for name, bounds in general.items() if bounds.min != bounds.max)
        shapes = ",".join(f"{name}:{shape_text(bounds.opt)}" for name, bounds in general.items())
        raise InputError(
            f"A DLA takes one exact shape, and {ranges}.",
            f"Give one in place of the other shape flags, such as --shapes {shlex.quote(shapes)}",
        )

    def compile(
        self,
        model: Path,
        inputs: Sequence[TensorSpec],
        profiles: Sequence[Profile],
        operators: Mapping[str, str],
        weak: WeakTyping | None = None,
        name: str | None = None,
    ) -> memoryview:
        """Build an ONNX file, and return the plan.

        Args:
            model: The ONNX file.
            inputs: Its inputs.
            profiles: The ranges of input shapes to build for.
            operators: Each node's operator by the node's name, for error messages.
            weak: What a weakly typed build needs. None builds strongly typed.
            name: What the engine will give as its name.
        """
        flags = 0 if weak else 1 << int(self.sdk.api.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        network = self._builder.create_network(flags)
        # The parser owns the network's weights, so it must live until the build ends.
        parser = self.sdk.api.OnnxParser(network, sdk_logger(self.sdk))
        self._log.errors.clear()
        if not parser.parse_from_file(str(model)):
            raise parse_failure(self.sdk, parser, self._log, has_gpu=self.gpu is not None)
        if self._settings.version_compatible:
            self._add_parser_plugins(parser.get_used_vc_plugin_libraries())
        if name:
            network.name = name
        tensors = [network.get_input(index) for index in range(network.num_inputs)]
        self._check_shape_inputs(tensors, inputs)
        dynamic = [tensor for tensor in tensors if _needs_profile(tensor)]
        if dynamic:
            self._add_profiles(dynamic, profiles)
        if weak:
            apply_weak_typing(self.sdk, network, self._configuration, self._settings, weak)
            if weak.table:
                self._set_calibrator(weak.table, dynamic, profiles)
        plan = self._build(network, operators)
        is_dla = self._settings.dla_core is not None
        self.fallbacks = Fallbacks(
            gpu_layers=layers_on_gpu(self.sdk, network, self._config, self._log) if is_dla else None,
            unscaled_tensors=tensors_without_scales(self._log) if weak and weak.table else None,
        )
        return plan

    def _add_parser_plugins(self, libraries: list[str]) -> None:
        """Give a version-compatible engine the plugin libraries that the parser used for operators, as trtexec does."""
        if not libraries:
            return
        for library in libraries:
            self._builder.get_plugin_registry().load_library(library)
        if self._settings.exclude_lean_runtime:
            _log.warning("The engine needs %s, and does not hold it. Load it with --plugin.", listing(libraries))
        else:
            self._config.plugins_to_serialize = libraries

    def _check_shape_inputs(self, tensors: Sequence[Any], inputs: Sequence[TensorSpec]) -> None:
        """Refuse an input that TensorRT takes as a shape tensor and mgym does not, as no profile gives its values."""
        known = {spec.name for spec in inputs if spec.holds_shape}
        if unexpected := [tensor.name for tensor in tensors if tensor.is_shape_tensor and tensor.name not in known]:
            raise shape_input_failure(self.sdk, unexpected)

    def _add_profiles(self, tensors: Sequence[Any], profiles: Sequence[Profile]) -> None:
        for profile in profiles:
            if self._config.add_optimization_profile(self._native_profile(tensors, profile)) < 0:
                raise InputError(f"{self.sdk} refused a profile: {self._log.first_error()}", "Check the shape flags.")

    def _set_calibrator(self, table: Table, dynamic: Sequence[Any], profiles: Sequence[Profile]) -> None:
        # TensorRT calls back into it during the build, so a reference is kept.
        self._calibrator = cache_calibrator(self.sdk, table)
        self._config.int8_calibrator = self._calibrator
        if dynamic:
            self._config.set_calibration_profile(self._native_profile(dynamic, profiles[0], opt_only=True))

    def _native_profile(self, tensors: Sequence[Any], profile: Profile, *, opt_only: bool = False) -> Any:
        native = self._builder.create_optimization_profile()
        for tensor in tensors:
            bounds = profile[tensor.name]
            sizes = (bounds.opt, bounds.opt, bounds.opt) if opt_only else (bounds.min, bounds.opt, bounds.max)
            set_bounds = native.set_shape_input if tensor.is_shape_tensor else native.set_shape
            try:
                set_bounds(tensor.name, *sizes)
            except RuntimeError as error:  # The bindings raise where C++ returns false, and the log says why.
                raise InputError(
                    f"{self.sdk} refused {bounds} for '{tensor.name}': {self._log.first_error()}",
                    "Check the shape flags.",
                ) from error
        return native

    def _build(self, network: Any, operators: Mapping[str, str]) -> memoryview:
        with build_monitor(self.sdk) as monitor:
            self._config.progress_monitor = monitor
            plan = self._builder.build_serialized_network(network, self._config)
        check_warnings(self._log)
        if plan is None:
            workspace = self._settings.workspace_bytes
            raise build_failure(self.sdk, self._log, operators, has_gpu=self.gpu is not None, workspace_bytes=workspace)
        if self._timing_cache:
            self._timing_cache.save()
        return memoryview(plan)


def create_builder(sdk: Sdk, log: Transcript) -> Any:
    """Return a new TensorRT builder, or raise an error with the reason from `log`."""
    try:
        return sdk.api.Builder(sdk_logger(sdk))
    except TypeError as error:  # What the bindings raise when the library returns no builder.
        raise UnavailableError(
            f"{sdk} could not start: {log.first_error()}", "Check the driver and the SDK with: mgym doctor"
        ) from error


def _gpu_to_build_on(sdk: Sdk, device: int) -> Gpu | None:
    """Return the GPU, or None if there is none and the build can do without."""
    if gpu := find_gpu(device):
        return gpu
    if device or not sdk.builds_without_gpu:
        load_bindings()  # Without them no GPU is found, though there may be one.
    hint = f"Build on the GPU machine. TensorRT-RTX builds with no GPU and no --device: {install_command('rtx')}"
    if device:
        raise UnavailableError(f"--device {device} names a GPU, and there is none.", hint)
    if not sdk.builds_without_gpu:
        raise UnavailableError(f"{sdk} needs a GPU to build, and there is none.", hint)
    return None


def _needs_profile(tensor: Any) -> bool:
    return bool(tensor.is_shape_tensor) or -1 in tuple(tensor.shape)
