"""Runs tests that were written for numpy on device memory.

The arrays from `random_bytes` become host views of the stand-in driver's device memory. Tests look
through the view, while meshrdma is given the device address. A real device's memory has no such
view, so with a real driver page-locked host memory poses as device memory, and the driver makes
every copy.
"""

import numpy as np
from msgspec import structs

from meshrdma._memory import describe
from tests.cuda import driver
from tests.support import mesh

_describe_on_host = describe._describe_numpy
_DISPLACEMENT = 0 if driver.IS_REAL else driver.DEVICE_BIT


class _Memory:
    def __init__(self, nbytes):
        address = driver.allocate(self, nbytes, is_page_locked=driver.IS_REAL) - _DISPLACEMENT
        self.__array_interface__ = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False)}


def _is_on_device(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, _Memory)


def _describe(array):
    found = _describe_on_host(array)
    if _is_on_device(array):
        return structs.replace(found, origin=found.origin + _DISPLACEMENT, gpu=1)
    return found


def put_on(is_on_device, **settings):
    """Choose where this process's new test arrays are, and set the stand-in driver's settings."""
    driver.configure(**settings)
    describe._describe_numpy = _describe
    for kind in [it for it in describe._describers if issubclass(it, np.ndarray)]:
        del describe._describers[kind]
    mesh.allocate_bytes = (lambda size: np.asarray(_Memory(size))) if is_on_device else mesh.on_host
