"""Sets up the shared-memory transport, which users know as "local".

The two ends swap file descriptors over a Unix control socket, which proves that they share a kernel
and a user (`_wireup/same_host.py`). Where process_vm_readv is forbidden, nothing is done to allow
it: a shared ring carries those bytes instead.
"""

import os

from msgspec import Struct

from meshrdma._base import network
from meshrdma._base.shortage import shortage_behind
from meshrdma._transports import _shm
from meshrdma._transports.base import Transport, TransportContext
from meshrdma._wireup.descriptor_exchange import exchange_descriptors
from meshrdma._wireup.negotiation import BuiltLink, Setup


class _Params(Struct):
    boot: str  # the kernel's boot id, which identifies the host
    # This is the network namespace, since an abstract Unix socket is visible in only one.
    network: int
    user: int


class ShmTransport(Transport):
    def __init__(self, context: TransportContext) -> None:
        self._arena = context.arena
        self._liveness: _shm.LivenessFutex | None = None
        self._why_not: str | None = None
        try:
            self._params = _Params(*network.boot_and_namespace(), os.geteuid())
        except OSError as error:
            if shortage_behind(error):
                raise  # It may pass, and the agent would lack this transport for good.
            self._why_not = f"/proc does not say which host this is ({error})"

    def why_not(self) -> str | None:
        return self._why_not

    def params(self) -> _Params:
        return self._params

    async def establish(self, setup: Setup) -> BuiltLink:
        mine, theirs = setup.params("local", _Params)
        if mine.boot != theirs.boot:
            raise setup.decline("the two are on different hosts")
        if mine.network != theirs.network:
            raise setup.decline("the two are in different network namespaces")
        if mine.user != theirs.user:
            raise setup.decline("the two run as different users")
        if not setup.handshake.channel.is_same_host:
            raise setup.decline("the two cannot reach each other over a Unix socket")

        self._liveness = self._liveness or _shm.LivenessFutex()
        shared = self._liveness.fileno(), self._arena.fileno()
        link = _shm.open_link(setup.peer)
        try:
            probe_error = await exchange_descriptors(
                setup,
                lambda fd, message: _shm.send_descriptors(link, fd, message, *shared),
                lambda fd: _shm.join_link(link, fd),
            )
        except BaseException:
            link.close("its set-up failed", "")
            raise
        note = None
        if probe_error:
            note = (
                f"process_vm_readv does not work on the peer ({os.strerror(probe_error)}), "
                "so its threads copy through a shared ring"
            )
        rails = [(setup.mine.interface, setup.theirs.interface)]
        return BuiltLink(link, rails, 1, note, is_same_host=True)

    def close(self) -> None:
        if self._liveness is not None:
            self._liveness.end()
