"""Replaces the pages behind an address, which Python's mmap cannot do."""

import ctypes
import mmap

_MAP_FIXED = 0x10


def map_anew(address, length):
    call = ctypes.CDLL(None).mmap
    call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    call.restype = ctypes.c_void_p
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    assert call(address, length, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0) == address
