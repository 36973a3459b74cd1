"""The `stream` argument: the CUDA work that must finish before a transfer starts."""

import asyncio
import sys
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from meshrdma import _core

NO_WAIT = object()  # as a stream, where the caller has waited already

_DEFAULT_STREAM = 0
_POLL_SECONDS = 1e-4


class AndCurrent(NamedTuple):
    """As a stream, for memory that torch has just allocated: earlier kernels on its current stream
    may still be using it."""

    stream: Any


def mask_of(gpus: Iterable[int]) -> int:
    return sum(1 << gpu for gpu in set(gpus) if gpu)


def check_stream(stream: Any) -> None:
    if stream is not None and _handle_of(stream) is None and not hasattr(stream, "synchronize"):
        raise TypeError(
            f"stream must be None, a CUDA stream or its handle, not {type(stream).__name__}"
        )


def handles_of(stream: Any, mask: int) -> list[tuple[int, int]]:
    """For the engine: each stream to wait for, with its gpu. `mask` is of the memory involved."""
    gpus = [gpu for gpu in range(mask.bit_length()) if mask >> gpu & 1]
    if stream is None:
        return [(current_stream(gpu), gpu) for gpu in gpus]
    if stream is NO_WAIT:
        return []
    if isinstance(stream, AndCurrent):
        return handles_of(stream.stream, mask) + handles_of(None, mask)
    check_stream(stream)
    if (handle := _handle_of(stream)) is None:
        stream.synchronize()  # of some other kind, so this is the only way
        return []
    if not _core.is_cuda_in_process():
        return []
    if isinstance(index := getattr(getattr(stream, "device", None), "index", None), int):
        return [(handle, index + 1)]
    return [(handle, gpu) for gpu in gpus or [0]]


def wait_for(mark: object) -> None:
    while mark is not None and not _core.query_events(mark):
        time.sleep(_POLL_SECONDS)


async def reach(mark: object) -> None:
    while mark is not None and not _core.query_events(mark):
        await asyncio.sleep(_POLL_SECONDS)


def _handle_of(stream: Any) -> int | None:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))  # torch's, CuPy's
    return handle if type(handle) is int and 0 <= handle < 2**64 else None


def current_stream(gpu: int) -> int:
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return _DEFAULT_STREAM
    return int(torch.cuda.current_stream(gpu - 1).cuda_stream)


_core.set_stream_resolver(handles_of)
