"""Cuts shards into bands of columns, so that a reader finds its columns in whole chunks."""

import fnmatch
import math
from collections.abc import Iterator, Mapping

import numpy

from ctrlplane._schema.arguments import check_integer
from meshrdma._memory.libraries import is_from
from meshrdma.weights._manifest import CHUNK_BYTES
from meshrdma.weights._state import LocalShard

_MOST_BANDS = 256

# These are Hugging Face's names for the matrices that tensor parallelism divides by columns.
_USUAL_LAYERS = ("o_proj", "out_proj", "dense", "down_proj", "dense_4h_to_h", "fc2", "w2")
_USUAL_ENDINGS = (*(f".{it}.weight" for it in _USUAL_LAYERS), ".experts.down_proj")
_USUAL_COUNT = 8

# It has the number of bands for each pattern of keys. None stands for the usual bands.
Bands = dict[str, int] | None


def check(bands: object) -> Bands:
    if bands is None:
        return None
    if not isinstance(bands, Mapping) or not all(isinstance(it, str) for it in bands):
        raise TypeError(
            "bands must map patterns of keys to numbers, as {'*.o_proj.weight': 8} does"
        )
    return {key: check_integer(f"bands[{key!r}]", it, 1, _MOST_BANDS) for key, it in bands.items()}


def cut(shards: list[tuple[str, LocalShard]], bands: Bands) -> list[tuple[str, LocalShard]]:
    """The bands share the holds of their shards."""
    found = []
    for key, local in shards:
        if (count := _count(key, local, bands)) and len(local.shape) > 1 and local.memory.nbytes:
            found += [(key, band) for band in _bands_of(local, count)]
        else:
            found.append((key, local))
    return found


def _count(key: str, local: LocalShard, bands: Bands) -> int:
    """Every rank of a publisher gets the same answer, whichever rows it has."""
    if bands is not None:
        return next((it for pattern, it in bands.items() if fnmatch.fnmatchcase(key, pattern)), 0)
    if (
        key.endswith(_USUAL_ENDINGS)
        and math.prod(local.shape) * local.memory.itemsize > CHUNK_BYTES
    ):
        return _USUAL_COUNT
    return 0


def _bands_of(local: LocalShard, count: int) -> Iterator[LocalShard]:
    # The cuts are those of the whole tensor, whichever of its columns this rank has.
    width, first, columns = -(-local.shape[-1] // count), local.start[-1], local.memory.shape[-1]
    for edge in range(-(first % width), columns, width):
        low, high = max(edge, 0), min(edge + width, columns)
        tensor = local.tensor
        if is_from("torch", "Tensor", tensor) or isinstance(tensor, numpy.ndarray):
            tensor = tensor[..., low:high]
        memory = local.memory.along(len(local.shape) - 1, range(low, high))
        yield LocalShard(tensor, memory, local.shape, (*local.start[:-1], first + low))
