"""Opens an agent's port, and chooses the address that peers are to dial."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from ctrlplane._schema.addresses import without_zone
from meshrdma._base import network
from meshrdma._base.settings import Settings
from meshrdma._wireup.listener import Listener


class Listening(NamedTuple):
    listener: Listener
    address: str  # This and `port` are what peers dial.
    other_addresses: list[str]
    port: int
    interface: str  # the network interface that tcp uses

    @property
    def is_exposed(self) -> bool:
        return not all(map(network.is_loopback, (self.listener.address, self.address)))


def listen(
    settings: Settings, own_address: Callable[[], str], undo: contextlib.ExitStack
) -> Listening:
    """`own_address` returns the address from which this host reaches its control plane."""
    advertise = settings.advertise
    address, port = network.split_address(advertise) if advertise else (None, None)
    if address is not None and network.is_wildcard(address):
        address = None  # Only the port was chosen.
    listener = Listener(
        settings.host or _default_host(settings, address, own_address), settings.port
    )
    undo.callback(listener.close)
    own = [listener.address]
    if network.is_wildcard(listener.address):
        ipv4_only, own = ":" not in listener.address, [own_address()]
        if network.is_loopback(own[0]) or (ipv4_only and ":" in own[0]):
            own = network.outward_addresses(ipv4_only=ipv4_only)
    interface = network.interface_with(own[0]) or own[0]
    first, *others = map(without_zone, [address] if address else own)
    return Listening(listener, first, others, port or listener.port, interface)


def _default_host(
    settings: Settings, advertised: str | None, own_address: Callable[[], str]
) -> str:
    if advertised is not None and network.interface_with(advertised) is not None:
        return advertised
    if not network.is_loopback(own := own_address()):
        return own
    # The control plane is on this host or behind a tunnel, which does not tell where the peers are.
    # Without a token the agent starts on loopback, and _links/exposure.py may take it further.
    stays = network.is_loopback(advertised) if advertised else settings.token is None
    return own if stays else network.wildcard()
