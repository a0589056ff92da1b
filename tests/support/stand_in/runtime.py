"""The runtime's side of the stand-in."""

import ctypes
import json
import math

import numpy as np
import onnx
import onnx_ir as ir
import tensorrt_bindings as real

from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.graph.analysis.signature import read_signature
from modelgym_cli.graph.repair.normalize import normalize
from tests.support.stand_in import driver
from tests.support.stand_in.checked import Checked

MAGIC = b"ftrt".ljust(24) + bytes(map(int, real.__version__.split(".")[:2])) + b"  "
DTYPES = {
    "float32": real.float32,
    "float16": real.float16,
    "int64": real.int64,
    "int32": real.int32,
    "bool": real.bool,
    "uint8": real.uint8,
}


class Runtime:
    engine_host_code_allowed = False

    def __init__(self, logger):
        self.logger = logger

    def deserialize_cuda_engine(self, plan):
        header, _, graph = plan[len(MAGIC) :].partition(b"\n")
        try:
            header = json.loads(header)
            model = ir.from_proto(onnx.ModelProto.FromString(graph))
        except Exception:
            return self.logger.log(real.ILogger.ERROR, "Serialization assertion failed")
        embeds = "VERSION_COMPATIBLE" in header["flags"] and "EXCLUDE_LEAN_RUNTIME" not in header["flags"]
        if embeds and not self.engine_host_code_allowed:
            return self.logger.log(real.ILogger.ERROR, "Cannot deserialize: getEngineHostCodeAllowed() is false")
        return Checked(ICudaEngine(header["name"], model, header["profiles"] or [{}], self.logger))


class ICudaEngine:
    def __init__(self, name, model, profiles, logger):
        normalize(model)
        self.name = name
        self.signature = read_signature(model)
        self.profiles = profiles
        self.logger = logger
        self.specs = {spec.name: spec for spec in self.signature.inputs + self.signature.outputs}
        self.has_data_dependent_shapes = any(node.op_type == "NonZero" for node in model.graph)
        self.num_io_tensors = len(self.specs)
        self.num_optimization_profiles = len(profiles)
        self.layer_names = [node.name for node in model.graph]
        self.device_memory_size_v2 = 256
        self.model = CpuModel.rounded(model)

    def get_tensor_name(self, index):
        return list(self.specs)[index]

    def get_tensor_mode(self, name):
        return real.TensorIOMode.INPUT if self.specs[name] in self.signature.inputs else real.TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return DTYPES[self.specs[name].dtype]

    def get_tensor_shape(self, name):
        return real.Dims([axis if isinstance(axis, int) else -1 for axis in self.specs[name].axes])

    def get_tensor_format(self, name):
        return real.TensorFormat.LINEAR

    def is_shape_inference_io(self, name):
        return self.specs[name].holds_shape

    def get_tensor_location(self, name):
        return real.TensorLocation.HOST if self.specs[name].holds_shape else real.TensorLocation.DEVICE

    def get_tensor_profile_shape(self, name, index):
        return [real.Dims(each) for each in self.profiles[index].get(name, [self.specs[name].axes] * 3)]

    def get_tensor_profile_values(self, index, name):
        return self.profiles[index][name]

    def create_execution_context(self, strategy):
        assert strategy == real.ExecutionContextAllocationStrategy.USER_MANAGED
        return Checked(IExecutionContext(self))

    def create_engine_inspector(self):
        return Checked(EngineInspector(self.layer_names))


class EngineInspector:
    def __init__(self, names):
        self.names = names

    def get_engine_information(self, form):
        return json.dumps({"Layers": self.names})


class IExecutionContext:
    profiler = None

    def __init__(self, engine):
        self.owner = engine
        self.addresses = {}
        self.allocators = {}
        self.shapes = {name: spec.axes for name, spec in engine.specs.items()}

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    def set_output_allocator(self, name, allocator):
        self.allocators[name] = allocator

    def set_optimization_profile_async(self, index, stream):
        if index >= len(self.owner.profiles):
            self.owner.logger.log(real.ILogger.ERROR, "Profile index is out of range")
            raise RuntimeError("Error in set optimization profile async.")
        self.profile = self.owner.profiles[index]
        return True

    def set_device_memory(self, address, size):
        self.activations = address

    def set_input_shape(self, name, shape):
        low, _, high = self.profile[name]
        assert all(a <= size <= b for a, size, b in zip(low, shape, high, strict=True))
        self.shapes[name] = shape

    def infer_shapes(self):
        sizes = {}
        feed = {}
        for spec in self.owner.signature.inputs:
            shape = self.shapes[spec.name]
            for index, axis in spec.dynamic_axes().items():
                if sizes.setdefault(axis, shape[index]) != shape[index]:
                    self.owner.logger.log(real.ILogger.ERROR, "Dimensions with one name must be equal")
                    raise RuntimeError
            feed[spec.name] = self._view(spec.name) if spec.holds_shape else np.zeros(shape, spec.dtype)
        self.shapes |= {name: array.shape for name, array in self.owner.model.run(feed).items()}
        return []

    def get_tensor_shape(self, name):
        shape = list(self.shapes[name])
        return real.Dims([*shape[:-1], -1] if self.owner.has_data_dependent_shapes else shape)

    def _view(self, name):
        dtype = np.dtype(self.owner.specs[name].dtype)
        memory = (ctypes.c_byte * (math.prod(self.shapes[name]) * dtype.itemsize)).from_address(self.addresses[name])
        return np.frombuffer(memory, dtype).reshape(self.shapes[name])

    def execute_async_v3(self, stream):
        assert stream, "the default stream cannot be captured"
        assert self.activations
        shapes = dict(self.shapes)
        if self.profiler:
            for name in self.owner.layer_names:
                self.profiler.report_layer_time(name, 0.01)

        def run():
            assert self.allocators or self.shapes == shapes, "a graph was replayed after its context changed shape"
            feed = {spec.name: self._view(spec.name) for spec in self.owner.signature.inputs}
            for name, array in self.owner.model.run(feed).items():
                if allocator := self.allocators.get(name):
                    self.addresses[name] = allocator.reallocate_output_async(name, 0, array.nbytes, 256, stream)
                    self.shapes[name] = array.shape
                    allocator.notify_shape(name, real.Dims(array.shape))
                self._view(name)[...] = array

        driver.enqueue(run)
        return True
