"""Runs tests that were written for numpy on device memory.

The arrays of `random_bytes` become host views of the stand-in's device memory. Tests look through
the view; meshrdma is given the device address. A real device's memory has no such view, so there
page-locked host memory is passed off as the device's, and the real driver makes every copy.
"""

import numpy as np

from meshrdma._memory import describe, span
from tests.cuda import driver
from tests.support import mesh

_host_span, _host_description = span._span_of_numpy, describe._describe_numpy
_DISPLACEMENT = 0 if driver.IS_REAL else driver.DEVICE_BIT


class _Memory:
    def __init__(self, nbytes):
        address = driver.allocate(self, nbytes, is_page_locked=driver.IS_REAL) - _DISPLACEMENT
        self.__array_interface__ = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False)}


def _is_on_device(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, _Memory)


def _span(array):
    found = _host_span(array)
    if _is_on_device(array):
        found.address += _DISPLACEMENT
        found.origin += _DISPLACEMENT
        found.gpu = 1
    return found


def _describe(array):
    origin, *rest, _ = found = _host_description(array)
    return (origin + _DISPLACEMENT, *rest, 1) if _is_on_device(array) else found


def put_on(is_on_device, **settings):
    """For this process, until the next call."""
    driver.configure(**settings)
    span._span_of_numpy, describe._describe_numpy = _span, _describe
    describe._describers.clear()
    mesh.allocate_bytes = (lambda size: np.asarray(_Memory(size))) if is_on_device else mesh.on_host
