"""A thin layer over the CUDA driver: a device, a stream, memory and graphs."""

import ctypes
import functools
import importlib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from modelgym_cli.errors import InputError, MgymError, MissingDependencyError, ToolError, UnavailableError, first_line
from modelgym_cli.trt.host import read_host


@dataclass(frozen=True)
class Gpu:
    """One GPU, as the CUDA driver describes it."""

    name: str
    """The product name, such as 'NVIDIA H100'."""
    compute_capability: int
    """The compute capability without its dot: 90 for 9.0."""
    memory_bytes: int
    """The total device memory."""
    cuda_driver: str
    """The newest CUDA version that the driver supports, such as '12.8'."""

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.compute_capability / 10})"

    def to_json(self) -> dict[str, Any]:
        """Return the fields as JSON values."""
        return asdict(self)


def names_gpu(name: str, product: str) -> bool:
    """Return whether a name such as 'h100' means this product. Whole words count, since an L4 is not an L40."""
    asked, present = (set(re.findall(r"[a-z0-9]+", text.lower())) for text in (name, product))
    return asked <= present


def load_bindings() -> Any:
    """Import CUDA's driver API, or raise an error with the command that installs it on this machine."""
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        host = read_host()
        raise MissingDependencyError(
            f"Using the GPU needs cuda-bindings, which could not be imported ({first_line(error)}).",
            host.install_hint(host.likely_sdk()),
        ) from error


@functools.cache
def driver() -> Any:
    """Return CUDA's driver API, initialized."""
    api = load_bindings()
    try:
        (status,) = api.cuInit(0)
    except (RuntimeError, OSError):
        raise _no_gpu("the NVIDIA driver is not installed") from None
    if int(status):
        raise _no_gpu(f"the CUDA driver answers {status.name}")
    return api


def _no_gpu(reason: str) -> UnavailableError:
    return UnavailableError(f"There is no usable GPU: {reason}.", "Run this on a machine with an NVIDIA GPU.")


def checked(result: tuple[Any, ...]) -> Any:
    """Return the value of a driver call, or raise its status as an error."""
    status, *values = result
    if not int(status):
        return values[0] if values else None
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise UnavailableError("The GPU is out of memory.", "Free some, or use smaller shapes.")
    raise ToolError(f"CUDA failed with {status.name}.", "Run again with -v for TensorRT's log.")


def describe_gpu(index: int) -> Gpu:
    """Describe the GPU with this index, or raise an error that says why there is none."""
    api = driver()
    count = checked(api.cuDeviceGetCount())
    if not 0 <= index < count:
        raise InputError(f"There is no GPU {index}.", f"--device takes 0 to {count - 1} on this machine.")
    device = checked(api.cuDeviceGet(index))
    attributes = api.CUdevice_attribute
    major = checked(api.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device))
    minor = checked(api.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device))
    version = checked(api.cuDriverGetVersion())
    return Gpu(
        name=checked(api.cuDeviceGetName(256, device)).split(b"\0")[0].decode(),
        compute_capability=major * 10 + minor,
        memory_bytes=checked(api.cuDeviceTotalMem(device)),
        cuda_driver=f"{version // 1000}.{version % 1000 // 10}",
    )


def find_gpu(index: int = 0) -> Gpu | None:
    """Describe the GPU with this index, or return None on a machine without a usable one."""
    try:
        return describe_gpu(index)
    except UnavailableError:
        return None


def all_gpus() -> list[Gpu]:
    """Describe this machine's usable GPUs, in the order of their indices."""
    try:
        return [describe_gpu(index) for index in range(checked(driver().cuDeviceGetCount()))]
    except UnavailableError:
        return []


class Device:
    """One GPU's primary context, which TensorRT and PyTorch share, and a stream of our own on it."""

    def __init__(self, index: int) -> None:
        self.gpu = describe_gpu(index)
        self.index = index
        self._api = driver()
        self._context = _primary_context(index)
        with self.current():
            self._stream = checked(self._api.cuStreamCreate(self._api.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
        self.stream = int(self._stream)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this GPU's context the calling thread's current one."""
        checked(self._api.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            self._api.cuCtxPopCurrent()

    def allocate(self, size: int) -> int:
        """Allocate `size` bytes of device memory, and return their address."""
        return int(checked(self._api.cuMemAlloc(max(size, 1))))

    def release(self, address: int) -> None:
        """Free memory from `allocate`. This works from any thread, and also after `close`."""
        if address:
            with self.current():
                self._api.cuMemFree(address)

    def copy(self, target: int, source: int, size: int) -> None:
        """Queue a copy of `size` bytes within the device's memory."""
        checked(self._api.cuMemcpyDtoDAsync(target, source, size, self._stream))

    def used_memory(self) -> int:
        """Return the bytes that all processes together use on this GPU."""
        with self.current():
            status, free, total = self._api.cuMemGetInfo()
        checked((status,))
        return int(total - free)

    def synchronize(self) -> None:
        """Wait for the work queued on the stream."""
        checked(self._api.cuStreamSynchronize(self._stream))

    def capture(self, enqueue: Callable[[], None]) -> Any | None:
        """Record what `enqueue` queues as a CUDA graph, without running it. Return None if that fails."""
        api = self._api
        mode = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        checked(api.cuStreamBeginCapture(self._stream, mode))
        try:
            enqueue()
            recorded = True
        except MgymError:
            recorded = False
        finally:
            status, graph = api.cuStreamEndCapture(self._stream)
        if int(status):
            return None
        try:
            if not recorded:
                return None
            return checked(api.cuGraphInstantiate(graph, 0))
        finally:
            api.cuGraphDestroy(graph)

    def launch(self, graph: Any) -> None:
        """Queue a graph from `capture`."""
        checked(self._api.cuGraphLaunch(graph, self._stream))

    def time(self, enqueue: Callable[[], None], runs: int) -> list[float]:
        """Return the GPU milliseconds of each run, measured between CUDA events."""
        api = self._api
        events = [checked(api.cuEventCreate(0)) for _ in range(2 * runs)]
        pairs = list(zip(events[::2], events[1::2], strict=True))
        try:
            for start, end in pairs:
                checked(api.cuEventRecord(start, self._stream))
                enqueue()
                checked(api.cuEventRecord(end, self._stream))
            self.synchronize()
            return [_elapsed_milliseconds(start, end) for start, end in pairs]
        finally:
            for event in events:
                api.cuEventDestroy(event)

    def discard(self, graph: Any) -> None:
        """Destroy a graph from `capture`."""
        self._api.cuGraphExecDestroy(graph)

    def close(self) -> None:
        """Destroy the stream. The context stays."""
        self._api.cuStreamDestroy(self._stream)


def _elapsed_milliseconds(start: Any, end: Any) -> float:
    milliseconds = ctypes.c_float()
    status = _event_elapsed_time()(milliseconds, int(start), int(end))
    checked((driver().CUresult(status),))
    return milliseconds.value


@functools.cache
def _event_elapsed_time() -> Any:
    """Return CUDA 12.0's cuEventElapsedTime. cuda-bindings 13 calls a later one, which drivers before 570 lack."""
    address = checked(driver().cuGetProcAddress(b"cuEventElapsedTime", 12000, 0))
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_float), ctypes.c_void_p, ctypes.c_void_p)
    return prototype(int(address))


@functools.cache
def _primary_context(index: int) -> Any:
    """Retain a context for the life of the process, since TensorRT holds on to kernels that it loaded into it."""
    api = driver()
    return checked(api.cuDevicePrimaryCtxRetain(checked(api.cuDeviceGet(index))))


class Buffer:
    """Device memory with pinned host memory of the same size. It grows when asked to, and never shrinks."""

    def __init__(self, stream: int) -> None:
        self._api = driver()
        self._stream = stream
        self._capacity = 0
        self.device_address = 0
        self.host_address = 0

    def reserve(self, size: int) -> None:
        """Make room for `size` bytes. Growing changes both addresses and loses the contents."""
        # TensorRT wants a real address even for an empty tensor.
        size = max(size, 1)
        if size > self._capacity:
            self.free()
            self.device_address = int(checked(self._api.cuMemAlloc(size)))
            self.host_address = int(checked(self._api.cuMemAllocHost(size)))
            self._capacity = size

    def view(self, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
        """Return the host memory as an array, which is valid until the buffer grows or is freed."""
        memory = (ctypes.c_byte * self._capacity).from_address(self.host_address)
        array: NDArray[Any] = np.ndarray(shape, np.dtype(dtype), memoryview(memory))
        return array

    def upload(self, size: int) -> None:
        """Queue a copy of the first `size` bytes from the host to the device."""
        if size:
            checked(self._api.cuMemcpyHtoDAsync(self.device_address, self.host_address, size, self._stream))

    def upload_from(self, array: NDArray[Any]) -> None:
        """Queue a copy of a contiguous array to the device. The array must stay as it is until the stream is done."""
        checked(self._api.cuMemcpyHtoDAsync(self.device_address, array.ctypes.data, array.nbytes, self._stream))

    def download(self, size: int) -> None:
        """Queue a copy of the first `size` bytes from the device to the host."""
        if size:
            checked(self._api.cuMemcpyDtoHAsync(self.host_address, self.device_address, size, self._stream))

    def fill(self, byte: int) -> None:
        """Queue a write of this byte over all of the device memory."""
        if self._capacity:
            checked(self._api.cuMemsetD8Async(self.device_address, byte, self._capacity, self._stream))

    def free(self) -> None:
        """Free the memory on both sides."""
        if self.device_address:
            self._api.cuMemFree(self.device_address)
        if self.host_address:
            self._api.cuMemFreeHost(self.host_address)
        self._capacity = 0
        self.device_address = 0
        self.host_address = 0
