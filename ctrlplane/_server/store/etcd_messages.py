"""The messages of etcd's API that the store uses.

The fields have defaults because etcd's JSON gateway leaves out every zero value.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from msgspec import Struct

from ctrlplane._server.store.interface import DeletePrefix, Entry, Put, Write

_MOST_OPERATIONS = 110  # By default, etcd accepts 128 operations and 1.5 MiB in one transaction.
_MOST_BYTES = 2**20

Operation = dict[str, dict[str, Any]]


class Header(Struct):
    revision: int = 0


class KeyValue(Struct):
    key: bytes
    value: bytes = b""
    mod_revision: int = 0
    lease: int = 0


class Range(Struct):
    header: Header
    kvs: list[KeyValue] = []
    more: bool = False
    count: int = 0


class Transaction(Struct):
    header: Header
    succeeded: bool = False


class Lease(Struct, rename={"id": "ID", "ttl": "TTL"}):
    id: int = 0
    ttl: int = 0


class Renewal(Struct):
    result: Lease


class Change(Struct):
    kv: KeyValue
    type: str = "PUT"


class Changes(Struct):
    events: list[Change] = []
    canceled: bool = False
    cancel_reason: str = ""


class WatchLine(Struct):
    result: Changes


class Login(Struct):
    token: str


def entry_of(root: str, found: KeyValue) -> Entry:
    key = found.key.decode().removeprefix(root)
    return Entry(key, found.value, found.mod_revision, found.lease or None)


def size_of(operation: Operation) -> int:
    (fields,) = operation.values()
    return sum(map(len, fields.values()))


def end_of(prefix: bytes) -> bytes:
    """Return the first key after a prefix. No byte overflows, since UTF-8 never uses 0xff."""
    return prefix[:-1] + bytes([prefix[-1] + 1])


def put(key: bytes, value: bytes = b"", lease: int | None = None) -> Operation:
    return {"request_put": {"key": key, "value": value, "lease": str(lease or 0)}}


def parts_of(
    root: str, writes: Sequence[Write], first: Collection[str], marker: str | None
) -> list[list[Operation]]:
    """Split the writes into transactions that together have the same effect.

    etcd does not let two operations of a transaction touch the same key. So only the last write of
    each key is kept, and a prefix is deleted in ranges that skip those keys and the marker. The
    keys in `first` go in the first transaction.
    """
    last: dict[str, Write] = {}
    prefixes = []
    for write in writes:
        if isinstance(write, DeletePrefix):
            last = {key: each for key, each in last.items() if not key.startswith(write.prefix)}
            prefixes.append(write.prefix)
        else:
            last[write.key] = write
    operations = []
    for key in sorted(last, key=lambda key: key not in first):
        write, name = last[key], (root + key).encode()
        if isinstance(write, Put):
            operations.append(put(name, write.value, write.lease))
        else:
            operations.append(_delete(name))
    for prefix in prefixes:
        kept = sorted(
            (root + key).encode() for key in [*last, marker or ""] if key.startswith(prefix)
        )
        operations += _delete_around((root + prefix).encode(), kept)
    return list(_divide(operations))


def _delete(key: bytes, end: bytes = b"") -> Operation:
    return {"request_delete_range": {"key": key, "range_end": end}}


def _delete_around(prefix: bytes, kept: list[bytes]) -> Iterator[Operation]:
    starts, ends = [prefix, *(key + b"\0" for key in kept)], [*kept, end_of(prefix)]
    return (_delete(start, end) for start, end in zip(starts, ends, strict=True) if start < end)


def _divide(operations: list[Operation]) -> Iterator[list[Operation]]:
    part: list[Operation] = []
    total = 0
    for operation in operations:
        size = size_of(operation)
        if part and (len(part) == _MOST_OPERATIONS or total + size > _MOST_BYTES):
            yield part
            part, total = [], 0
        part.append(operation)
        total += size
    yield part
