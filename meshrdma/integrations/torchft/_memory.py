"""New host memory for a checkpoint, with few page faults."""

import mmap
import weakref
from pathlib import Path

import numpy
import torch

_SMALL = 16 * mmap.PAGESIZE  # Below this, rounding up to whole pages would waste too much.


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
