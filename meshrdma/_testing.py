"""The one interface through which tests inject faults into an agent and look inside it.

It is internal, and no other module imports it. Any thread of the agent's process may call it.
"""

import os
import time
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec import structs

from ctrlplane._schema.models import AgentRecord
from meshrdma import _core
from meshrdma._api.agent import PeerAgent
from meshrdma._control.member import Member
from meshrdma._errors import MeshError
from meshrdma._links.link import Link
from meshrdma._links.reconciler import Reconciler
from meshrdma._wireup.auth import Identity
from meshrdma._wireup.cards import Signer
from meshrdma._wireup.channel import SetupSocket
from meshrdma._wireup.contacts import Contacts


class LinkState(NamedTuple):
    id: int
    lanes: int
    is_draining: bool
    has_failed: bool
    open_requests: int  # These are lookups and drains that the peer has not answered.


class PeerState(NamedTuple):
    link: LinkState | None
    is_listed: bool  # The control plane has a record of it.
    is_wanted: bool  # An agent or the topology has declared a connection.
    handles: int  # These are our handles on its regions.
    retained: int  # These are the regions that we ask it to keep.


class RegionState(NamedTuple):
    id: int
    name: str
    address: int
    nbytes: int
    is_ending: bool  # It is withdrawn, but a peer or a transfer still uses it.


class Hooks:
    def __init__(self, agent: PeerAgent) -> None:
        self._runtime = agent._runtime

    # These methods inject faults.

    def replace_link(self, peer: str) -> None:
        """Begin to replace the link, as a better path or another `qp_num` would.

        Transfers that are submitted after this returns wait for the new link.
        """
        link = self._link(peer)
        self._runtime.event_loop.run(lambda: link.renew("a test asked for another"))
        link.core.drain()

    def break_link(self, peer: str) -> None:
        """Close the link at once, as a fault in the network would."""
        link = self._link(peer)
        self._runtime.event_loop.run(lambda: link.close("a test broke it", ""))

    def forge_handle(self, peer: str, region: int) -> _core.RemoteRegion:
        """Return a handle, for tcp, that claims far more bytes and rights than the region has."""
        link, access = self._link(peer), _core.READ | _core.WRITE
        dense = types.SimpleNamespace(shape=None, strides=None)

        def forge() -> _core.RemoteRegion:
            handle = link.peer.core.adopt(region, "forged", 0, 2**40, access, False, dense)  # type: ignore[arg-type]
            link.core.unpack_rkey(handle, b"")
            return handle

        return self._runtime.event_loop.run(forge)

    def fail_receives(self, error: MeshError) -> None:
        self._runtime.engine.fail_receives(None, error)

    def post_to_event_loop(self, function: Callable[[], object]) -> None:
        self._runtime.event_loop.post(function)

    def post_to_callback_thread(self, function: Callable[[], object]) -> None:
        self._runtime.callbacks.postpone(function)

    def replace_lookups(self, lookup: Callable[[str], AgentRecord | None]) -> None:
        """Answer the agent's lookups of a peer's record in place of the control plane."""
        vars(self._runtime.presence)["fetch_record"] = lookup

    def switch_replica(self) -> None:
        """Send later requests to the next replica of the control plane."""
        pool = self._runtime.presence.client._pool
        pool.move_on(pool.endpoint)

    def close_watch_for_good(self) -> None:
        """End the watch, and keep the next one from opening. The calling thread keeps a lock."""
        presence = self._runtime.presence
        assert isinstance(presence, Member)
        presence._watcher._lock.acquire()
        presence._watcher.close_watch()

    def fail_once(self, thread: str, fail: Callable[[], object]) -> None:
        """Call `fail` in place of the next step of the publisher, watcher or event loop."""
        runtime = self._runtime
        assert isinstance(runtime.presence, Member)
        owner, name = {
            "publisher": (runtime.presence.membership, "update"),
            "watcher": (runtime.commands, "observe"),
            "event loop": (runtime.event_loop.loop._epoll, "select"),
        }[thread]

        def step(*arguments: object) -> None:
            delattr(owner, name)
            fail()

        setattr(owner, name, step)

    def contact_at(self, address: str) -> str:
        """Return a contact that names the agent's run at that address, with a key of its own."""
        card = self._runtime.contacts.signer.card
        signer = Signer(card.alias, card.run, structs.replace(card.contact, address=address))
        return Contacts(
            self._runtime.settings, self.identity().link_key, signer, is_exposed=False
        ).own

    # These methods only look.

    def port(self) -> int:
        return self._runtime.presence.record.contact.port

    def is_retained_by(self, peer: str) -> bool:
        return bool(self._runtime.retentions.run_of(peer))

    def record(self) -> AgentRecord:
        """Return what this agent tells the control plane, including its secret."""
        return self._runtime.presence.record

    def identity(self) -> Identity:
        return self._runtime.link_manager._context.identity

    def secrets(self) -> dict[str, str | bytes]:
        """Return the secrets that this run has made up, by name."""
        presence, signer = self._runtime.presence, self._runtime.contacts.signer
        found: dict[str, str | bytes] = {
            "record's secret": self.identity().secret,
            "contact's secret": signer.card.contact.secret,
            "contact's private key": signer._seed,
        }
        if isinstance(presence, Member):
            found["owner secret"] = presence.membership._owner
        return found

    def rejoins(self) -> int:
        assert isinstance(self._runtime.presence, Member)
        return self._runtime.presence.rejoins

    def peers(self) -> dict[str, PeerState]:
        """Return every alias for which the agent keeps any state."""
        reconcilers = self._runtime.link_manager.reconcilers.copy()
        return {alias: _state_of(each) for alias, each in reconcilers.items()}

    def running_commands(self) -> int:
        return self._runtime.commands.count

    def regions(self) -> list[RegionState]:
        """Return every registration that holds memory, with or without a name."""
        return [
            RegionState(
                it.id, it.handle.name, it.span.address, it.span.nbytes, it.handle._is_withdrawn
            )
            for it in self._runtime.registry.entries()
        ]

    def region(self, name: str) -> RegionState:
        (found,) = (it for it in self.regions() if it.name == name and not it.is_ending)
        return found

    def leases(self) -> int:
        """Return how many leases the agent remembers."""
        return self._runtime.engine.lease_count()

    def arena_bytes(self) -> int:
        """Return how much memory the file behind `agent.empty` occupies."""
        return os.fstat(self._runtime.arena.fileno()).st_blocks * 512

    def slow_down_pinning(self, peer: str, seconds: float) -> None:
        """Make each region that the peer looks up on its current link take this long to pin."""
        link = self._link(peer)
        pack = link._pack

        def pack_slowly(*arguments: Any) -> Any:
            time.sleep(seconds)
            return pack(*arguments)

        link._pack = pack_slowly  # type: ignore[method-assign,assignment]

    def _link(self, peer: str) -> Link:
        link = self._runtime.link_manager.reconcilers[peer].link
        if link is None:
            raise LookupError(f"there is no link to {peer!r}")
        return link


def record_tls_keys() -> list[bytes]:
    """Return a list that gets the key of each link's socket on which this process begins TLS."""
    keys, begin = [], SetupSocket.begin_tls

    def record(channel: SetupSocket, key: bytes, *, is_client: bool) -> _core.TlsSession:
        keys.append(key)
        return begin(channel, key, is_client=is_client)

    SetupSocket.begin_tls = record  # type: ignore[method-assign, assignment]
    return keys


def _state_of(reconciler: Reconciler) -> PeerState:
    link, peer = reconciler.link, reconciler.peer
    return PeerState(
        link=None if link is None else _link_state_of(link),
        is_listed=reconciler.record is not None,
        is_wanted=bool(reconciler.spec),
        handles=len(peer.handles) if peer else 0,
        retained=len(peer.retentions or ()) if peer else 0,
    )


def _link_state_of(link: Link) -> LinkState:
    has_failed = link.core.failure is not None
    return LinkState(
        link.core.id, link.choice.lanes.width, link.is_draining, has_failed, link.open_requests
    )
