"""Interprets the `stream` argument, which names the CUDA work that a transfer must wait for."""

import asyncio
import sys
import threading
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from meshrdma import _core
from meshrdma._errors import TransferCancelled

NO_WAIT = object()  # Pass this as the stream when the caller has already waited.

_DEFAULT_STREAM = 0
_POLL_SECONDS = 1e-4


class AndCurrent(NamedTuple):
    """A stream argument that waits for `stream` and also for torch's current stream.

    It is for memory that torch has just allocated, which earlier kernels on the current stream may
    still be using.
    """

    stream: Any


def mask_of(gpus: Iterable[int]) -> int:
    """Return a bit mask of the devices among `gpus`."""
    return sum(1 << gpu for gpu in set(gpus) if gpu)


def check_stream(stream: Any) -> None:
    if stream is not None and _handle_of(stream) is None and not hasattr(stream, "synchronize"):
        raise TypeError(
            f"stream must be None, a CUDA stream or its handle, not {type(stream).__name__}"
        )


def handles_of(stream: Any, mask: int) -> list[tuple[int, int]]:
    """Return the handle and the `gpu` of each stream to wait for. The engine calls this.

    `mask` has a bit for each device whose memory the transfer uses.
    """
    gpus = [gpu for gpu in range(mask.bit_length()) if mask >> gpu & 1]
    if stream is None:
        return [(current_stream(gpu), gpu) for gpu in gpus]
    if stream is NO_WAIT:
        return []
    if isinstance(stream, AndCurrent):
        return handles_of(stream.stream, mask) + handles_of(None, mask)
    check_stream(stream)
    if (handle := _handle_of(stream)) is None:
        stream.synchronize()  # The stream has no CUDA handle, so this is the only way to wait.
        return []
    if not _core.is_cuda_in_process():
        return []
    if isinstance(index := getattr(getattr(stream, "device", None), "index", None), int):
        return [(handle, index + 1)]
    return [(handle, gpu) for gpu in gpus or [0]]


def wait_for_events(events: object, stop: threading.Event | None = None) -> None:
    """Block until the CUDA events from `_core.record_events` have completed, or `stop` is set."""
    while events is not None and not _core.query_events(events):
        if stop is not None and stop.is_set():
            raise TransferCancelled("the transfer was cancelled while it waited for a CUDA stream")
        time.sleep(_POLL_SECONDS)


async def await_events(events: object) -> None:
    """Like `wait_for_events`, for a coroutine."""
    while events is not None and not _core.query_events(events):
        await asyncio.sleep(_POLL_SECONDS)


def _handle_of(stream: Any) -> int | None:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    # torch calls the handle `cuda_stream`, and CuPy calls it `ptr`.
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    return handle if type(handle) is int and 0 <= handle < 2**64 else None


def current_stream(gpu: int) -> int:
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return _DEFAULT_STREAM
    return int(torch.cuda.current_stream(gpu - 1).cuda_stream)


_core.set_stream_resolver(handles_of)
