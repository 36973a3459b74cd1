"""Frees a killed agent's alias early. A dropped watch is the first sign that its process died.

A grace is a key in the store, since the agent may have moved to another server: whichever sees it
alive deletes the key. If that does not happen in time, whichever is first deletes the agent.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from ctrlplane._server.services.watchers import Audience
from ctrlplane._server.state import keys
from ctrlplane._server.state.cache import Fleet
from ctrlplane._server.state.keys import Seat
from ctrlplane._server.state.member import Member
from ctrlplane._server.store.interface import Delete, Entry, Put, Store, StoreError
from ctrlplane._server.store.lease_timer import Countdown

GRACE_SECONDS = 1.0

_log = logging.getLogger("ctrlplane")


class _Grace(NamedTuple):
    revision: int
    countdown: Countdown
    ended: asyncio.Event


class Graces:
    def __init__(self, store: Store, fleet: Fleet, audience: Audience) -> None:
        self._store, self._fleet, self._audience = store, fleet, audience
        self._running: dict[Seat, _Grace] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        fleet.handlers[keys.GRACES] = self._on_key

    def begin(self, member: Member) -> None:
        if member.seat not in self._running:
            expect = {keys.agent_key(member.seat): member.revision}
            write = Put(_key(member.seat), b"", member.lease)
            self._spawn(member.seat, partial(self._store.commit, expect, [write]))

    async def end(self, member: Member) -> None:
        if member.seat in self._running:
            await self._store.commit({}, [Delete(_key(member.seat))])

    async def wait_out(self, member: Member) -> bool:
        """Wait until the member is gone or has shown life. False at once if it is not in grace."""
        if (grace := self._running.get(member.seat)) is None:
            return False
        return await grace.ended.wait()

    def stop(self) -> None:
        for seat in list(self._running):
            self._forget(seat)
        for task in self._tasks:
            task.cancel()

    def _on_key(self, names: list[str], entry: Entry | None) -> None:
        seat = Seat(*names)
        self._forget(seat)
        if entry is None or self._audience.stopping:
            return
        countdown = Countdown(GRACE_SECONDS, partial(self._spawn, seat, partial(self._drop, seat)))
        self._running[seat] = _Grace(entry.revision, countdown, asyncio.Event())
        if (member := self._fleet.holder(seat)) and self._audience.is_watching(member):
            self._spawn(seat, partial(self.end, member))

    def _forget(self, seat: Seat) -> None:
        if (grace := self._running.pop(seat, None)) is not None:
            grace.countdown.cancel()
            grace.ended.set()

    async def _drop(self, seat: Seat) -> None:
        if (grace := self._running.get(seat)) is None:
            return
        try:
            if (member := self._fleet.holder(seat)) is None:
                return
            if self._audience.is_watching(member):
                await self.end(member)
                return
            key = keys.agent_key(seat)
            expect = {key: member.revision, _key(seat): grace.revision}
            if await self._store.commit(expect, [Delete(key)]):
                await self._store.revoke(member.lease)
        finally:
            grace.ended.set()

    def _spawn(self, seat: Seat, work: Callable[[], Awaitable[object]]) -> None:
        async def run() -> None:
            try:
                await work()
            except StoreError as error:
                _log.error("the lease of %s must run out by itself: %s", seat, error)

        task = asyncio.create_task(run())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _key(seat: Seat) -> str:
    return keys.key_of(keys.GRACES, *seat)
