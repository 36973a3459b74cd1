"""`Retention`, and the two ends of it: `PeerAgent.retain` and `unregister_when_released`."""

import asyncio
import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Self, final

from meshrdma._api.submitter import run_lookup
from meshrdma._core import Transfer
from meshrdma._futures import coroutines
from meshrdma._runtime.runtime import Runtime
from meshrdma._tensors.layout import layout_of
from meshrdma._tensors.remote import RemoteTensor


@final
class Retention:
    """A request that a peer keep one of its tensors registered. Any thread may use it.

    It lasts until it is released or dropped, a `with` block ends, or the peer loses this agent.

    Example:
        >>> with agent.retain("prefill", "kv").wait() as retention:
        ...     retention.tensor.shape
        (3, 4)
    """

    def __init__(self, tensor: RemoteTensor, release: Callable[[], object]) -> None:
        self._tensor = tensor
        self._release = weakref.finalize(self, release)
        self._release.atexit = False

    @property
    def tensor(self) -> RemoteTensor:
        """The peer's tensor.

        Example:
            >>> agent.retain("prefill", "kv").wait().tensor.name
            'kv'
        """
        return self._tensor

    def release(self) -> None:
        """Let the peer unregister the tensor. It never blocks, and a second call does nothing.

        Example:
            >>> agent.retain("prefill", "kv").wait().release()
        """
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release()


def retain(runtime: Runtime, alias: str, name: str, deadline: float | None) -> Transfer:
    async def look_up() -> Retention:
        handle, release = await runtime.link_manager.retain(alias, name)
        tensor = RemoteTensor(runtime.engine, handle, layout_of(handle._description))
        return Retention(tensor, functools.partial(runtime.event_loop.post, release))

    return run_lookup(runtime, alias, look_up, deadline)


def unregister_when_released(runtime: Runtime, names: set[str], deadline: float | None) -> Transfer:
    has_begun = False

    async def end() -> None:
        nonlocal has_begun
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await runtime.retentions.until_released(names)
        # Nothing is awaited before the names are gone, so no retention can come between.
        has_begun = True
        await runtime.registry.end_named(names)

    what, loop = "the unregistration", runtime.event_loop
    return coroutines.run_as_transfer(
        runtime.engine, loop, end, what, on_cancel=lambda: not has_begun
    )
