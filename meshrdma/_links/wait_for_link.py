"""Waits for a link on a caller's behalf, and decides when waiting has become pointless."""

import asyncio
import logging
import time
from collections.abc import Callable

from ctrlplane._schema.models import ConnectionSpec
from meshrdma._errors import ConnectTimeout, ControlPlaneError, MeshError, PeerUnavailable
from meshrdma._links import absence
from meshrdma._links.link import Link
from meshrdma._links.reconciler import Reconciler
from meshrdma._wireup.protocol import PeerGone

_log = logging.getLogger("meshrdma")

_FETCH_TRIES = 3
_BUSY_SECONDS = 4.0  # An end that is busy says so at least twice in this time.


async def link_for_use(reconciler: Reconciler) -> Link:
    """Return a link for a transfer or a lookup, and declare the connection if nobody has.

    A peer that has never had a link may still start, so it gets the whole timeout. If a peer has
    had a link or is known by its contact, and is gone, this fails at once.
    """
    if link := reconciler.healthy_link:
        return link
    context = reconciler.context
    contact_loss = _use_contact(reconciler)
    # The record is fetched during the dial and not before, so a frozen control plane delays
    # nothing.
    refreshed = context.event_loop.spawn(refresh(reconciler))
    refreshed.add_done_callback(lambda _: reconciler.wake_waiters())

    def give_up() -> MeshError | None:
        if (loss := contact_loss()) is not None:
            return loss
        if reconciler.has_lasting_error:
            return reconciler.error
        if reconciler.is_refused:
            return _disconnected(reconciler) if refreshed.done() else None
        if reconciler.own_spec is None:
            reconciler.declare(ConnectionSpec(), implied=True)
        had_link = reconciler.has_linked or reconciler.was_known
        if not had_link or not refreshed.done() or reconciler.is_attempting:
            return None
        if reconciler.record is None:
            return PeerUnavailable(
                f"peer {reconciler.alias!r} has left the mesh, or cannot reach the control plane"
            )
        is_gone = reconciler.has_linked and isinstance(reconciler.error, PeerGone)
        return reconciler.error if is_gone else None

    try:
        reconciler.retry_now()
        while True:
            try:
                return await _await_link(reconciler, context.settings.timeout, give_up)
            except ConnectTimeout:
                # A link that is being replaced first finishes its transfers, however long they are.
                if not _was_busy_within(reconciler, context.settings.timeout):
                    raise
    finally:
        refreshed.cancel()


async def link_as_declared(reconciler: Reconciler, timeout: float | None) -> Link:
    """Return a link for `Connection.wait`, which waits through a peer's absence or restart.

    A contact names one run, so there is no such wait for a peer that is known by its contact.
    """
    contact_loss = _use_contact(reconciler)

    def give_up() -> MeshError | None:
        if reconciler.is_refused or (reconciler.disconnected_run and reconciler.spec is None):
            return _disconnected(reconciler)
        return contact_loss() or (reconciler.error if reconciler.has_lasting_error else None)

    return await _await_link(reconciler, timeout, give_up)


def _was_busy_within(reconciler: Reconciler, seconds: float) -> bool:
    busy_at = reconciler.peer.busy_at if reconciler.peer else 0.0
    return bool(busy_at) and time.monotonic() - busy_at <= seconds


def _use_contact(reconciler: Reconciler) -> Callable[[], MeshError | None]:
    """Dial the alias's contact, if any. The result tells whether the agent has given up since."""
    reconciler.use_contact()
    first = reconciler.contact
    losses = first.losses if first else 0

    def loss() -> MeshError | None:
        contact = first or reconciler.contact
        return contact.loss if contact is not None and contact.losses > losses else None

    return loss


async def refresh(reconciler: Reconciler) -> None:
    """Fetch the peer's record, since the watch may not cover it or may be a moment behind.

    All the callers that queue behind one request share the next request.
    """
    if reconciler.contact is not None or not reconciler.context.presence.has_control_plane:
        return
    stale = reconciler.refreshes_begun
    async with reconciler.refreshing:
        if reconciler.refreshes_ended <= stale:
            reconciler.refreshes_begun += 1
            await _fetch_record(reconciler)
            reconciler.refreshes_ended = reconciler.refreshes_begun


async def _fetch_record(reconciler: Reconciler) -> None:
    context = reconciler.context
    for _ in range(_FETCH_TRIES):
        before = reconciler.record
        try:
            record = await context.event_loop.offload(
                lambda: context.presence.fetch_record(reconciler.alias)
            )
        except MeshError as error:
            _log.debug("going by the last known record of %r: %s", reconciler.alias, error)
            return
        if record is None and reconciler.record is not before:
            return
        # If the watch has named another run meanwhile, either answer may be the later one.
        if (
            record is None
            or reconciler.record is before
            or not reconciler.lists_other_run(record.run)
        ):
            reconciler.observe(record, reconciler.their_spec)
            return


async def _await_link(
    reconciler: Reconciler,
    timeout: float | None,
    give_up: Callable[[], MeshError | None],
) -> Link:
    try:
        async with asyncio.timeout(timeout) as limit:
            with absence.calling_ahead(limit.when(), lambda: absence.explain(reconciler)):
                while (link := reconciler.healthy_link) is None:
                    if (error := give_up()) is not None:
                        raise type(error)(str(error))
                    await reconciler.changed.wait()
                return link
    except TimeoutError:
        raise _timed_out(reconciler, timeout) from None


def _disconnected(reconciler: Reconciler) -> PeerUnavailable:
    return PeerUnavailable(
        f"peer {reconciler.alias!r} was disconnected; call connect_to to allow it again"
    )


def _timed_out(reconciler: Reconciler, timeout: float | None) -> MeshError:
    context = reconciler.context
    waited = f"no link to peer {reconciler.alias!r} after {timeout:g} s"
    if reconciler.record is not None:
        if _was_busy_within(reconciler, min(context.settings.timeout, _BUSY_SECONDS)):
            return ConnectTimeout(
                f"{waited}; one end is still pinning memory or finishing transfers"
            )
        return ConnectTimeout(
            f"{waited}; {reconciler.error or 'it does not answer, and may be frozen'}"
        )
    if not context.presence.has_control_plane:
        return ConnectTimeout(
            f"{waited}: no peer with that alias has dialled this agent, and connect_to has been "
            f"given no contact of one{absence.nearest_aliases(reconciler)}"
        )
    if context.presence.trouble:
        return ControlPlaneError(f"{waited}, for want of its address: {context.presence.trouble}")
    hint = absence.nearest_aliases(reconciler) or (
        "; check the spelling against `ctrlplane agents`, and that it uses the same control plane "
        "and scope"
    )
    return ConnectTimeout(
        f"{waited}: no agent in scope {context.settings.scope!r} has that alias{hint}"
    )
