"""Keeps the parts of a request's body until the request comes. See _schema/uploads.py.

They are in the store, because a proxy may send each part to another replica. An upload's keys share
a lease, so an upload that its client abandons goes away by itself.

uploads/SCOPE/ID         the number of bytes so far
uploads/SCOPE/ID/NUMBER  one part

SCOPE is that of the token, and is empty for the administrator's.
"""

import re

from ctrlplane._schema.errors import Rejected, Unreachable
from ctrlplane._schema.limits import MAX_BODY_BYTES
from ctrlplane._schema.uploads import UPLOAD_HEADER, Part
from ctrlplane._server.state.keys import key_of
from ctrlplane._server.store.interface import Put, Store

_LABEL = re.compile(r"([0-9a-f]{32}) ([1-9][0-9]{0,5})")
_TERM = 60.0  # for the next part to arrive


class _Incomplete(Unreachable):
    """The client tries again, but the status must not make a proxy take the server for failed."""

    _status = 409


async def keep(store: Store, scope: str | None, part: Part) -> None:
    key = _key(scope, part.upload)
    lease, size = (await store.grant(_TERM), 0) if part.number == 1 else await _find(store, key)
    _check_size(size := size + len(part.content), MAX_BODY_BYTES)
    writes = [Put(key, b"%d" % size, lease), Put(f"{key}/{part.number}", part.content, lease)]
    if not (await store.renew(lease) and await store.commit({}, writes)):
        raise _incomplete()


async def assemble(store: Store, scope: str | None, label: str, first: bytes, limit: int) -> bytes:
    """Return the whole body, and delete its parts. `label` is the value of UPLOAD_HEADER."""
    if (found := _LABEL.fullmatch(label)) is None:
        raise Rejected(f"the header {UPLOAD_HEADER} must have 32 hex digits and a number from 1")
    key, last = _key(scope, found[1]), int(found[2])
    lease, size = await _find(store, key)
    try:
        _check_size(size + len(first), limit)
        parts = [first]
        for number in range(1, last + 1):
            if (entry := await store.get(f"{key}/{number}")) is None:
                raise _incomplete()
            parts.append(entry.value)
        return b"".join(parts)
    finally:
        await store.revoke(lease)


def _key(scope: str | None, upload: str) -> str:
    return key_of("uploads/", scope or "", upload)


async def _find(store: Store, key: str) -> tuple[int, int]:
    """Return an upload's lease, and its size so far."""
    if (entry := await store.get(key)) is None or entry.lease is None:
        raise _incomplete()
    return entry.lease, int(entry.value)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise Rejected(f"the body is over the limit of {limit} bytes")


def _incomplete() -> Unreachable:
    return _Incomplete("a part of the request's body has been lost; send the request again")
