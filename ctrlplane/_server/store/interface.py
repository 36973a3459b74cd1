"""The interface of a store. It is the part of etcd's model that the server needs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from msgspec import Struct

ABSENT = 0  # the revision of a key that does not exist


class StoreError(RuntimeError):
    """The store cannot be opened, read or written."""


class Entry(Struct, frozen=True):
    key: str
    value: bytes
    # This is the revision of the commit that last wrote the key. Revisions only rise, unless a
    # shared store is restored from a backup. Listeners then get the entries that differ.
    revision: int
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
    """A key-value store with conditional commits, leases and change events.

    Only one event loop may use it. A prefix is never empty. Any call may raise StoreError. A store
    that outlives the server shows a write to nobody, listeners included, until it is on disk. A
    write whose call is cancelled or raises may still be applied.
    """

    is_shared: bool  # whether other replicas may be using the store too

    async def get(self, key: str) -> Entry | None: ...

    async def scan(self, prefix: str) -> list[Entry]:
        """Return a consistent snapshot of the entries under `prefix`, in key order."""

    async def count(self, prefix: str) -> int: ...

    async def commit(self, expect: Mapping[str, int], writes: Sequence[Write]) -> bool:
        """Apply all of the writes in order, or none of them.

        Return False if a key in `expect` is not at that revision, or if a write names a lease that
        has ended. Before the call returns, listeners receive the writes or the changes that
        prevented them.

        A shared store splits a commit of over 50 writes or 1 MiB into parts, and writes the keys of
        `expect` first. It may also return False for a commit that it has applied, so the caller
        must look at the current state and decide again.
        """

    async def grant(self, term: float) -> int:
        """Start a lease. It ends, deleting its keys, after `term` seconds without `renew`."""

    async def renew(self, lease: int) -> bool:
        """Restart the lease's term, without writing to disk. Return False if it has ended."""

    async def revoke(self, lease: int) -> None:
        """End the lease now, if it has not ended, and tell listeners before returning."""

    async def subscribe(self, prefix: str, listener: Listener) -> None:
        """Call `listener` with the entries under `prefix`, then with each commit's events there.

        Subscribe only once, and before any write under the prefix. Replicas that share a store must
        all use the same prefix.
        """

    async def sync(self) -> None:
        """Wait until listeners have received every commit that has returned on any replica."""

    async def close(self) -> None: ...
