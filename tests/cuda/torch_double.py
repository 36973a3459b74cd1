"""Gives a CPU build of torch CUDA tensors and streams, on the stand-in driver.

A `CudaTensor` lies in the stand-in's device memory, and its `data_ptr()` faults on the CPU. torch's
CPU kernels compute each result, and a copy on the current stream delivers it, so code that does not
wait for that stream sees old bytes. Calls of `torch.cuda` are held to torch's own signatures. The
double has no caching allocator, and says nothing about real kernels.
"""

import contextlib
import functools
import threading
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.cuda import driver

# These launch no kernel, so they must not wait for one.
_WITHOUT_KERNEL = {
    *("__get__", "__set__", "__getitem__", "__len__", "untyped_storage", "storage_offset"),
    *("stride", "size", "dim", "numel", "element_size", "detach", "view", "as_strided", "permute"),
    *("narrow", "t", "requires_grad_", "is_contiguous", "is_conj", "is_neg", "is_floating_point"),
    *("is_complex", "empty_like"),
}
_WITHOUT_INPUT = {"fill_", "zero_"}
_MAY_MIX_DEVICES = {"copy_", "__getitem__", "__setitem__"}

_device_at = {}  # the device of each storage, by the host address of its bytes
_in_use = []  # what queued copies refer to


class Stream(driver.Stream):
    def __init__(self, device=None, *, is_default=False):
        super().__init__(_index(device), is_default=is_default)
        self.device = torch.device("cuda", _index(device))

    def __cuda_stream__(self):
        return 0, self.cuda_stream

    def synchronize(self):
        self.finish()


class _Current(threading.local):
    def __init__(self):
        self.device, self.streams = 0, {}


_current = _Current()


def _index(device):
    if device is not None and not isinstance(device, int):
        assert torch.device(device).type == "cuda", f"{device} is not a CUDA device"
        device = torch.device(device).index
    assert device is None or 0 <= device < driver.device_count(), f"there is no device {device}"
    return _current.device if device is None else device


def _current_stream(device=None):
    return _current.streams.get(_index(device)) or Stream(device, is_default=True)


@contextlib.contextmanager
def _using(stream):
    before = _current.device, _current.streams
    _current.device = stream.device.index
    _current.streams = {**_current.streams, _current.device: stream}
    try:
        yield
    finally:
        _current.device, _current.streams = before


def _synchronize(device=None):
    driver.call(_index(device), "cuCtxSynchronize")


class _Bytes:
    """Device memory as numpy sees it. It is new, or else it belongs to `owner`."""

    def __init__(self, nbytes, device, owner=None):
        self.owner = owner
        address = owner.__cuda_array_interface__["data"][0] if owner else None
        address = (address or driver.allocate(self, nbytes, device)) - driver.DEVICE_BIT
        _device_at[address] = device
        self.__array_interface__ = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False)}


def _device_of(tensor):
    with torch._C.DisableTorchFunction():
        return _device_at.get(tensor.untyped_storage().data_ptr())


def _deliver(target, source):
    """Queue the copy of a contiguous host tensor, as if a kernel were to write `target`."""
    _in_use.append((target.untyped_storage(), source))
    if source.nbytes:
        address = torch.Tensor.data_ptr(target) + driver.DEVICE_BIT
        _current_stream(_device_of(target)).copy(address, source.data_ptr(), source.nbytes)


def _placed(result, device, *, is_filled):
    if _device_of(result) is None:
        source = result.detach().contiguous()
        memory = torch.from_numpy(np.asarray(_Bytes(max(source.nbytes, 16), device)))
        result = memory[: source.nbytes].view(source.dtype).view(source.shape)
        if is_filled:
            _deliver(result, source)
    return result if isinstance(result, CudaTensor) else result.as_subclass(CudaTensor)


def _call(function, args, kwargs):
    name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
    tensors = [it for it in tree_leaves((args, kwargs)) if isinstance(it, torch.Tensor)]
    devices = [_device_of(it) for it in tensors if isinstance(it, CudaTensor)]
    wanted = {"cpu": "cpu", "cuda": "cuda"}.get(name, kwargs.get("device"))
    if name == "to" and len(args) > 1 and isinstance(args[1], str | torch.device):
        wanted, args = args[1], (args[0], "cpu", *args[2:])
    wants_cuda = wanted is not None and torch.device(wanted).type == "cuda"
    if not devices and not wants_cuda:
        return function(*args, **kwargs)
    device = _index(wanted) if wants_cuda else devices[0] if wanted is None else None
    if "device" in kwargs:
        kwargs["device"] = "cpu"

    if name == "as_tensor" and (interface := getattr(args[0], "__cuda_array_interface__", None)):
        assert interface["typestr"] == "|u1", "the double takes only bytes"
        memory = _Bytes(*interface["shape"], device, args[0])
        return torch.from_numpy(np.asarray(memory)).as_subclass(CudaTensor)
    if name not in _MAY_MIX_DEVICES and len({_device_of(it) for it in tensors if it.dim()}) > 1:
        raise RuntimeError(f"{name} expected all tensors to be on the same device")
    if name not in _WITHOUT_KERNEL | _WITHOUT_INPUT:
        for each in set(devices):
            _current_stream(each).finish()
    if name.endswith("_") and not name.endswith("__") and name not in _WITHOUT_KERNEL:
        if not isinstance(target := tensors[0], CudaTensor) or not target.is_contiguous():
            function(*args, **kwargs)
            return target
        scratch = target.detach().clone()
        args, kwargs = tree_map_only(
            torch.Tensor, lambda it: scratch if it is target else it, (args, kwargs)
        )
        function(*args, **kwargs)
        _deliver(target, scratch)
        return target

    if name in ("to", "cpu", "cuda"):
        result = args[0].to(*args[1:], **kwargs) if args[1:] or kwargs else args[0]
        result = result.clone() if _device_of(result) not in (None, device) else result
        result = result.clone() if result is args[0] and not devices else result
    else:
        result = function(*args, **kwargs)
    if device is None:
        return result
    place = functools.partial(_placed, device=device, is_filled=not name.startswith("empty"))
    return tree_map_only(torch.Tensor, place, result) if _has_tensors(result) else result


def _has_tensors(result):
    return any(isinstance(it, torch.Tensor) for it in tree_leaves(result))


class CudaTensor(torch.Tensor):
    is_cpu, is_cuda = False, True

    @property
    def device(self):
        return torch.device("cuda", _device_of(self))

    def data_ptr(self):
        with torch._C.DisableTorchFunction():
            address = super().data_ptr()
        return address and address + driver.DEVICE_BIT

    def numpy(self, **options):
        raise TypeError(f"can't convert {self.device} device type tensor to numpy")

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return _call(function, args, kwargs)


class _Mode(TorchFunctionMode):
    """Sees the calls that make a CUDA tensor out of no other."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return CudaTensor.__torch_function__(function, types, args, kwargs)


@contextlib.contextmanager
def installed():
    """Give torch CUDA during the block. With a real driver, torch's own is used."""
    if driver.IS_REAL:
        assert torch.cuda.is_available(), "these tests need a build of torch for CUDA"
        yield
        return
    doubles = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": driver.device_count,
        "current_device": lambda: _current.device,
        "current_stream": _current_stream,
        "stream": _using,
        "synchronize": _synchronize,
    }
    with contextlib.ExitStack() as stack:
        for name, double in doubles.items():
            stack.enter_context(
                mock.patch.object(torch.cuda, name, autospec=True, side_effect=double)
            )
        stack.enter_context(mock.patch.object(torch.cuda, "Stream", Stream))
        stack.enter_context(_Mode())
        try:
            yield
        finally:
            for device in range(driver.device_count()):
                _synchronize(device)
            _in_use.clear()
            _device_at.clear()
