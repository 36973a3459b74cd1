"""What the server asks of a store: the part of etcd's model that it needs, and no more."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from msgspec import Struct

ABSENT = 0  # the revision of a key that does not exist


class StoreError(RuntimeError):
    """The store cannot be opened, read or written."""


class Entry(Struct, frozen=True):
    key: str
    value: bytes
    revision: int  # of the commit that last wrote it; revisions only rise
    lease: int | None


class Put(Struct, frozen=True):
    key: str
    value: bytes
    lease: int | None = None


class Delete(Struct, frozen=True):
    key: str


class DeletePrefix(Struct, frozen=True):
    prefix: str


Write = Put | Delete | DeletePrefix
Event = Entry | Delete
Listener = Callable[[Sequence[Event]], None]


class Store(Protocol):
    """Used from one event loop. Prefixes are never empty. Any call may raise StoreError."""

    is_shared: bool  # whether other servers may be using it too

    async def get(self, key: str) -> Entry | None: ...

    async def scan(self, prefix: str) -> list[Entry]:
        """The entries under `prefix` at one moment, in key order."""

    async def count(self, prefix: str) -> int: ...

    async def commit(self, expect: Mapping[str, int], writes: Sequence[Write]) -> bool:
        """Apply every write, in order, or none.

        False if a key in `expect` is not at that revision, or a write names a lease that has
        ended. By then listeners have heard of the writes, or of what stood in their way.

        A shared store commits over 50 writes or 1 MiB in parts, the keys of `expect` first. It may
        also say False of a commit that it has applied, so decide again from what is there.
        """

    async def grant(self, term: float) -> int:
        """Start a lease. It ends, deleting its keys, after `term` seconds without `renew`."""

    async def renew(self, lease: int) -> bool:
        """Give the lease a full term, without writing to disk. False if it has ended."""

    async def revoke(self, lease: int) -> None:
        """End the lease now, if it has not ended, and tell listeners before returning."""

    async def subscribe(self, prefix: str, listener: Listener) -> None:
        """Call `listener` with the entries under `prefix`, then with each commit's events there.

        Once only, and before any write there. Servers that share a store follow the same prefix.
        """

    async def sync(self) -> None:
        """Return once listeners have heard of every commit that has returned, on any server."""

    async def close(self) -> None: ...
