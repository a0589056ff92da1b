"""Takes GPU tensors from other libraries, and hands ours to them, through DLPack and with no copy."""

import ctypes
import math
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelgym_cli.errors import InputError, first_line
from modelgym_cli.settings.shapes import Shape
from modelgym_cli.trt.cuda import Device

_CUDA = 2
_TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4}
_DTYPES = {
    **{(code, bits): f"{kind}{bits}" for kind, code in _TYPE_CODES.items() for bits in (8, 16, 32, 64)},
    (6, 8): "bool",
    (10, 8): "float8_e4m3fn",
}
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


@dataclass(frozen=True)
class Borrowed:
    address: int
    shape: Shape
    dtype: str
    capsule: object
    """Keeps the memory alive."""


def is_on_gpu(tensor: object) -> bool:
    return not isinstance(tensor, np.ndarray) and getattr(tensor, "__dlpack_device__", lambda: (0,))()[0] == _CUDA


def borrow(name: str, tensor: Any, device: Device) -> Borrowed:
    """Naming our stream makes it wait for whatever work is still filling the tensor."""
    if not is_on_gpu(tensor) or tensor.__dlpack_device__()[1] != device.index:
        raise InputError(f"'{name}' is not on GPU {device.index}, where the engine is.", "Move it there.")
    try:
        capsule = tensor.__dlpack__(stream=device.stream)
    except (BufferError, RuntimeError) as error:
        raise InputError(f"'{name}' cannot be shared: {first_line(error)}", "Pass a plain, detached tensor.") from error
    header = _header(capsule)
    shape = tuple(header.shape[: header.ndim])
    for axis, size in enumerate(shape if header.strides and all(shape) else ()):
        if size > 1 and header.strides[axis] != math.prod(shape[axis + 1 :]):
            raise InputError(f"'{name}' is not contiguous.", "Make it so first, as with tensor.contiguous().")
    dtype = _DTYPES.get((header.code, header.bits), "of an unknown type")
    return Borrowed((header.data or 0) + header.byte_offset, shape, dtype, capsule)


class DeviceTensor:
    """An output in GPU memory. `torch.from_dlpack` and its like take it without a copy."""

    def __init__(self, device: Device, shape: Shape, dtype: str) -> None:
        self.shape, self.dtype, self._index = shape, dtype, device.index
        self.address = device.allocate(math.prod(shape) * np.dtype(dtype).itemsize)
        weakref.finalize(self, device.release, self.address)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self._index

    def __dlpack__(self, *, stream: object = None, **_: object) -> object:
        """The run that filled it has ended, so there is nothing for `stream` to wait for."""
        # NumPy makes the capsule and never reads the memory. Its deleter, unlike one in Python, is safe at exit.
        capsule = np.asarray(_Unread(self)).__dlpack__()
        header = _header(capsule)
        header.device_type, header.device_id = self.__dlpack_device__()
        header.code = next(code for (code, _), name in _DTYPES.items() if name == self.dtype)
        return capsule


class _Unread:
    def __init__(self, tensor: DeviceTensor) -> None:
        self.tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "shape": tensor.shape,
            "typestr": f"<u{np.dtype(tensor.dtype).itemsize}",
            "data": (tensor.address, False),
        }
