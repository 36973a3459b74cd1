"""Submits the byte-level reads and writes, and resolves the names of peers' regions."""

import asyncio
from collections.abc import Iterable
from typing import Any

from ctrlplane._schema.arguments import check_name
from meshrdma._api.assignments import as_arrays, by_handle, check_handles
from meshrdma._base.settings import deadline_of
from meshrdma._core import RemoteRegion, Transfer
from meshrdma._errors import TransferTimeout
from meshrdma._messaging import active_messages
from meshrdma._messaging.active_messages import ActiveMessage
from meshrdma._runtime.runtime import Runtime


class Submitter:
    """Passes a call's arguments to the engine, converting them first if the engine declines them.

    The engine returns None for arguments that are not plain ints, tuples, arrays and handles, and
    for names that have not been resolved yet. Any thread may call these methods.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._engine = runtime.engine

    def tuples(
        self,
        op: int,
        peer: str,
        assignments: Iterable[Any],
        am: ActiveMessage | None,
        stream: Any,
        timeout: float | None,
    ) -> Transfer:
        deadline = None if timeout is None else deadline_of(timeout)
        if transfer := self._engine.submit(op, peer, assignments, am, stream, deadline):
            return transfer
        self._runtime.check()
        registry, alias = self._runtime.registry, self.other(peer)
        plain = by_handle(
            self._engine,
            alias,
            assignments,
            registry.handle,
            lambda names: self.resolve(alias, names, deadline),
        )
        if am is not None and not plain:
            return self._runtime.messenger.post_after(alias, am, stream, deadline)
        transfer = self._engine.submit(op, alias, plain, am, stream, deadline)
        assert transfer is not None
        return transfer

    def arrays(
        self,
        op: int,
        local: Any,
        remote: Any,
        columns: tuple[Any, Any, Any],
        notify: Any,
        stream: Any,
        timeout: float | None,
    ) -> Transfer:
        deadline = None if timeout is None else deadline_of(timeout)
        am = None if notify is None else active_messages.notification(notify)
        transfer = self._engine.submit_arrays(op, local, remote, *columns, am, stream, deadline)
        if transfer is None:
            check_handles(self._engine, local, remote)
            here, there, lengths = as_arrays(*columns)
            transfer = self._engine.submit_arrays(
                op, local, remote, here, there, lengths, am, stream, deadline
            )
            assert transfer is not None
        return transfer

    def resolve(
        self, alias: str, names: list[str], deadline: float | None = None
    ) -> dict[str, RemoteRegion]:
        """Return a handle for each name. It blocks if the peer must be connected or asked."""
        runtime = self._runtime
        runtime.check()
        found, missing = self.known(alias, names)
        if missing:
            found |= runtime.event_loop.call(self._ask(alias, missing, deadline))
        return found

    async def _ask(
        self, alias: str, names: list[str], deadline: float | None
    ) -> dict[str, RemoteRegion]:
        try:
            async with asyncio.timeout_at(deadline) as limit:
                return await self._runtime.link_manager.resolve(alias, names)
        except TimeoutError:
            if not limit.expired():
                raise
            raise TransferTimeout(
                f"peer {alias!r} did not resolve {names[0]!r} within the timeout; nothing was moved"
            ) from None

    def known(self, alias: str, names: list[str]) -> tuple[dict[str, RemoteRegion], list[str]]:
        """Return the handles that are cached, and the names that the peer must be asked for."""
        known = self._runtime.remote_handles.get(alias, {})
        found = {
            name: handle for name in names if (handle := known.get(name)) and handle._is_current
        }
        return found, [check_name("region name", name) for name in names if name not in found]

    def other(self, peer: object) -> str:
        """Check that `peer` is the alias of another agent."""
        alias = str(check_name("peer", peer))
        if alias == self._runtime.alias:
            raise ValueError(f"{alias!r} is this agent itself; a peer is another agent")
        return alias
