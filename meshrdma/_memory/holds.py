"""Makes holds for numpy arrays.

A hold (`_core.Hold`) keeps a tensor's bytes alive and at the same address until it is released or
dropped. A reference to the array is not enough, since the owner of the bytes may be resized or
closed.
"""

import contextlib
import sys
import weakref
from typing import Any

from meshrdma._core import Hold, hold
from meshrdma._errors import RegistrationError
from meshrdma._memory.libraries import is_from


def check_array_type(array: Any) -> None:
    if is_from("numpy.ma", "MaskedArray", array):
        raise RegistrationError(
            f"a {type(array).__name__} is two arrays, and its data alone would lose the mask; "
            "pass its .data and its .mask as tensors of their own"
        )


def hold_array(array: Any) -> Hold:
    """Hold every object between the array and the owner of its bytes. This is a hot path."""
    # numpy refuses to resize an array that has a weak reference, even with refcheck=False.
    if array.base is None:
        return hold(array, weakref.ref(array))
    kept: list[object] = []
    owner, ndarray = array, sys.modules["numpy"].ndarray
    while owner is not None:
        if isinstance(owner, ndarray):
            kept += (owner, weakref.ref(owner))
            owner = owner.base
        elif is_from("torch", "Tensor", owner):
            from meshrdma._memory import torch_storage

            kept.append(torch_storage.hold_storage(owner.untyped_storage()))
            break
        else:
            # An export keeps a buffer from being closed or resized. Other owners need none.
            with contextlib.suppress(TypeError):
                kept.append(memoryview(owner))
            owner = owner.obj if type(owner) is memoryview else getattr(owner, "base", None)
    return hold(kept)
