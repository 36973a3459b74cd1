"""`Lease`, with which an agent lends memory to its peers for a limited time."""

import time

from ctrlplane._schema.arguments import check_seconds
from meshrdma._core import Engine
from meshrdma._errors import LeaseExpired, PeerUnavailable

_SIGNAL_CHECK_PERIOD = 0.1  # A wait looks for Ctrl-C this often.


class Lease:
    """A period in which peers may use memory that this agent will later reuse.

    `PeerAgent.lend` makes one. A peer passes its `id` as the `lease` of a read or write, which then
    succeeds only if the lease was live from its first byte to its last. A lease names no memory, so
    the program decides what it stands for. It ends when it runs out, is revoked, or its agent shuts
    down, and it never comes back. Dropping this object does not end it. Any thread may use it.

    Example:
        >>> lease = other.lend(30)
        >>> agent.remote("prefill", "kv")[0].read(lease=lease.id).wait().tolist()
        [0, 1, 2, 3]
        >>> lease.revoke()
    """

    __slots__ = ("_core", "_seconds", "_timeout")

    def __init__(self, engine: Engine, seconds: float, timeout: float) -> None:
        self._seconds = check_seconds("seconds", seconds, allow_zero=False)
        self._timeout = timeout
        self._core = engine.lend(self._seconds)

    @property
    def id(self) -> str:
        """The string that peers pass as `lease`. It cannot be guessed, and no other agent or run
        accepts it.

        Example:
            >>> len(agent.lend(30).id)
            32
        """
        return self._core.id

    @property
    def live(self) -> bool:
        """Whether the memory is still lent. Once this is False, you may reuse the memory.

        If the lease ends in the middle of a write, this stays True until that write has stopped.

        Example:
            >>> (lease := agent.lend(30)).live
            True
            >>> lease.revoke()
            >>> lease.live
            False
        """
        return self._core.holds_memory

    def renew(self, seconds: float | None = None) -> None:
        """Make the lease end `seconds` from now, which by default is its original length.

        It raises `LeaseExpired` if the lease has already ended. It never blocks.

        Example:
            >>> agent.lend(30).renew(60)
        """
        length = check_seconds("seconds", seconds, allow_zero=False, if_none=self._seconds)
        if not self._core.renew(length):
            raise LeaseExpired("the lease has ended, so it cannot be renewed; lend a new one")

    def revoke(self) -> None:
        """End the lease, if it has not ended. Once this returns, no write under it lands.

        It blocks only while such a write is under way, until the writer has stopped. A writer that
        does not stop within 5 s, or within the agent's `timeout` if that is shorter, loses its
        link. If this raises `PeerUnavailable`, the memory is still in use.

        Example:
            >>> agent.lend(30).revoke()
        """
        if self._core.end():
            return
        deadline = time.monotonic() + 2 * self._timeout
        while not self._core.await_writers(_SIGNAL_CHECK_PERIOD):
            if time.monotonic() >= deadline:
                raise PeerUnavailable(
                    "a peer on this host is frozen in the middle of a write under the lease. Do "
                    "not reuse the memory; try again once that peer has resumed or been killed"
                )

    def __repr__(self) -> str:
        return f"<Lease {'live' if self.live else 'ended'}>"
