"""Gets a link for work that needs one and has no caller waiting for it, or ends that work.

The work is parked transfers (those that C holds back for lack of a link), posted receives, and a
peer's retentions.
"""

import contextlib
import logging

from meshrdma._errors import ConnectTimeout, MeshError
from meshrdma._links.context import Context
from meshrdma._links.peer import Peer
from meshrdma._links.reconciler_table import ReconcilerTable

_log = logging.getLogger("meshrdma")


class Relinker:
    """Runs a background task for each such need. Only the event loop thread may use it."""

    def __init__(self, context: Context, table: ReconcilerTable) -> None:
        self._context, self._table = context, table
        self._resuming: set[str] = set()  # the aliases that have a task for parked transfers
        self._receiving: set[str] = set()  # the aliases that have a task for receives

    def for_parked(self, alias: str) -> None:
        if alias not in self._resuming and self._table.closed_by is None:
            self._resuming.add(alias)
            self._context.event_loop.spawn(self._resume_or_fail_parked(alias))

    def for_receives(self, alias: str) -> None:
        if alias not in self._receiving and self._context.engine.has_receives(alias):
            self._receiving.add(alias)
            self._context.event_loop.spawn(self._link_or_fail_receives(alias))

    def for_retentions(self, peer: Peer) -> None:
        if self._context.retentions.run_of(peer.alias) == peer.run_id:
            self._context.event_loop.spawn(self._link_or_end_retentions(peer.alias, peer.run_id))

    async def _resume_or_fail_parked(self, alias: str) -> None:
        try:
            while (
                (reconciler := self._table.by_alias.get(alias))
                and (peer := reconciler.peer)
                and peer.core.has_parked
            ):
                try:
                    link = await self._table.link_for_use(alias)
                except MeshError as error:
                    peer.core.fail_parked(error)
                    self._table.note_unused(reconciler)
                else:
                    await link.run_registering(link.peer.core.resume)
        finally:
            self._resuming.discard(alias)

    async def _link_or_fail_receives(self, alias: str) -> None:
        """A peer that has never had a link may yet start, so its receives wait without a limit."""
        engine, table = self._context.engine, self._table
        try:
            try:
                await table.link_for_use(alias)
            except ConnectTimeout as error:
                if alias in table.ever_linked:
                    raise
                _log.warning("still waiting for a message, but there is %s", error)
                while engine.has_receives(alias) and alias not in table.ever_linked:
                    with contextlib.suppress(ConnectTimeout):
                        await table.link_for_use(alias)
        except MeshError as error:
            engine.fail_receives(alias, error)
        finally:
            self._receiving.discard(alias)

    async def _link_or_end_retentions(self, alias: str, run: str) -> None:
        """Retentions outlast a link only if the same run comes back on a new link."""
        try:
            if (await self._table.link_for_use(alias)).peer.run_id == run:
                return
        except MeshError as error:
            _log.info("releasing the regions that %r had retained: %s", alias, error)
        if self._context.retentions.run_of(alias) == run:
            self._context.retentions.set(alias, run, ())
