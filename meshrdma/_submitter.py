"""Puts byte-level calls into the one form that the engine takes, resolving names on the way."""

import asyncio
from collections.abc import Iterable
from typing import Any

from ctrlplane._limits import check_name
from meshrdma import _assignments
from meshrdma._core import RemoteRegion, Transfer
from meshrdma._errors import TransferTimeout
from meshrdma._mail import letters
from meshrdma._mail.letters import Letter
from meshrdma._runtime import Runtime
from meshrdma._settings import deadline_of


class Submitter:
    """Thread-safe. The engine gets the first look at the arguments, and declines other forms."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._engine = runtime.engine

    def tuples(
        self,
        op: int,
        peer: str,
        assignments: Iterable[Any],
        letter: Letter | None,
        stream: Any,
        timeout: float | None,
    ) -> Transfer:
        deadline = None if timeout is None else deadline_of(timeout)
        if transfer := self._engine.submit(op, peer, assignments, letter, stream, deadline):
            return transfer
        self._runtime.check()
        registry, alias = self._runtime.registry, self.other(peer)
        plain = _assignments.by_handle(
            self._engine,
            alias,
            assignments,
            registry.handle,
            lambda names: self.resolve(alias, names, deadline),
        )
        if letter is not None and not plain:
            return self._runtime.courier.post_after(alias, letter, stream, deadline)
        transfer = self._engine.submit(op, alias, plain, letter, stream, deadline)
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
        letter = None if notify is None else letters.notification(notify)
        transfer = self._engine.submit_arrays(op, local, remote, *columns, letter, stream, deadline)
        if transfer is None:
            _assignments.check_handles(self._engine, local, remote)
            here, there, lengths = _assignments.as_arrays(*columns)
            transfer = self._engine.submit_arrays(
                op, local, remote, here, there, lengths, letter, stream, deadline
            )
            assert transfer is not None
        return transfer

    def resolve(
        self, alias: str, names: list[str], deadline: float | None = None
    ) -> dict[str, RemoteRegion]:
        runtime = self._runtime
        runtime.check()
        found, missing = self.known(alias, names)
        if missing:
            found |= runtime.reactor.call(self._ask(alias, missing, deadline))
        return found

    async def _ask(
        self, alias: str, names: list[str], deadline: float | None
    ) -> dict[str, RemoteRegion]:
        try:
            async with asyncio.timeout_at(deadline) as limit:
                return await self._runtime.mesh.resolve(alias, names)
        except TimeoutError:
            if not limit.expired():
                raise
            raise TransferTimeout(
                f"peer {alias!r} did not resolve {names[0]!r} within the timeout; nothing was moved"
            ) from None

    def known(self, alias: str, names: list[str]) -> tuple[dict[str, RemoteRegion], list[str]]:
        """The current handles among `names`, and the names that the peer must be asked for."""
        known = self._runtime.remote_handles.get(alias, {})
        found = {
            name: handle for name in names if (handle := known.get(name)) and handle._is_current
        }
        return found, [check_name("region name", name) for name in names if name not in found]

    def other(self, peer: object) -> str:
        alias = str(check_name("peer", peer))
        if alias == self._runtime.alias:
            raise ValueError(f"{alias!r} is this agent itself; a peer is another agent")
        return alias
