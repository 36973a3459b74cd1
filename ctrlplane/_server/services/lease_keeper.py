"""Renews an agent's lease while its requests wait for the store, or fail there.

An agent sends no heartbeat until its request has ended. A store that is overloaded or full turns
writes away, but still renews leases.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ctrlplane._schema.protocol import Caller
from ctrlplane._server.state.cache import StateCache
from ctrlplane._server.state.keys import AgentKey
from ctrlplane._server.state.member import Member, identity_of
from ctrlplane._server.store.interface import Store, StoreError

_RENEWALS_PER_TERM = 5

_log = logging.getLogger("ctrlplane")


@asynccontextmanager
async def keeping_lease(
    store: Store, cache: StateCache, caller: Caller, *, at_once: bool = False
) -> AsyncIterator[None]:
    """`at_once` is for a join, which an agent repeats in place of heartbeats until one succeeds."""
    # SQLite itself keeps a lease that a waiting commit names, but a join names a new one.
    is_needed = store.is_shared or at_once
    member = cache.member(AgentKey(caller.scope, caller.alias)) if is_needed else None
    if member is None or not member.has_identity(identity_of(caller)):
        yield
        return
    if at_once:
        await store.renew(member.lease)
    renewing = asyncio.create_task(_renew(store, member))
    try:
        yield
    finally:
        renewing.cancel()


async def _renew(store: Store, member: Member) -> None:
    while True:
        await asyncio.sleep(member.term / _RENEWALS_PER_TERM)
        try:
            await store.renew(member.lease)
        except StoreError as error:
            _log.info("the lease of %s was not renewed: %s", member.agent_key, error)
