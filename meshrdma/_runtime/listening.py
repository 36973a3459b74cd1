"""Opens an agent's port, and chooses the address that peers are to dial."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from meshrdma._base import network
from meshrdma._base.settings import Settings
from meshrdma._wireup.listener import Listener


class Listening(NamedTuple):
    listener: Listener
    address: str  # This and `port` are what peers dial.
    port: int
    interface: str  # the network interface that tcp uses

    @property
    def is_exposed(self) -> bool:
        return not all(map(network.is_loopback, (self.listener.address, self.address)))


def listen(
    settings: Settings, own_address: Callable[[], str], undo: contextlib.ExitStack
) -> Listening:
    host, advertise = settings.host, settings.advertise
    address, port = network.split_address(advertise) if advertise else (None, None)
    if host is None:
        is_ours = address is not None and network.interface_with(address) is not None
        host = address if address and is_ours else own_address()
    listener = Listener(host, settings.port)
    undo.callback(listener.close)
    own = own_address() if network.is_wildcard(listener.address) else listener.address
    interface = network.interface_with(own) or own
    return Listening(listener, address or own, port or listener.port, interface)
