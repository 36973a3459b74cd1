"""Submits byte-level reads and writes, and joins, and resolves the names of peers' regions."""

from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

from ctrlplane._schema.arguments import check_name
from meshrdma._api.assignments import as_arrays, by_handle, check_handles
from meshrdma._base.settings import deadline_of
from meshrdma._core import Peer, RemoteRegion, Transfer
from meshrdma._futures import coroutines
from meshrdma._messaging import active_messages
from meshrdma._messaging.active_messages import ActiveMessage
from meshrdma._messaging.recipient import Recipient
from meshrdma._runtime.runtime import Runtime

T = TypeVar("T")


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
        lease: str | None,
    ) -> Transfer:
        deadline = None if timeout is None else deadline_of(timeout)
        if transfer := self._engine.submit(op, peer, assignments, am, stream, deadline, lease):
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
        if lease is not None and not plain:
            return self._engine.post(
                self._run_of(alias, deadline), am, deadline, True, stream, lease
            )
        if am is not None and not plain:
            return self._runtime.messenger.post_after(alias, am, stream, deadline)
        transfer = self._engine.submit(op, alias, plain, am, stream, deadline, lease)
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
        lease: str | None,
    ) -> Transfer:
        deadline = None if timeout is None else deadline_of(timeout)
        am = None if notify is None else active_messages.notification(notify)
        transfer = self._engine.submit_arrays(
            op, local, remote, *columns, am, stream, deadline, lease
        )
        if transfer is None:
            check_handles(self._engine, local, remote)
            here, there, lengths = as_arrays(*columns)
            transfer = self._engine.submit_arrays(
                op, local, remote, here, there, lengths, am, stream, deadline, lease
            )
            assert transfer is not None
        return transfer

    def join(self, transfers: Iterable[Transfer], notify: Any, timeout: float | None) -> Transfer:
        self._runtime.check()
        if not isinstance(transfers, Iterable):
            raise TypeError(f"join() takes a list of transfers, not a {type(transfers).__name__}")
        parts, deadline = tuple(transfers), deadline_of(timeout)
        for part in parts:
            if not isinstance(part, Transfer):
                raise TypeError(f"join() takes transfers, not {type(part).__name__}")
        if notify is None:
            return self._engine.join(parts, (), None, deadline)
        am = active_messages.notification(notify)
        named = {
            (peer.peer or str(peer)) if isinstance(peer, Recipient) else peer
            for part in parts
            for peer in part._peers
        }
        peers = [peer for peer in named if isinstance(peer, Peer)]
        aliases = {peer for peer in named if isinstance(peer, str)} - {it.alias for it in peers}
        peers += [self._run_of(self.other(alias), deadline) for alias in aliases]
        return self._engine.join(parts, tuple(peers), am, deadline)

    def resolve(
        self, alias: str, names: list[str], deadline: float | None = None
    ) -> dict[str, RemoteRegion]:
        """Return a handle for each name. It blocks if the peer must be connected or asked."""
        runtime = self._runtime
        runtime.check()
        found, missing = self.known(alias, names)
        if missing:
            found |= self._call(
                alias,
                lambda: runtime.link_manager.resolve(alias, missing),
                deadline,
                f"peer {alias!r} did not resolve {missing[0]!r} within the timeout; "
                "nothing was moved",
            )
        return found

    def resolve_async(
        self,
        alias: str,
        names: list[str],
        deadline: float | None,
        wrap: Callable[[dict[str, RemoteRegion]], object],
    ) -> Transfer:
        """Like `resolve`, but never blocks. The transfer's result is `wrap(handles)`."""
        known, unknown = self.known(alias, names)
        if not unknown:
            result = wrap(known)
            transfer = self._engine.new_future(lambda: False, False, None)
            transfer._finish(result, None)
            return transfer

        async def look_up() -> object:
            found, missing = self.known(alias, names)
            found |= await self._runtime.link_manager.resolve(alias, missing) if missing else {}
            return wrap(found)

        return run_lookup(self._runtime, alias, look_up, deadline)

    def _run_of(self, alias: str, deadline: float | None) -> Peer:
        """Return the alias's current run. It blocks if the peer must be connected."""
        manager = self._runtime.link_manager
        reconciler = manager.reconcilers.get(alias)
        link = (reconciler and reconciler.healthy_link) or self._call(
            alias,
            lambda: manager.link_for_use(alias),
            deadline,
            f"there was no link to peer {alias!r} within the timeout",
        )
        return link.peer.core

    def _call(
        self,
        alias: str,
        work: Callable[[], Coroutine[Any, Any, T]],
        deadline: float | None,
        if_late: str,
    ) -> T:
        event_loop, manager = self._runtime.event_loop, self._runtime.link_manager
        if deadline is None:
            return event_loop.call(work())
        return event_loop.call(manager.finish_by(deadline, alias, work, if_late))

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


def run_lookup(
    runtime: Runtime,
    alias: str,
    look_up: Callable[[], Coroutine[Any, Any, object]],
    deadline: float | None,
) -> Transfer:
    """Run a lookup at a peer as a transfer. If that times out, its error says why."""
    return coroutines.run_as_transfer(
        *(runtime.engine, runtime.event_loop, look_up, f"the lookup at peer {alias!r}"),
        deadline=deadline,
        explain=lambda: runtime.link_manager.explain_absence(alias),
    )
