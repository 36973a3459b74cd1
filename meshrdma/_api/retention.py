"""`Retention`, which `PeerAgent.retain` gives."""

import weakref
from collections.abc import Callable
from typing import Self, final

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
