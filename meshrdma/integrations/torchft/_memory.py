"""New host memory for a checkpoint, with few page faults."""

import mmap
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import torch

_SMALL = 16 * mmap.PAGESIZE  # Below this, rounding up to whole pages would waste too much.
_STEP = 32 * 2**20
_MOST_THREADS = 8


def allocate(sizes: list[int]) -> list[torch.Tensor]:
    """Return a tensor of bytes for each size.

    Faulting in small pages takes longer than the transfer, so the large tensors share a mapping of
    huge pages. Each has a storage of its own and gives its pages back when it dies, because an
    optimizer keeps the tensors that it loads while a model drops them.
    """
    spans = [0 if size < _SMALL else size + -size % mmap.PAGESIZE for size in sizes]
    mapping = mmap.mmap(-1, max(sum(spans), 1), mmap.MAP_PRIVATE)
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        mapping.madvise(mmap.MADV_HUGEPAGE)
    _fault_in(mapping)
    tensors, start = [], 0
    for size, span in zip(sizes, spans, strict=True):
        if span:
            array = numpy.frombuffer(mapping, numpy.uint8, size, start)
            release = weakref.finalize(array, mapping.madvise, mmap.MADV_DONTNEED, start, span)
            release.atexit = False  # An exit handler may still save the tensor.
            tensors.append(torch.from_numpy(array))
        else:
            tensors.append(torch.empty(size, dtype=torch.uint8, device="cpu"))
        start += span
    return tensors


def _fault_in(mapping: mmap.mmap) -> None:
    """If the transfer did this, its threads would meet on one huge page, and each clear it."""
    whole = numpy.frombuffer(mapping, numpy.uint8)
    steps = [whole[it : it + _STEP : mmap.PAGESIZE] for it in range(0, len(whole), _STEP)]
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS)) as pool:
        list(pool.map(lambda first_bytes: numpy.copyto(first_bytes, 0), steps))
