"""Cuts shards into bands of columns, so that a reader finds its columns in whole chunks."""

import fnmatch
from collections.abc import Iterator, Mapping

import numpy

from ctrlplane._schema.arguments import check_integer
from meshrdma._memory.libraries import is_from
from meshrdma.weights._state import LocalShard

_MOST_BANDS = 256

# It has the number of bands for each pattern of keys.
Bands = dict[str, int]


def check(bands: object) -> Bands:
    if bands is None:
        return {}
    if not isinstance(bands, Mapping) or not all(isinstance(it, str) for it in bands):
        raise TypeError(
            "bands must map patterns of keys to numbers, as {'*.o_proj.weight': 8} does"
        )
    return {key: check_integer(f"bands[{key!r}]", it, 1, _MOST_BANDS) for key, it in bands.items()}


def cut(shards: list[tuple[str, LocalShard]], bands: Bands) -> list[tuple[str, LocalShard]]:
    """The bands share the holds of their shards."""
    if not bands:
        return shards
    return [(key, band) for key, local in shards for band in _bands_of(key, local, bands)]


def _bands_of(key: str, local: LocalShard, bands: Bands) -> Iterator[LocalShard]:
    count = next((it for pattern, it in bands.items() if fnmatch.fnmatchcase(key, pattern)), None)
    if count is None or len(local.shape) < 2 or not local.memory.nbytes:
        yield local
        return
    # The cuts are those of the whole tensor, whichever of its columns this rank has.
    width, first, columns = -(-local.shape[-1] // count), local.start[-1], local.memory.shape[-1]
    for edge in range(-(first % width), columns, width):
        low, high = max(edge, 0), min(edge + width, columns)
        tensor = local.tensor
        if is_from("torch", "Tensor", tensor) or isinstance(tensor, numpy.ndarray):
            tensor = tensor[..., low:high]
        memory = local.memory.along(len(local.shape) - 1, range(low, high))
        yield LocalShard(tensor, memory, local.shape, (*local.start[:-1], first + low))
