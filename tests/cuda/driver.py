"""The tests' own access to the CUDA driver, stand-in or real, that MESHRDMA_TEST_CUDA names."""

import contextlib
import ctypes
import functools
import math
import os
import weakref
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import numpy as np

from tests.cuda import building

KIND = os.environ.get("MESHRDMA_TEST_CUDA")
assert KIND in (None, "stand-in", "old-stand-in", "real"), f"MESHRDMA_TEST_CUDA is {KIND!r}"
IS_REAL = KIND == "real"

DEVICE_BIT = 1 << 52
MAPPING_BYTES = 2 << 20  # The stand-in's remappable memory consists of mappings this large.
CAPTURE_MODES = "global", "thread_local", "relaxed"
_NON_BLOCKING = 1
_DEVICE_CALLS = "cuMemAlloc_v2", "cuMemFree_v2"
_PAGE_LOCKED_CALLS = "cuMemAllocHost_v2", "cuMemFreeHost"
# These two lists are in the order of the structures in stand_in.h.
_SETTINGS = (
    "is_remappable",
    "has_dma_buf",
    "has_peer_memory",
    "is_managed",
    "cannot_pin",
    "stalls_ipc_closes",
    "has_crashed",
    "refused_nics",
    "stalls_exports",
    "registered_host",
)
_COUNTERS = (
    "pinned_bytes allocations imports events copy_calls flushes sync_memops_calls "
    "copies_through_host stalled_ipc_closes exports attachments "
    "stalled_exports pointer_queries context_flag_calls"
)


@functools.cache
def library():
    """Load the driver. It has the real driver's soname, so meshrdma then gets the same one."""
    path = "libcuda.so.1" if IS_REAL else building.stand_in(is_old=KIND == "old-stand-in")
    loaded = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    assert loaded.cuInit(0) == 0, "the CUDA driver does not start"
    return loaded


def _structure(symbol, names):
    fields = [(name, c_uint64) for name in names]
    return type(symbol, (ctypes.Structure,), {"_fields_": fields}).in_dll(library(), symbol)


def configure(**wanted):
    """Set the stand-in's settings in this process. Those that are not named are switched off."""
    assert wanted.keys() <= set(_SETTINGS)
    library()
    if wanted or not IS_REAL:
        settings = _structure("stand_in_settings", _SETTINGS)
        for name in _SETTINGS:
            setattr(settings, name, wanted.get(name, False))


def count(name):
    return getattr(_structure("stand_in_counters", _COUNTERS.split()), name)


def device_count():
    library().cuDeviceGetCount(byref(found := c_int()))
    return found.value


@functools.cache
def _context(device):
    handle, context = c_int(), c_void_p()
    assert library().cuDeviceGet(byref(handle), device) == 0
    assert library().cuDevicePrimaryCtxRetain(byref(context), handle) == 0
    return context


@contextlib.contextmanager
def current(device):
    library().cuCtxPushCurrent_v2(_context(device))
    try:
        yield
    finally:
        library().cuCtxPopCurrent_v2(byref(c_void_p()))


def call(device, name, *arguments):
    """Call the driver, and leave no context current, so that meshrdma cannot rely on one."""
    with current(device):
        result = getattr(library(), name)(*arguments)
    assert result == 0, f"{name} failed with {result}"


def context_flags(device):
    call(device, "cuCtxGetFlags", byref(flags := c_int()))
    return flags.value


def _call_relaxed(device, name, *arguments):
    """A finalizer may run during any test's capture, which it must not invalidate."""
    mode = c_int(CAPTURE_MODES.index("relaxed"))
    library().cuThreadExchangeStreamCaptureMode(byref(mode))
    try:
        call(device, name, *arguments)
    finally:
        library().cuThreadExchangeStreamCaptureMode(byref(mode))


def allocate(owner, nbytes, device=0, *, is_page_locked=False):
    """Return the address of new memory that lasts as long as `owner`."""
    how, free = _PAGE_LOCKED_CALLS if is_page_locked else _DEVICE_CALLS
    call(device, how, byref(address := c_uint64()), c_size_t(max(nbytes, 1)))
    weakref.finalize(owner, _call_relaxed, device, free, address).atexit = False
    return address.value


class Stream:
    def __init__(self, device=0, *, is_default=False):
        self._device, self._handle = device, c_void_p()
        if not is_default:
            call(device, "cuStreamCreate", byref(self._handle), _NON_BLOCKING)
        self.cuda_stream = self._handle.value or 0

    def copy(self, target, source, nbytes):
        where = c_uint64(target), c_uint64(source), c_size_t(nbytes)
        call(self._device, "cuMemcpyAsync", *where, self._handle)

    def finish(self):
        call(self._device, "cuStreamSynchronize", self._handle)

    @contextlib.contextmanager
    def capturing(self, mode="global"):
        """Capture a graph during the block, and fail if anything has invalidated the capture."""
        call(self._device, "cuStreamBeginCapture_v2", self._handle, CAPTURE_MODES.index(mode))
        try:
            yield self
        finally:
            call(self._device, "cuStreamEndCapture", self._handle, byref(c_void_p()))

    @contextlib.contextmanager
    def held(self):
        """Block the stream as a long kernel would: work queued in the block runs only after it."""
        libc, semaphore = ctypes.CDLL(None), (c_uint64 * 4)()
        _semaphores.append(semaphore)
        libc.sem_init(semaphore, 0, 0)
        call(self._device, "cuLaunchHostFunc", self._handle, libc.sem_wait, semaphore)
        try:
            yield self
        finally:
            libc.sem_post(semaphore)


_semaphores = []  # They are never freed, since a driver thread may still be using one.
_own_stream = functools.cache(Stream)


class Array:
    """A contiguous array on a device, as CuPy or Numba would provide it."""

    def __init__(self, contents, device=0):
        self.shape, self.dtype, self.nbytes = contents.shape, contents.dtype, contents.nbytes
        self.address = allocate(self, self.nbytes, device)
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.address, False),
        }
        upload(self, contents)

    def unmap(self, offset=0, nbytes=None):
        """Free whole mappings and keep their addresses. Only the stand-in can do this."""
        call(0, "stand_in_unmap", c_uint64(self.address + offset), c_size_t(nbytes or self.nbytes))

    def remap(self, contents, offset=0):
        """Put other memory at the addresses of whole mappings. Only the stand-in can do this."""
        call(0, "stand_in_map", c_uint64(self.address + offset), c_size_t(contents.nbytes))
        _copy(self.address + offset, contents.ctypes.data, contents.nbytes)


def _copy(target, source, nbytes):
    _own_stream().copy(target, source, nbytes)
    _own_stream().finish()


def upload(array, contents):
    contents = np.ascontiguousarray(contents)
    _copy(array.__cuda_array_interface__["data"][0], contents.ctypes.data, contents.nbytes)


def download(array):
    """Copy the array on a separate stream, so as to see what has landed without waiting."""
    interface = array.__cuda_array_interface__
    contents = np.empty(interface["shape"], interface["typestr"])
    if math.prod(interface["shape"]):
        _copy(contents.ctypes.data, interface["data"][0], contents.nbytes)
    return contents
