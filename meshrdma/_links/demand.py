"""Waiting for a link on a caller's behalf, and deciding when that has become pointless."""

import asyncio
import logging
import time
from collections.abc import Callable

from ctrlplane._models import Wish
from meshrdma._errors import ConnectTimeout, ControlPlaneError, MeshError, PeerUnavailable
from meshrdma._links.context import Context
from meshrdma._links.link import Link
from meshrdma._links.messages import PeerGone
from meshrdma._links.peer import Peer

_log = logging.getLogger("meshrdma")


async def link_for_use(context: Context, peer: Peer) -> Link:
    """A link for a transfer or a lookup. This declares the connection if nobody has.

    A peer that was never linked may still start, so it gets the whole timeout. One that was linked
    and is gone fails at once.
    """
    if link := peer.healthy_link:
        return link
    # Asked beside the dial and not before it, so that a frozen control plane delays nothing.
    refreshed = context.reactor.spawn(refresh(context, peer))
    refreshed.add_done_callback(lambda _: peer.announce())

    def give_up() -> MeshError | None:
        if peer.has_lasting_error:
            return peer.error
        if peer.refused_run is not None:
            if peer.record is None or peer.record.run == peer.refused_run:
                return _disconnected(peer) if refreshed.done() else None
            peer.refused_run = None
        if peer.own_wish is None:
            peer.wish_for(Wish(), implied=True)
        if not (peer.has_linked or peer.was_known) or not refreshed.done() or peer.is_attempting:
            return None
        if peer.record is None:
            return PeerUnavailable(f"peer {peer.alias!r} has left the mesh")
        return peer.error if peer.has_linked and isinstance(peer.error, PeerGone) else None

    try:
        peer.hurry()
        while True:
            try:
                return await _await_link(context, peer, context.settings.timeout, give_up)
            except ConnectTimeout:
                # A link that is being replaced first finishes its transfers, however long they are.
                busy_at = peer.run.busy_at if peer.run else 0.0
                if not busy_at or time.monotonic() - busy_at > context.settings.timeout:
                    raise
    finally:
        refreshed.cancel()


async def link_as_declared(context: Context, peer: Peer, timeout: float | None) -> Link:
    """A link for `Connection.wait`, which sits out a peer's absence or restart."""

    def give_up() -> MeshError | None:
        if peer.refused_run is not None and peer.wish is None:
            return _disconnected(peer)
        return peer.error if peer.has_lasting_error else None

    return await _await_link(context, peer, timeout, give_up)


async def refresh(context: Context, peer: Peer) -> None:
    """Ask for the peer's record: the watch may not cover it, or may be a moment behind.

    Callers that queue behind one request share the next.
    """
    stale = peer.refreshes_begun
    async with peer.refreshing:
        if peer.refreshes_ended <= stale:
            peer.refreshes_begun += 1
            await _fetch_record(context, peer)
            peer.refreshes_ended = peer.refreshes_begun


async def _fetch_record(context: Context, peer: Peer) -> None:
    before = peer.record
    try:
        record = await context.reactor.offload(lambda: context.presence.lookup(peer.alias))
    except MeshError as error:
        _log.debug("going by the last known record of %r: %s", peer.alias, error)
        return
    if record is not None or peer.record is before:
        peer.observe(record, peer.their_wish)


async def _await_link(
    context: Context,
    peer: Peer,
    timeout: float | None,
    give_up: Callable[[], MeshError | None],
) -> Link:
    try:
        async with asyncio.timeout(timeout):
            while (link := peer.healthy_link) is None:
                if (error := give_up()) is not None:
                    raise type(error)(str(error))
                await peer.changed.wait()
            return link
    except TimeoutError:
        raise _timed_out(context, peer, timeout) from None


def _disconnected(peer: Peer) -> PeerUnavailable:
    return PeerUnavailable(
        f"peer {peer.alias!r} was disconnected; call connect_to to allow it again"
    )


def _timed_out(context: Context, peer: Peer, timeout: float | None) -> MeshError:
    waited = f"no link to peer {peer.alias!r} after {timeout:g} s"
    if peer.record is not None:
        return ConnectTimeout(f"{waited}; {peer.error or 'it does not answer, and may be frozen'}")
    if context.presence.trouble:
        return ControlPlaneError(f"{waited}, for want of its address: {context.presence.trouble}")
    return ConnectTimeout(
        f"{waited}: no agent in scope {context.settings.scope!r} has that alias; "
        "check the spelling against `ctrlplane agents`, and that it uses the same control plane "
        "and scope"
    )
