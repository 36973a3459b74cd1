"""Assembles the parts behind a PeerAgent in order, and tears them down again."""

import contextlib
import functools
import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from ctrlplane import Client
from ctrlplane._schema.models import AgentRecord, Contact, Host, Nic, WatchBatch
from ctrlplane._schema.tokens import link_key
from meshrdma import _core
from meshrdma._base import network
from meshrdma._base.event_loop import EventLoop
from meshrdma._base.settings import Settings
from meshrdma._base.shortage import naming_shortages
from meshrdma._base.threads import own_work, role
from meshrdma._control.errors import as_mesh_errors
from meshrdma._control.presence import Presence
from meshrdma._errors import ControlPlaneError, DeliveryError, MeshError, PeerUnavailable
from meshrdma._fleet.commands import Commands
from meshrdma._fleet.lifecycle import Lifecycle
from meshrdma._fleet.reporter import Reporter, capabilities
from meshrdma._futures.callbacks import Callbacks, run_callback
from meshrdma._futures.completions import Completions
from meshrdma._links.context import Context
from meshrdma._links.manager import LinkManager
from meshrdma._links.retention import Retentions
from meshrdma._links.stats import TransferStats
from meshrdma._memory.arena import Arena
from meshrdma._memory.registry import Registry
from meshrdma._messaging.messenger import Messenger
from meshrdma._runtime import at_exit, delivery, descriptors
from meshrdma._runtime.listening import listen
from meshrdma._transports.base import TransportContext
from meshrdma._transports.selection import Transports
from meshrdma._wireup.auth import Identity
from meshrdma._wireup.cards import Signer
from meshrdma._wireup.contacts import SECRET_BYTES, Contacts

T = TypeVar("T")

_log = logging.getLogger("meshrdma")


class Runtime:
    """Owns all the parts of one agent. The public classes reach those parts through it."""

    def __init__(self, settings: Settings, presence: Presence, alias: str, replace: bool) -> None:
        self.settings, self.presence = settings, presence
        self.local_handles: dict[str, _core.LocalRegion] = {}
        self.remote_handles: dict[str, dict[str, _core.RemoteRegion]] = {}
        self.on_shutdown: list[Callable[[], object]] = []
        self._ended_by: MeshError | None = None
        self._ending = threading.RLock()
        self._is_shut_down = self._skips_flush = False
        with naming_shortages(), contextlib.ExitStack() as undo:
            self._assemble(alias, replace, undo)
            undo.pop_all()
        at_exit.add(self)

    def check(self) -> None:
        """Raise unless this process may use the agent."""
        if self._ended_by is not None or self.engine.is_inherited:
            self.check_not_inherited()
            assert self._ended_by is not None
            raise type(self._ended_by)(str(self._ended_by))

    def check_not_inherited(self) -> None:
        if self.engine.is_inherited:
            raise MeshError(
                "this agent belongs to the process that this one was forked from; "
                "start a new agent here"
            )

    @contextlib.contextmanager
    def control_client(self) -> Iterator[Client]:
        """Yield the control plane's client, for a request on the caller's own thread."""
        self.check()
        try:
            with as_mesh_errors():
                yield self.presence.client
        except ControlPlaneError:
            self.check()  # A shutdown ends the request by closing the client.
            raise

    def nics(self) -> list[Nic]:
        nics = self.transports.nics()
        if not any(nic.health == "AVAILABLE" for nic in nics):
            nics.append(network.describe_interface(self._interface))
        return nics

    def read_locked(self, function: Callable[[], T]) -> T:
        """Call a function that takes reentrant locks and only reads. This works after a shutdown.

        The program's threads may hold none of the agent's locks, so the event loop makes the call.
        """
        if role.may_wait:
            # Once the event loop has stopped, this thread may take the locks itself.
            with contextlib.suppress(MeshError):
                return self.event_loop.run(function)
        return function()

    def call_or_postpone(self, call: Callable[..., object], *arguments: object) -> None:
        """Make a blocking call that has no result, or postpone it if this thread may not wait."""
        if role.may_wait:
            call(*arguments)
        else:
            self.callbacks.postpone(functools.partial(call, *arguments))

    def shutdown(self, *, flush: bool) -> None:
        if self.engine.is_inherited:
            return  # This is a forked child, which must not end its parent's agent.
        self._skips_flush |= not flush
        if role.is_own:
            self.callbacks.postpone(lambda: self.shutdown(flush=flush))
            return
        is_flushed = False
        try:
            self.flush()
            is_flushed = flush
        finally:
            try:
                self.close()
            except DeliveryError as error:
                if is_flushed:
                    raise
                _log.warning("%s", error)

    def flush(self) -> None:
        """Accept no more work, and finish the writes and active messages that are under way."""
        if self.engine.is_inherited:
            return
        if not self._is_shut_down:
            self.commands.close()
        self._ended_by = MeshError("the agent has been shut down")
        self.engine.begin_closing()
        delivery.flush(
            self.engine, self.link_manager, self.settings.timeout, lambda: self._skips_flush
        )

    def close(self) -> None:
        """Tear the agent down.

        Raises if a delivery has failed unseen, or if a frozen peer may still touch our memory.
        """
        if self.engine.is_inherited:
            return
        self._skips_flush = True
        self.flush()
        with self._ending, own_work(may_wait=True):
            if self._is_shut_down:
                return
            self._is_shut_down = True
            at_exit.running.discard(self)
            frozen_peer = self._tear_down()
        lost = delivery.report_losses(self.engine, self.alias)
        self.lifecycle.end()
        self.callbacks.finish()
        while self.on_shutdown:
            run_callback(self.on_shutdown.pop(0))
        if frozen_peer is not None and lost is not None:
            frozen_peer.add_note(str(lost))
        if (error := frozen_peer or lost) is not None:
            raise error

    def _tear_down(self) -> PeerUnavailable | None:
        """Stop every part. Returns an error if a frozen peer may still touch our memory."""
        assert self._ended_by is not None
        frozen_peer = None
        try:
            self.event_loop.call(self.link_manager.close(self._ended_by, "it has shut down"))
        except PeerUnavailable as error:
            frozen_peer = error
        with own_work():
            self.presence.leave()
        self.engine.stop()
        self.event_loop.call(self._drain_events())
        self.event_loop.stop()
        self.presence.close()
        # These events complete the futures that stopping the event loop has failed.
        while self.engine.next_event():
            pass
        self.engine.close_events()
        self.registry.close(peers_are_quiesced=frozen_peer is None)
        self.transports.close()
        self.arena.close()
        return frozen_peer

    def _assemble(self, alias: str, replace: bool, undo: contextlib.ExitStack) -> None:
        settings = self.settings
        key = link_key(settings.token, settings.scope)  # This is slow, so it precedes the lease.
        deadline = time.monotonic() + settings.timeout
        listening = listen(settings, lambda: self.presence.own_address(deadline), undo)
        listener, address, others, port, self._interface = listening

        # The devices must be closed after the event loop that watches them has stopped.
        devices = undo.enter_context(contextlib.ExitStack())
        self.event_loop = EventLoop()
        undo.callback(self.event_loop.stop)
        self.arena = Arena(self.event_loop)
        devices.callback(self.arena.close)
        self.callbacks = Callbacks(self.event_loop)
        self.transports = Transports(
            TransportContext(
                settings, self._interface, self.event_loop, self.arena, self._on_nics_changed
            )
        )
        devices.callback(self.transports.close)
        self.engine = _core.Engine(
            settings.progress_threads,
            settings.polls_busily,
            settings.timeout,
            settings.unread_bytes,
            self.local_handles,
            self.remote_handles,
            Completions(self.callbacks),
        )
        undo.callback(self.engine.close_events)
        undo.callback(self.engine.stop)
        self.registry = Registry(
            self.engine,
            self.local_handles,
            self.presence,
            self.event_loop,
            lambda *arguments: self.link_manager.revoke(*arguments),  # It is made below.
            settings.timeout,
            may_pin=self.transports.has_nics(),
        )

        contact = Contact(address, port, secrets.token_hex(32), network.loopback_id(), others)
        host, run = Host(address, socket.gethostname()), self.presence.run
        nics, usable = self.nics(), self.transports.usable()
        if "local" in usable:
            listener.listen_on_same_host(run)
        # A contact is not confidential, so it has a secret of its own and not the record's.
        place, signer = Contact(address, port, secrets.token_hex(SECRET_BYTES)), None
        if not (alias or self.presence.has_control_plane):
            signer = Signer("", run, place)
            alias = signer.card.alias
        record = AgentRecord(
            alias, run, settings.labels, host, nics, usable, contact, capabilities()
        )
        self.transfer_stats, self.retentions = TransferStats(), Retentions()
        self.alias = self.presence.join(record, replace=replace, deadline=deadline)
        undo.callback(self.presence.leave)
        signer = signer or Signer(self.alias, run, place)
        self.contacts = Contacts(settings, key, signer, listening.is_exposed)
        context = Context(
            settings=settings,
            identity=Identity(
                settings.scope,
                self.alias,
                run,
                contact.secret,
                key,
                self.contacts,
                settings.encrypt,
                contact.loopback,
            ),
            interface=self._interface,
            engine=self.engine,
            remote_handles=self.remote_handles,
            event_loop=self.event_loop,
            listener=listener,
            presence=self.presence,
            registry=self.registry,
            transfer_stats=self.transfer_stats,
            retentions=self.retentions,
            transports=self.transports,
        )
        self.link_manager = LinkManager(context, self.callbacks)
        self.messenger = Messenger(context, self.link_manager)
        self.commands = Commands(self.presence, self.event_loop)
        self.lifecycle = Lifecycle(
            self.commands,
            self.event_loop,
            finish_transfers=lambda: self.event_loop.call(self.link_manager.finish_transfers()),
            on_change=self.presence.report_soon,
        )
        self.reporter = Reporter(context, self.link_manager, self.commands, self.lifecycle)
        undo.pop_all()  # From here on peers can link, so only a whole shutdown undoes the start.
        undo.callback(self.close)
        self.event_loop.post(self.link_manager.start)
        descriptors.grow_table()
        self.presence.start(
            self.event_loop,
            on_views=self._on_views,
            on_evicted=lambda error: self.event_loop.post(self._evict, error),
            make_report=self.reporter.report,
        )

    def _on_views(self, batch: WatchBatch) -> None:
        self.event_loop.post(self.link_manager.observe, batch)
        if batch.directives is not None:
            self.commands.observe(batch.directives.tasks)
            self.lifecycle.obey(batch.directives.order)

    def _on_nics_changed(self) -> None:
        if self in at_exit.running:
            self.presence.publish_record(nics=self.nics(), transports=self.transports.usable())
            self.link_manager.note_nics_changed()

    def _evict(self, error: MeshError) -> None:
        _log.error("%s; this agent no longer serves or makes transfers", error)
        self._ended_by = self._ended_by or error
        self.commands.observe([])
        self.lifecycle.end()
        self.event_loop.spawn(self.link_manager.close(error, "another agent has taken its alias"))

    async def _drain_events(self) -> None:
        while self.link_manager.events.dispatch():
            pass
