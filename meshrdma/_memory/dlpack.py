"""Reads a DLPack capsule. numpy can do that too, but not for bfloat16 and the 8-bit floats."""

import ctypes
from typing import Any

from meshrdma import _core
from meshrdma._cuda import devices
from meshrdma._cuda.streams import current_stream
from meshrdma._errors import RegistrationError
from meshrdma._memory.strided import Strided, dense_strides

_HOST_DEVICES = (1, 3, 11)  # CPU, and memory pinned for CUDA or ROCm
_CUDA_DEVICES = (2, 13)  # CUDA memory, and CUDA managed memory
_LEGACY_STREAM = 1  # This is CUDA's default stream, for which DLPack forbids the usual 0.
_READ_ONLY = 1
_SIZED_DTYPES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BYTE_DTYPES = {
    6: "bool",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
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


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def describe(source: Any) -> Strided:
    """Describe a capsule, or an object that has `__dlpack__`."""
    capsule = _capsule_of(source) if hasattr(source, "__dlpack__") else source
    tensor, writable = _open(capsule)
    gpu, dtype = _gpu_of(tensor.device_type, tensor.device_id), _dtype_of(tensor)
    shape, itemsize = tuple(tensor.shape[: tensor.ndim]), tensor.bits // 8
    if tensor.strides:
        strides = tuple([stride * itemsize for stride in tensor.strides[: tensor.ndim]])
    else:
        strides = dense_strides(shape, itemsize)
    origin = tensor.data + tensor.byte_offset
    # The capsule is left unconsumed, so its own destructor releases the memory.
    hold = _core.hold(capsule, source)
    return Strided(origin, shape, strides, itemsize, gpu, hold, dtype, writable)


def _capsule_of(source: Any) -> object:
    gpu = _gpu_of(*source.__dlpack_device__())
    # The producer makes the given stream wait for its own work. Transfers wait for that same stream
    # by default.
    order = {"stream": current_stream(gpu) or _LEGACY_STREAM} if gpu else {}
    try:
        try:
            return source.__dlpack__(max_version=(1, 0), copy=False, **order)
        except TypeError:
            return source.__dlpack__(**order)  # The producer is older than DLPack 1.0.
    except (BufferError, RuntimeError) as error:
        raise RegistrationError(f"cannot take the tensor through DLPack: {error}") from error


def _open(capsule: object) -> tuple[_Tensor, bool]:
    """Return the tensor in a capsule, and whether it is writable."""
    name = _name_of(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_pointer_in(capsule, name)), True
    if name != b"dltensor_versioned":
        raise RegistrationError(f"the capsule {name!r} is not an unused DLPack tensor")
    managed = _Versioned.from_address(_pointer_in(capsule, name))
    if managed.major != 1:
        raise RegistrationError(f"the tensor is of DLPack {managed.major}; only 1 is understood")
    return managed.tensor, not managed.flags & _READ_ONLY


def _gpu_of(device: int, index: int) -> int:
    if device in _CUDA_DEVICES:
        return devices.checked(index + 1)
    if device not in _HOST_DEVICES:
        raise RegistrationError(
            f"the tensor is on DLPack device {int(device)}:{index}; only host and CUDA memory "
            "can be registered, so copy it to the CPU first"
        )
    return 0


def _dtype_of(tensor: _Tensor) -> str:
    if tensor.lanes == 1 and tensor.bits == 8 and tensor.code in _BYTE_DTYPES:
        return _BYTE_DTYPES[tensor.code]
    if tensor.lanes == 1 and tensor.bits % 8 == 0 and tensor.code in _SIZED_DTYPES:
        return f"{_SIZED_DTYPES[tensor.code]}{tensor.bits}"
    raise RegistrationError(
        f"DLPack's type {tensor.code} with {tensor.lanes} lanes of {tensor.bits} bits is not "
        "supported; view the tensor as uint8"
    )
