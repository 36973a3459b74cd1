"""Converts between dtypes and the names by which agents exchange them.

A torch dtype and a numpy dtype that mean the same have the same name.
"""

import ast
import functools
import importlib
import importlib.util
from typing import Any

from meshrdma._errors import RegistrationError

_RECORD = "(numpy.record, "


@functools.lru_cache(maxsize=1024)
def name_of(dtype: Any) -> str:
    """Return the name of a torch or numpy dtype."""
    if getattr(dtype, "hasobject", False):
        raise RegistrationError(
            f"an array of dtype {dtype} holds pointers to Python objects, which mean "
            "nothing to a peer; convert it to a numeric dtype"
        )
    name = str(dtype).removeprefix("torch.")
    # A record dtype compares equal to the plain dtype with the same fields, and so shares its entry
    # in the cache. The two must therefore have one name.
    return name[len(_RECORD) : -1] if name.startswith(_RECORD) else name


@functools.lru_cache(maxsize=1024)
def from_name(name: str, library: str | None) -> Any:
    """Return the dtype from `library` if that is installed and has it, else from the other one."""
    finders = (_in_torch, _in_numpy) if library == "torch" else (_in_numpy, _in_torch)
    for find in finders:
        # Comparing the names also refuses a dtype that a peer has made up, such as `object`.
        if (dtype := find(name)) is not None and name_of(dtype) == name:
            return dtype
    raise TypeError(f"no library here has the dtype {name}; install torch or ml_dtypes")


def _in_torch(name: str) -> Any:
    if importlib.util.find_spec("torch") is None:
        return None
    import torch

    dtype = vars(torch).get(name)
    return dtype if isinstance(dtype, torch.dtype) else None


def _in_numpy(name: str) -> Any:
    import numpy

    if name.startswith(("bfloat", "float8_", "float4_", "float6_", "int4", "uint4")):
        if importlib.util.find_spec("ml_dtypes") is None:
            return None
        importlib.import_module("ml_dtypes")  # Importing it adds these names to numpy.
    try:
        return numpy.dtype(ast.literal_eval(name) if name.startswith(("[", "{")) else name)
    except (TypeError, ValueError, SyntaxError):
        return None  # The caller tries the other library, and then raises.
