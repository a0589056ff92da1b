"""The builder's side of the stand-in. Each class has the name of the real one that it is held to."""

import collections
import json
import types

import onnx
import tensorrt_bindings as real

from modelgym_cli.graph.analysis.signature import read_signature
from modelgym_cli.graph.io.loading import load_model
from tests.support.stand_in.checked import Checked, check_call, unwrapped
from tests.support.stand_in.runtime import DTYPES, MAGIC, Runtime

# What a test may change of the machine, and what the last build was given.
machine = types.SimpleNamespace(dla_cores=0, gpu="A", config=None, network=None, during_build=lambda: None)
# Some of the operators that a DLA runs, and the library that a version-compatible InstanceNormalization needs.
DLA_OPERATORS = ("Add", "Conv", "Gemm", "MatMul", "Relu")
VC_PLUGINS = "/usr/lib/libnvinfer_vc_plugin.so"


def make_module():
    """Return a `tensorrt` module that has the real enums and base classes, and the stand-in's behaviour."""
    module = types.ModuleType("tensorrt")
    vars(module).update({name: getattr(real, name) for name in [*dir(real), "__version__"] if name[:3] != "__s"})
    for behaviour in (Builder, OnnxParser, Runtime):
        setattr(module, behaviour.__name__, _constructor(behaviour))
    module.init_libnvinfer_plugins = lambda *arguments: check_call(real.init_libnvinfer_plugins, arguments, {})
    module.get_plugin_registry = lambda: Checked(IPluginRegistry())
    return module


def _constructor(behaviour):
    def make(*arguments):
        check_call(getattr(real, behaviour.__name__).__init__, arguments, {})
        return Checked(behaviour(*map(unwrapped, arguments)))

    return make


class IPluginRegistry:
    all_creators = ()

    def load_library(self, path):
        machine.plugin = path
        return object()


class Builder:
    def __init__(self, logger):
        self.logger = machine.logger = logger
        self.num_DLA_cores = machine.dla_cores

    def get_plugin_registry(self):
        return Checked(IPluginRegistry())

    def create_builder_config(self):
        return Checked(IBuilderConfig())

    def create_network(self, flags):
        return Checked(INetworkDefinition(flags))

    def create_optimization_profile(self):
        return Checked(IOptimizationProfile(self.logger))

    def build_serialized_network(self, network, config):
        machine.config = config
        machine.network = network
        config.progress_monitor.phase_start("Building engine", None, 1)
        machine.during_build()
        self._warn_of_missing_scales(network, config)
        if not config.progress_monitor.step_complete("Building engine", 0):
            return None
        config.progress_monitor.phase_finish("Building engine")
        if config.cache:
            config.cache.entries.add(network.model.graph.name)
        header = {"profiles": [each.bounds for each in config.profiles], "flags": [flag.name for flag in config.on]}
        header["name"] = network.name
        return MAGIC + json.dumps(header).encode() + b"\n" + network.model.SerializeToString()

    def _warn_of_missing_scales(self, network, config):
        if config.int8_calibrator:
            cache = config.int8_calibrator.read_calibration_cache().decode()
            for name in (node.output[0] for node in network.model.graph.node if f"\n{node.output[0]}: " not in cache):
                message = f"Missing scale and zero-point for tensor {name}, expect fall back to non-int8 implementation"
                self.logger.log(real.ILogger.WARNING, message)


class IBuilderConfig:
    builder_optimization_level = 3
    max_aux_streams = -1
    DLA_core = -1
    cache = int8_calibrator = calibration_profile = None
    plugins_to_serialize = ()

    def __init__(self):
        self.on = {real.BuilderFlag.TF32}
        self.profiles = []
        self.previews = collections.defaultdict(bool)
        self.limits = {}
        self.tactics = 1 << int(real.TacticSource.JIT_CONVOLUTIONS)
        self.profiling_verbosity = real.ProfilingVerbosity.LAYER_NAMES_ONLY
        self.hardware_compatibility_level = real.HardwareCompatibilityLevel.NONE
        self.default_device_type = real.DeviceType.GPU
        if hasattr(real, "TilingOptimizationLevel"):
            self.tiling_optimization_level = real.TilingOptimizationLevel.NONE
        self.set_flag = self.on.add
        self.clear_flag = self.on.discard
        self.get_flag = self.on.__contains__
        self.set_memory_pool_limit = self.limits.__setitem__
        self.get_memory_pool_limit = self.limits.get
        self.set_preview_feature = self.previews.__setitem__
        self.get_preview_feature = self.previews.__getitem__

    def can_run_on_DLA(self, layer):
        return layer.operator in DLA_OPERATORS

    def get_tactic_sources(self):
        return self.tactics

    def set_tactic_sources(self, mask):
        self.tactics = mask

    def add_optimization_profile(self, profile):
        self.profiles.append(profile)
        return len(self.profiles) - 1

    def set_calibration_profile(self, profile):
        self.calibration_profile = profile

    def create_timing_cache(self, data):
        return Checked(ITimingCache(*(data.decode().split() or [machine.gpu])))

    def set_timing_cache(self, cache, ignore_mismatch):
        self.cache = cache
        return ignore_mismatch or cache.gpu == machine.gpu

    def get_timing_cache(self):
        return Checked(self.cache)


class ITimingCache:
    def __init__(self, gpu, *entries):
        self.gpu = gpu
        self.entries = set(entries)

    def combine(self, other, ignore_mismatch):
        self.entries |= other.entries
        return other.gpu == self.gpu

    def serialize(self):
        return " ".join([self.gpu, *sorted(self.entries)]).encode()


class IOptimizationProfile:
    largest_size = 2**31 - 1

    def __init__(self, logger):
        self.logger = logger
        self.bounds = {}

    def set_shape(self, name, *bounds):
        if not all(0 <= size <= self.largest_size for shape in bounds for size in shape):
            self.logger.log(real.ILogger.ERROR, "Parameter check failed")
            raise RuntimeError("Shape provided for min is inconsistent with other shapes.")
        self.bounds[name] = bounds

    def set_shape_input(self, name, *bounds):
        self.bounds[name] = bounds


class INetworkDefinition:
    name = "Unnamed Network 0"

    def __init__(self, flags):
        self.is_strong = bool(flags >> int(real.NetworkDefinitionCreationFlag.STRONGLY_TYPED) & 1)

    def get_input(self, index):
        return Checked(ITensor(self.signature.inputs[index]))

    def get_layer(self, index):
        return Checked(self.layers[index])


class ITensor:
    def __init__(self, spec):
        self.name = spec.name
        self.is_shape_tensor = spec.holds_shape
        self.dtype = DTYPES[spec.dtype]
        self.shape = [axis if isinstance(axis, int) else -1 for axis in spec.axes]


class ILayer:
    num_outputs = 1
    precision = None
    output_type = None

    def __init__(self, node, output):
        self.name = node.name
        self.operator = node.op_type
        self.type = real.LayerType.CONSTANT if node.op_type == "Constant" else real.LayerType.IDENTITY
        self.get_output = lambda index: Checked(ITensor(output))

    def set_output_type(self, index, dtype):
        self.output_type = dtype


class OnnxParser:
    def __init__(self, network, logger):
        self.network = network
        self.errors = []

    def supports_operator(self, name):
        return onnx.defs.has(name)

    def parse_from_file(self, path):
        network = self.network
        network.model = onnx.load(path)
        network.signature = read_signature(load_model(path).model)
        network.layers = [ILayer(node, network.signature.outputs[0]) for node in network.model.graph.node]
        network.num_inputs = len(network.signature.inputs)
        network.num_layers = len(network.layers)
        self.errors = [ParserError(node) for node in network.model.graph.node if node.domain or self._mixes_types(node)]
        self.num_errors = len(self.errors)
        return not self.errors

    def _mixes_types(self, node):
        """TensorRT 10 makes a Gemm's alpha and beta fp32 constants, which must then match its weights."""
        if node.op_type != "Gemm" or not self.network.is_strong or not real.__version__.startswith("10"):
            return False
        narrow = {each.name for each in self.network.model.graph.initializer if each.data_type != each.FLOAT}
        return node.input[1] in narrow and any(each.f != 1 for each in node.attribute if each.name in ("alpha", "beta"))

    def get_used_vc_plugin_libraries(self):
        return [VC_PLUGINS] if any(layer.operator == "InstanceNormalization" for layer in self.network.layers) else []

    def get_error(self, index):
        return Checked(self.errors[index])


class ParserError:
    def __init__(self, node):
        self.node_name = lambda: node.name
        self.node_operator = lambda: node.op_type
        self.desc = lambda: "Plugin not found, are the plugin name, version, and namespace correct?"
