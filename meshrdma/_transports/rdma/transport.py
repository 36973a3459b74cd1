"""Sets up the rdma transport, with queue pairs on every rail that a probe shows to work."""

import contextlib
import logging
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Struct

from ctrlplane._schema.limits import MAX_QP_NUM
from ctrlplane._schema.models import Nic
from meshrdma import _core
from meshrdma._base.shortage import naming_shortages
from meshrdma._errors import TransportUnavailable
from meshrdma._transports.base import Transport, TransportContext
from meshrdma._transports.rdma import affinity, devices, gids, sizing, tuning
from meshrdma._transports.rdma import rails as rdma_rails
from meshrdma._transports.rdma.gpus import Gpus
from meshrdma._transports.rdma.probing import Prober, RailProbe
from meshrdma._transports.rdma.rails import End, Rail
from meshrdma._wireup.negotiation import BuiltLink, Setup

if TYPE_CHECKING:
    from meshrdma._transports._rdma import QueuePair

_log = logging.getLogger("meshrdma")

_Width = Annotated[int, Meta(ge=1)]


class _Params(Struct):
    nics: list[rdma_rails.Nic]  # Each lists a port once for each of its plausible GIDs.
    widths: dict[str, _Width]  # how many queue pairs it takes to fill each NIC
    chosen_width: Annotated[int, Meta(ge=1, le=MAX_QP_NUM)] | None
    nearest_nics: list[list[str]]  # for each GPU that the process uses


class RdmaTransport(Transport):
    def __init__(self, context: TransportContext) -> None:
        self._context = context
        self._tuning = tuning.path_settings(context.settings.timeout)
        self._chosen_width = tuning.chosen_width()
        wanted = context.settings.devices
        present = devices.kernel_devices()
        self._why_none = "no RDMA device was chosen" if present else "there is no RDMA device"
        for name in wanted or ():
            if name not in (*present, context.interface):
                raise TransportUnavailable(
                    f"this host has no RDMA device {name!r}; it has {', '.join(present) or 'none'}"
                )
        self._devices = {device.nic.name: device for device in devices.discover(wanted)}
        for name, device in self._devices.items():
            if device.handle is not None:
                event_loop = context.event_loop
                event_loop.post(
                    event_loop.loop.add_reader, device.handle.fileno(), self._on_events, name
                )
        self._gpus = Gpus(context, list(self._devices), self._usable_names)

    def why_not(self) -> str | None:
        if not self._devices:
            return self._why_none
        if any(device.usable_ports() for device in self._devices.values()):
            return None
        return ", ".join(f"{nic.name}: {nic.reason}" for nic in self.nics())

    def nics(self) -> list[Nic]:
        return [device.nic for device in self._devices.values()]

    def params(self) -> _Params:
        usable = {name: device for name, device in self._devices.items() if device.addresses}
        nics = [rdma_rails.Nic(name, device.addresses) for name, device in usable.items()]
        widths = {name: device.width for name, device in usable.items()}
        return _Params(nics, widths, self._chosen_width, self._gpus.nearest_nics())

    async def establish(self, setup: Setup) -> BuiltLink:
        mine, theirs = setup.params("rdma", _Params)
        mine.nics = gids.facing(mine.nics, theirs.nics)
        theirs.nics = gids.facing(theirs.nics, mine.nics)
        dialler, acceptor = (mine, theirs) if setup.handshake.is_dialler else (theirs, mine)
        untried = _candidates(setup, mine, theirs)
        prober = Prober(
            setup, self._open, lambda rail: gids.alternatives(rail, dialler.nics, acceptor.nics)
        )
        with contextlib.closing(prober), contextlib.ExitStack() as claims:
            size = await _agree_on_size(setup, untried, (dialler, acceptor), claims)
            count = size.width + _pipe_count(setup)
            untried = await prober.search(untried, size.most_rails, count)
            if not (taken := [probe.rail for probe in prober.proven]):
                raise setup.decline(f"no pair of NICs works ({prober.findings()})")
            lost = rdma_rails.next_round([it.rail for it in prober.failed], taken, size.most_rails)
            crossing = affinity.cross_rails(
                untried, taken, dialler.nearest_nics, acceptor.nearest_nics, size.most_rails
            )
            apart = " or ".join(it.name for it in await prober.add_cross_rails(crossing, count))
            link = await self._open_link(setup, prober.proven, size.width)
        names = [(probe.here.name, probe.there.name) for probe in prober.proven]
        self._gpus.describe_to(link, names, theirs.nearest_nics)
        note = prober.findings() or size.note
        if apart and not note:
            note = f"GPU memory takes a distant NIC, as there is no path from {apart}"
        mtu_lost = sum(probe.port_mtu - probe.mtu for probe in prober.narrowed)
        is_degraded = bool(lost or mtu_lost)
        return BuiltLink(
            link, names, size.width, note, is_degraded, uses_ib_port=True, mtu_lost=mtu_lost
        )

    async def _open_link(self, setup: Setup, proven: list[RailProbe], width: int) -> _core.Link:
        # Neighbouring lanes lie on different rails, so that even a short transfer uses several.
        lanes = [
            (probe.pairs[i], self._numa_node(probe.here), probe.there.name)
            for i in range(width)
            for probe in proven
        ]
        pipes = proven[0].pairs[width:]
        message_bytes = await _agree_on_message_bytes(setup) if pipes else 0
        link: _core.Link = devices.load_verbs().open_link(
            setup.peer, lanes, message_bytes, *pipes[:: 1 if setup.handshake.is_dialler else -1]
        )
        return link

    def close(self) -> None:
        self._gpus.close()
        for device in self._devices.values():
            if device.handle is not None:
                device.handle.close()

    def _usable_names(self) -> list[str]:
        return [name for name, device in self._devices.items() if device.usable_ports()]

    def _open(self, end: End) -> "QueuePair":
        handle = self._devices[end.name].handle
        pair: QueuePair = devices.load_verbs().QueuePair(
            handle, end.port.port, end.port.gid_index, self._tuning
        )
        return pair

    def _numa_node(self, end: End) -> int:
        node = self._devices[end.name].nic.numa_node
        return -1 if node is None else node

    def _on_events(self, name: str) -> None:
        before = self._devices[name]
        assert before.handle is not None
        try:
            _log.debug("%s reports %s", name, before.handle.take_events())
        except TransportUnavailable as error:
            _log.warning("%s has been removed: %s", name, error)
            self._context.event_loop.loop.remove_reader(before.handle.fileno())
        self._context.event_loop.insist(lambda: self._query(name))

    @naming_shortages()
    def _query(self, name: str) -> None:
        before = self._devices[name]
        assert before.handle is not None
        self._devices[name] = devices.describe(name, before.handle, gids.own_interfaces())
        if self._devices[name] != before:
            self._context.on_nics_changed()


def _pipe_count(setup: Setup) -> int:
    return 2 * setup.needs_staging


async def _agree_on_size(
    setup: Setup, untried: list[Rail], ends: tuple[_Params, _Params], claims: contextlib.ExitStack
) -> sizing.Size:
    """`ends` has the dialler's parameters first."""
    verbs = devices.load_verbs()
    rails = rdma_rails.next_round(untried, [], verbs.MAX_RAILS)
    asked = setup.width if setup.width > 1 else max(it.chosen_width or 0 for it in ends)
    to_fill = max(ends[side].widths.get(rail[side].name, 1) for rail in rails for side in (0, 1))
    options = sizing.sizes(asked, to_fill, verbs.MAX_RAILS, verbs.MAX_LANES)
    return await sizing.agree(setup, options, len(rails), _pipe_count(setup), claims)


async def _agree_on_message_bytes(setup: Setup) -> int:
    """Return the size of the pipes' buffers, which both ends must have the locked memory for."""
    mine: int = devices.load_verbs().pipe_message_bytes()
    theirs: int = await setup.exchange(mine, Annotated[int, Meta(ge=1)])
    return min(mine, theirs)


def _candidates(setup: Setup, mine: _Params, theirs: _Params) -> list[Rail]:
    sides = []
    for request, other, nics in zip(
        (setup.mine, setup.theirs),
        (setup.theirs, setup.mine),
        (mine.nics, theirs.nics),
        strict=True,
    ):
        owner = "this agent" if request is setup.mine else repr(setup.handshake.alias)
        usable = [nic.name for nic in nics]
        named = {request.spec.local_device, other.spec.peer_device} - {None, request.interface}
        if len(named) > 1 or not named <= {*usable}:
            raise setup.decline(
                f"connect_to asked for {' and '.join(sorted(map(str, named)))} of {owner}, "
                f"whose usable NICs are {', '.join(usable)}"
            )
        sides.append(rdma_rails.eligible(nics, request.spec, other.spec))
    if not all(sides):
        port = max(setup.mine.spec.ib_port, setup.theirs.spec.ib_port)
        raise setup.decline(f"one of the two has no NIC whose port {port} is active")
    if rails := rdma_rails.candidates(*(sides if setup.handshake.is_dialler else sides[::-1])):
        return rails
    raise setup.decline("their NICs differ in link type or address family")
