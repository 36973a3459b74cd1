"""`Fetched`, a version in this agent's own memory, and `Pulled`, the result of applying one."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, final

from meshrdma._core import Transfer
from meshrdma._cuda.streams import wait_for_events
from meshrdma._memory.strided import Strided
from meshrdma.weights import _destination
from meshrdma.weights._background import Worker
from meshrdma.weights._boxes import Ranges
from meshrdma.weights._channel import Channel
from meshrdma.weights._destination import Destination
from meshrdma.weights._staging import Staged
from meshrdma.weights._state import events_before
from meshrdma.weights._tensors import Tensors


@dataclass(frozen=True)
class Pulled:
    """The result of `pull` and of `Fetched.apply`.

    Attributes:
        version: The number of the version.
        state: The state as it was published. Its tensors are those of `into`, if that was given.
        sources: How many bytes came from each agent, by alias.
        metadata: What the publishers gave as `metadata`.

    Example:
        >>> pulled = weights.pull(agent, "policy")
        >>> pulled.version, list(pulled.state), pulled.sources
        (1, ['w'], {'prefill': 32})
    """

    version: int
    state: Mapping[Any, Any] = field(repr=False)
    sources: dict[str, int]
    metadata: dict[str, Any]


@final
class Fetched(Tensors):
    """A checked copy of one version in this agent's host memory, which `fetch` gives.

    Nothing that happens to other agents can affect it. Like a `Snapshot`, it maps names to
    `ShardedTensor` objects. Close it or drop it, so that the next fetch can reuse its memory.

    Example:
        >>> with weights.fetch(agent, "policy").wait() as fetched:
        ...     fetched["w"][0].read().wait().tolist()
        [1.0, 0.0]
    """

    def __init__(self, channel: Channel, staged: Staged, sources: dict[str, int]) -> None:
        super().__init__(staged.version)
        self._channel, self._sources = channel, sources
        self._staged: Staged | None = staged
        self._worker = Worker(channel.agent)

    @property
    def sources(self) -> dict[str, int]:
        """How many bytes came from each agent, by alias.

        Example:
            >>> weights.fetch(agent, "policy").wait().sources
            {'prefill': 32}
        """
        return self._sources

    def apply(self, into: Any = None, *, strict: bool = True, cast: bool = False) -> Pulled:
        """Copy the version into a model. This is the only step for which the model must pause.

        The arguments are as for `pull`. If anything does not fit, it raises before any change.

        Example:
            >>> fetched, model = weights.fetch(agent, "policy").wait(), {"w": np.zeros((2, 2))}
            >>> fetched.apply(model).version
            1
        """
        _destination.check_type(into)
        destination = _destination.destination_of(into, self._version, strict=strict, cast=cast)
        try:
            return self._apply(destination)
        finally:
            destination.release()

    def offer(self) -> None:
        """Offer this copy again, in place of a later offer or after a later fetch has failed.

        It must have been fetched with `offer=True`.

        Example:
            >>> fetched = weights.fetch(agent, "policy", offer=True).wait()
            >>> weights.unpublish(agent, "policy")
            >>> fetched.offer()
        """
        staged = self._open()
        if (record := staged.store.record) is None:
            raise ValueError("this copy was never offered; fetch it with offer=True")
        staged.store = self._channel.offer_again(staged.store, record)

    def close(self) -> None:
        """Let the next fetch reuse the memory. An offer of the version goes on.

        Example:
            >>> weights.fetch(agent, "policy").wait().close()
        """
        self._staged = None

    def _apply(self, destination: Destination) -> Pulled:
        return Pulled(self.version, destination.apply(self._open()), self._sources, self.metadata)

    def _open(self) -> Staged:
        if (staged := self._staged) is None or not staged.is_intact():
            raise ValueError("this copy is closed, or a load hook has changed it; fetch it again")
        return staged

    def _read(
        self,
        key: str,
        ranges: Ranges,
        into: Strided,
        result: Any,
        stream: Any,
        timeout: float | None,
    ) -> Transfer:
        staged = self._open()
        events = events_before(stream, into)

        def copy(stop: threading.Event) -> Any:
            try:
                wait_for_events(events, stop)
                for positions, memory in staged.sources_of(key, ranges):
                    into.part(positions).copy_from(memory)
                return result
            finally:
                into.release()

        return self._worker.submit(copy, timeout)
