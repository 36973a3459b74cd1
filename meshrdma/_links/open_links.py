"""Tracks every link through which a peer might touch this agent's memory, and revokes access."""

import asyncio
from collections.abc import Awaitable, Container

from meshrdma._base.event_loop import poll
from meshrdma._errors import PeerUnavailable
from meshrdma._links.context import Context
from meshrdma._links.link import Link
from meshrdma._links.reconciler import Reconciler


class OpenLinks:
    """The links that have started and are not yet quiesced. Only the event loop thread may use it.

    A closed link stays here for as long as a same-host peer may be finishing a copy, or has GPU
    memory of ours mapped.
    """

    def __init__(self, context: Context) -> None:
        self.by_id: dict[int, tuple[Reconciler, Link]] = {}
        self._context = context

    def all(self) -> list[Link]:
        return [link for _, link in self.by_id.values()]

    async def remove_when_quiesced(self, link: Link) -> None:
        await poll(lambda: _has_let_go(link))
        del self.by_id[link.core.id]

    async def until_quiesced(self, aliases: Container[str] | None = None) -> None:
        """Wait until the closed links to `aliases`, or to all peers, no longer touch our memory."""
        links = [link for link in self.all() if aliases is None or link.peer.alias in aliases]
        await self._within_timeout(links, [link.until_quiesced() for link in links])

    def revoke(self, regions: list[int], expires: float | None) -> Awaitable[None]:
        """Ask every peer now to release these regions, and return the wait for all of them."""
        links = [link for link in self.all() if link.has_shared_any(regions)]
        return self._within_timeout(links, [link.revoke(regions, expires) for link in links])

    async def _within_timeout(self, links: list[Link], waits: list[Awaitable[None]]) -> None:
        if not waits:
            return
        try:
            async with asyncio.timeout(2 * self._context.settings.timeout):
                await asyncio.gather(*waits)
        except TimeoutError:
            stuck = [it.peer.alias for it in links if it.core.failure and not _has_let_go(it)]
            raise PeerUnavailable(
                f"peer {', '.join(map(repr, stuck))} is frozen in the middle of a copy to or from "
                "this process, or with its GPU memory mapped. The memory stays held; try again "
                "once it has resumed or been killed"
            ) from None


def _has_let_go(link: Link) -> bool:
    return link.core.is_quiesced() and link.exports.have_ended()
