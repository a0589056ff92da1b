"""Takes GPU tensors from other libraries, and hands ours to them, through DLPack and with no copy."""

import ctypes
import math
import weakref
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelgym_cli.errors import InputError, first_line
from modelgym_cli.settings.shapes import Shape
from modelgym_cli.trt.cuda import Device

# DLPack's kDLCUDA.
_CUDA = 2
# What TensorRT requires of a tensor's address, in bytes.
_ALIGNMENT = 256
# NumPy's name for each pair of DLPack's type code and width in bits.
_DTYPES = {
    **{(0, bits): f"int{bits}" for bits in (8, 16, 32, 64)},
    **{(1, bits): f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{(2, bits): f"float{bits}" for bits in (16, 32, 64)},
    (4, 16): "bfloat16",
    (6, 8): "bool",
    (10, 8): "float8_e4m3fn",
}
_TYPE_CODES = {name: code for (code, _), name in _DTYPES.items()}
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Header(ctypes.Structure):
    """DLPack's DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def _header(capsule: object) -> _Header:
    return _Header.from_address(_capsule_pointer(capsule, b"dltensor"))


@dataclass(frozen=True, kw_only=True)
class Borrowed:
    """A contiguous tensor in another library's GPU memory."""

    address: int
    shape: Shape
    dtype: str
    capsule: object
    """The DLPack capsule, which keeps the memory alive."""

    @property
    def is_aligned(self) -> bool:
        """Whether TensorRT may use it where it lies. A slice of another tensor often starts too late."""
        return self.address % _ALIGNMENT == 0

    @property
    def nbytes(self) -> int:
        """Its size in bytes."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def is_on_gpu(tensor: object) -> bool:
    """Return whether this is a DLPack tensor in CUDA memory."""
    if isinstance(tensor, np.ndarray) or not hasattr(tensor, "__dlpack_device__"):
        return False
    device_type, _ = tensor.__dlpack_device__()
    return bool(device_type == _CUDA)


def borrow(name: str, tensor: Any, device: Device) -> Borrowed:
    """Return where a caller's tensor lies, or raise an error if the engine cannot use it there."""
    if not is_on_gpu(tensor) or tensor.__dlpack_device__()[1] != device.index:
        raise InputError(f"'{name}' is not on GPU {device.index}, where the engine is.", "Move it there.")
    try:
        # Naming our stream makes it wait for whatever work is still filling the tensor.
        capsule = tensor.__dlpack__(stream=device.stream)
    except (BufferError, RuntimeError) as error:
        raise InputError(f"'{name}' cannot be shared: {first_line(error)}", "Pass a plain, detached tensor.") from error
    header = _header(capsule)
    shape = tuple(header.shape[: header.ndim])
    if not _is_contiguous(header, shape):
        raise InputError(f"'{name}' is not contiguous.", "Make it so first, as with tensor.contiguous().")
    return Borrowed(
        address=(header.data or 0) + header.byte_offset,
        shape=shape,
        dtype=_DTYPES.get((header.code, header.bits), "of an unknown type"),
        capsule=capsule,
    )


@contextmanager
def aligned_addresses(
    tensors: Mapping[str, Borrowed], inputs: Collection[str], device: Device
) -> Iterator[dict[str, int]]:
    """Give TensorRT an address for each tensor. One that is not aligned gets a copy, which an output is read from."""
    # An empty tensor may have no address, and TensorRT wants one, so it is left to the context's own buffer.
    tensors = {name: tensor for name, tensor in tensors.items() if tensor.nbytes}
    copies = {
        name: DeviceTensor(device, each.shape, each.dtype) for name, each in tensors.items() if not each.is_aligned
    }
    for name in copies.keys() & inputs:
        device.copy(copies[name].address, tensors[name].address, tensors[name].nbytes)
    yield {name: copies.get(name, tensor).address for name, tensor in tensors.items()}
    for name in copies.keys() - inputs:
        device.copy(tensors[name].address, copies[name].address, tensors[name].nbytes)
        device.synchronize()


def _is_contiguous(header: _Header, shape: Shape) -> bool:
    # DLPack may leave the strides out for a row-major tensor.
    if not header.strides or 0 in shape:
        return True
    return all(size == 1 or header.strides[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))


class DeviceTensor:
    """An output in GPU memory. `torch.from_dlpack` and its like take it without a copy."""

    def __init__(self, device: Device, shape: Shape, dtype: str) -> None:
        self.shape = shape
        self.dtype = dtype
        self._index = device.index
        self.address = device.allocate(math.prod(shape) * np.dtype(dtype).itemsize)
        weakref.finalize(self, device.release, self.address)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self._index

    def __dlpack__(self, *, stream: object = None, **_: object) -> object:
        """Return a DLPack capsule. The run that filled the tensor has ended, so `stream` has nothing to wait for."""
        # NumPy makes the capsule and never reads the memory. Its deleter, unlike one in Python, is safe at exit.
        capsule = np.asarray(_AsHostArray(self)).__dlpack__()
        header = _header(capsule)
        # Correct what NumPy could not know: the device, and a type such as bfloat16.
        header.device_type, header.device_id = self.__dlpack_device__()
        header.code = _TYPE_CODES[self.dtype]
        return capsule


class _AsHostArray:
    """Shows NumPy a device tensor as unsigned integers of the same width, and keeps the tensor alive."""

    def __init__(self, tensor: DeviceTensor) -> None:
        self.tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "shape": tensor.shape,
            "typestr": f"<u{np.dtype(tensor.dtype).itemsize}",
            "data": (tensor.address, False),
        }
