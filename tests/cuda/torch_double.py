"""Gives a CPU build of torch CUDA tensors and streams, on the stand-in driver.

A tensor of any class is on a GPU if its storage lies in the stand-in's device memory, and its
`data_ptr()` then faults on the CPU. torch's CPU kernels compute each result, and a copy on the
current stream delivers it, so code that does not wait for that stream sees old bytes. As in torch's
caching allocator, the next tensor of the same stream gets a freed block at once. Calls of
`torch.cuda` are held to torch's own signatures.

An operation waits for its stream before it reads its inputs, so only writes can be pending. The
double has no pinned memory and no device meshes, and says nothing about real kernels.
"""

import collections
import contextlib
import ctypes
import threading
import weakref
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, redispatch_function
from torch.utils._device import DeviceContext, _device_constructors
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.cuda import driver

# These launch no kernel, so they must not wait for one.
_WITHOUT_KERNEL = {
    *("__get__", "__set__", "__len__", "__hash__", "untyped_storage", "storage_offset", "set_"),
    *("stride", "size", "dim", "numel", "element_size", "detach", "view", "as_strided", "permute"),
    *("narrow", "t", "transpose", "requires_grad_", "is_contiguous", "is_conj", "is_neg"),
    *("is_floating_point", "is_complex", "is_inference", "empty_like", "new_empty"),
}
_WITHOUT_INPUT = {"fill_", "zero_"}
_MAY_MIX_DEVICES = {"copy_", "__getitem__", "__setitem__"}

_Plain = torch._C.TensorBase
_memory_at = weakref.WeakValueDictionary()  # by the host address of a storage's bytes
_free_blocks = collections.defaultdict(list)  # by device, stream and size
_in_use = collections.defaultdict(list)  # what the queued copies of each device refer to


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


def _set_device(device):
    _current.device = _index(device)


def _synchronize(device=None):
    device = _index(device)
    finished = _in_use.pop(device, None)
    driver.call(device, "cuCtxSynchronize")
    del finished


class _Block:
    def __init__(self, nbytes, device):
        self.__cuda_array_interface__ = {"data": (driver.allocate(self, nbytes, device), False)}


class _Memory:
    """The device memory of `owner`, as numpy sees it."""

    def __init__(self, owner, nbytes, device):
        self.owner, self.device = owner, device
        address = owner.__cuda_array_interface__["data"][0] - driver.DEVICE_BIT
        _memory_at[address] = self
        self.__array_interface__ = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False)}

    def as_tensor(self):
        return torch.from_numpy(np.asarray(self))


def _allocate(nbytes, device):
    free = _free_blocks[device, _current_stream(device).cuda_stream, nbytes]
    try:
        block = free.pop()
    except IndexError:
        block = _Block(nbytes, device)
    memory = _Memory(block, nbytes, device)
    weakref.finalize(memory, free.append, block)
    return memory.as_tensor()


def _is_wrapper(tensor):
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _memory_of(tensor):
    with torch._C.DisableTorchFunction():
        if _is_wrapper(tensor) or not torch._C._has_storage(tensor):
            return None
        return _memory_at.get(tensor.untyped_storage().data_ptr())


def _device_of(tensor):
    return getattr(_memory_of(tensor), "device", None)


def _deliver(target, source):
    """Queue the copy of a contiguous host tensor, as if a kernel were to write `target`."""
    if not source.nbytes:
        return
    memory, outer, run = _memory_of(target), target.dim(), 1
    _in_use[memory.device].append((memory.owner, source))
    while outer and (target.size(outer - 1) == 1 or target.stride(outer - 1) == run):
        outer -= 1
        run *= target.size(outer)
    stream, size, strides = _current_stream(memory.device), target.itemsize, target.stride()[:outer]
    for number, index in enumerate(np.ndindex(*target.shape[:outer])):
        address = target.data_ptr() + int(np.dot(index, strides)) * size
        stream.copy(address, source.data_ptr() + number * run * size, run * size)


def _placed(result, device, *, is_filled):
    if _device_of(result) is not None:
        return result
    result = result.detach().resolve_conj().resolve_neg()
    source = torch.empty(0, dtype=torch.uint8).set_(result.untyped_storage())
    memory = _allocate(max(source.nbytes, 16), device)
    if is_filled:
        _deliver(memory[: source.nbytes], source)
    layout = result.storage_offset(), result.shape, result.stride()
    return torch.empty(0, dtype=result.dtype).set_(memory.untyped_storage(), *layout)


def _tensors_in(values):
    return [it for it in tree_leaves(values) if isinstance(it, torch.Tensor)]


def _wanted_device(name, function, args, kwargs):
    """Return the device that a call names for its result, and its arguments without that."""
    wanted, kwargs = kwargs.get("device"), {key: kwargs[key] for key in kwargs.keys() - {"device"}}
    if name == "to" and len(args) > 1 and isinstance(args[1], torch.Tensor):
        wanted, args = args[1].device, (args[0], args[1].dtype)
    elif name in ("to", "cuda") and len(args) > 1 and not isinstance(args[1], torch.dtype):
        wanted, args = args[1], (args[0], *args[2:])
    if wanted is None and name in ("cpu", "cuda"):
        wanted = name
    elif wanted is None and function in _device_constructors():
        defaults = [it for it in _get_current_function_mode_stack() if type(it) is DeviceContext]
        wanted = defaults[0].device if defaults else None
    if wanted is not None:
        wanted = torch.device("cuda", wanted) if isinstance(wanted, int) else torch.device(wanted)
    return wanted, args, kwargs


def _write(function, args, kwargs, target):
    if _device_of(target) is None:
        return function(*args, **kwargs)
    scratch = target.detach().clone(memory_format=torch.contiguous_format)
    args, kwargs = tree_map_only(
        torch.Tensor, lambda it: scratch if it is target else it, (args, kwargs)
    )
    function(*args, **kwargs)
    _deliver(target, scratch)
    return target


def _call(name, function, args, kwargs, wanted):
    """Make a call that has a CUDA tensor among its arguments or its results."""
    tensors = _tensors_in((args, kwargs))
    devices = [it for it in map(_device_of, tensors) if it is not None]
    device = devices[0] if wanted is None else _index(wanted) if wanted.type == "cuda" else None
    if name == "numpy":
        raise TypeError(f"can't convert cuda:{device} device type tensor to numpy")
    if name == "as_tensor" and (interface := getattr(args[0], "__cuda_array_interface__", None)):
        assert interface["typestr"] == "|u1", "the double takes only bytes"
        return _Memory(args[0], *interface["shape"], device).as_tensor()
    if name not in _MAY_MIX_DEVICES and len({_device_of(it) for it in tensors if it.dim()}) > 1:
        raise RuntimeError(f"{name} expected all tensors to be on the same device")
    is_view = name == "__getitem__" and len(tensors) == 1
    if not is_view and name not in _WITHOUT_KERNEL | _WITHOUT_INPUT:
        for each in set(devices):
            _current_stream(each).finish()
    if name.endswith("_") and not name.endswith("__") and name not in _WITHOUT_KERNEL:
        return _write(function, args, kwargs, tensors[0])

    if wanted is not None:
        kwargs["device"] = wanted if device is None else "cpu"
    if name in ("to", "cpu", "cuda"):
        source, *rest = args
        if rest and isinstance(rest[0], torch.dtype):
            kwargs["dtype"] = rest[0]
        result = source.to(**kwargs)
        if result is source and _device_of(source) != device:
            result = source.clone()
    else:
        result = function(*args, **kwargs)
    if device is None or not _tensors_in(result):
        return result
    return tree_map_only(
        torch.Tensor, lambda it: _placed(it, device, is_filled="empty" not in name), result
    )


class _Mode(TorchFunctionMode):
    """Sees every call of torch on its thread."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", "").partition(".")[0], kwargs or {}
        if name == "copy_" and any(map(_is_wrapper, _tensors_in(args))):
            with self:  # The wrapper makes the copy, by calls that must come here in their turn.
                return redispatch_function(function, types, args, kwargs)
        with torch._C.DisableTorchFunction():
            wanted, *arguments = _wanted_device(name, function, args, kwargs)
            has_cuda = any(map(_memory_of, _tensors_in((args, kwargs))))
            if has_cuda or (wanted is not None and wanted.type == "cuda"):
                return _call(name, function, *arguments, wanted)
        return function(*args, **kwargs)


def _attribute(name, on_gpu):
    def get(tensor):
        device = _device_of(tensor)
        return getattr(_Plain, name).__get__(tensor) if device is None else on_gpu(device)

    return property(get)


def _data_ptr(tensor):
    with torch._C.DisableTorchFunction():
        address = _Plain.data_ptr(tensor)
    return address + driver.DEVICE_BIT if address and _memory_of(tensor) else address


def _run_in_mode(thread, run=threading.Thread.run):
    with _Mode():
        run(thread)


@contextlib.contextmanager
def installed():
    """Give torch CUDA during the block, on this thread and on those that start meanwhile.

    With a real driver, torch's own is used.
    """
    if driver.IS_REAL:
        assert torch.cuda.is_available(), "these tests need a build of torch for CUDA"
        yield
        return
    functions = {
        (torch.cuda, "is_available"): lambda: True,
        (torch.cuda, "is_initialized"): lambda: True,
        (torch.cuda, "device_count"): driver.device_count,
        (torch.cuda, "current_device"): lambda: _current.device,
        (torch.cuda, "set_device"): _set_device,
        (torch.cuda, "current_stream"): _current_stream,
        (torch.cuda, "stream"): _using,
        (torch.cuda, "synchronize"): _synchronize,
        (torch.accelerator, "empty_cache"): _free_blocks.clear,
        (torch.accelerator, "synchronize"): _synchronize,
    }
    attributes = {
        (torch.cuda, "Stream"): Stream,
        (torch.Tensor, "device"): _attribute("device", lambda it: torch.device("cuda", it)),
        (torch.Tensor, "is_cpu"): _attribute("is_cpu", lambda _: False),
        (torch.Tensor, "is_cuda"): _attribute("is_cuda", lambda _: True),
        (torch.Tensor, "data_ptr"): _data_ptr,
        (threading.Thread, "run"): _run_in_mode,
    }
    with contextlib.ExitStack() as stack:
        for place, double in functions.items():
            stack.enter_context(mock.patch.object(*place, autospec=True, side_effect=double))
        for place, double in attributes.items():
            stack.enter_context(mock.patch.object(*place, double))
        stack.enter_context(_Mode())
        try:
            yield
        finally:
            for device in range(driver.device_count()):
                _synchronize(device)
            _free_blocks.clear()
            _set_device(0)


_for_good = contextlib.ExitStack()


def install_for_good():
    """Do as `installed` does for the rest of a child process, on each thread that calls this."""
    is_installed = threading.Thread.run is _run_in_mode
    _for_good.enter_context(_Mode() if is_installed else installed())


def last_device():
    return f"cuda:{torch.cuda.device_count() - 1}"


@contextlib.contextmanager
def busy_stream(device):
    """Make a new stream the current one. Its work runs only after the block."""
    stream = torch.cuda.Stream(device)
    handle = driver.Stream(stream.device.index, is_default=True)
    handle._handle = ctypes.c_void_p(stream.cuda_stream)
    with torch.cuda.stream(stream), handle.held():
        yield stream
