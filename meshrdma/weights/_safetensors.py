"""Reads a safetensors file, or a folder of them, as a state. The tensors are mapped, not loaded."""

import math
import mmap
import os
from pathlib import Path

import msgspec

from meshrdma import _core
from meshrdma._memory.strided import Strided, dense

_LENGTH_BYTES = 8
_DTYPES = {
    "BOOL": ("bool", 1),
    "BF16": ("bfloat16", 2),
    "C64": ("complex64", 8),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    **{f"F{bits}": (f"float{bits}", bits // 8) for bits in (16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)},
}


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def read(location: str | os.PathLike[str]) -> dict[str, Strided]:
    tensors: dict[str, Strided] = {}
    for file in _files(Path(location)):
        try:
            found = _read_file(file)
        except ValueError as error:  # msgspec's errors are among these.
            raise ValueError(f"{file} is not a whole safetensors file: {error}") from None
        if twice := found.keys() & tensors.keys():
            raise ValueError(f"{min(twice)!r} is in {file} and in another file; name one of them")
        tensors |= found
    return tensors


def _files(path: Path) -> list[Path]:
    """A folder's index says which files are the model, where it also holds other copies."""
    if not path.is_dir():
        return [path]
    if (index := path / "model.safetensors.index.json").exists():
        names = msgspec.json.decode(index.read_bytes(), type=_Index).weight_map.values()
        return [path / name for name in sorted(set(names))]
    # macOS leaves files that begin with "._" beside those that it copies.
    if not (files := sorted(path.glob("[!.]*.safetensors"))):
        raise ValueError(f"{path} holds no .safetensors file")
    return files


def _read_file(path: Path) -> dict[str, Strided]:
    with open(path, "rb") as file:
        content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    start = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
    if start > len(content):
        raise ValueError("its header is cut short; is it a Git LFS pointer, or still downloading?")
    header = msgspec.json.decode(content[_LENGTH_BYTES:start], type=dict[str, msgspec.Raw])
    header.pop("__metadata__", None)
    tensors = {}
    for key, raw in header.items():
        entry = msgspec.json.decode(raw, type=_Entry)
        if entry.dtype not in _DTYPES:
            raise ValueError(f"{key!r} has the dtype {entry.dtype}, which is not supported")
        (dtype, itemsize), (low, high) = _DTYPES[entry.dtype], entry.data_offsets
        is_sound = (
            min(entry.shape, default=0) >= 0 and high - low == math.prod(entry.shape) * itemsize
        )
        if not is_sound or low < 0 or start + high > len(content):
            raise ValueError(f"the bytes of {key!r} are not all there")
        origin = _core.buffer_address(content) + start + low
        memory = dense(origin, entry.shape, itemsize, hold=_core.hold(content))
        tensors[key] = msgspec.structs.replace(memory, dtype=dtype, writable=False, library="torch")
    return tensors
