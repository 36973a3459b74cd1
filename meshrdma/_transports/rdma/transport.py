"""Sets up the rdma transport, with queue pairs on every rail that a probe shows to work."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Struct

from ctrlplane._schema.models import Nic
from meshrdma._base import file_limit
from meshrdma._base.shortage import naming_shortages
from meshrdma._errors import TransportUnavailable
from meshrdma._transports.base import Transport, TransportContext
from meshrdma._transports.rdma import affinity, devices, tuning
from meshrdma._transports.rdma import rails as rdma_rails
from meshrdma._transports.rdma.gpus import Gpus
from meshrdma._transports.rdma.rails import End, Rail
from meshrdma._wireup.negotiation import BuiltLink, Setup

if TYPE_CHECKING:
    from meshrdma._transports._rdma import QueuePair

_log = logging.getLogger("meshrdma")

_PROBE_TIMEOUT = 1.5
_CROSS_PROBE_TIMEOUT = 0.3  # On a rail-only fabric every link waits this long for nothing.
_MAX_ROUNDS = 4  # A round of probes that includes a dead pair of NICs takes seconds.
_ONE_RAIL = "it uses one pair of NICs, as one end is short of open files (`ulimit -n`)"


class _Params(Struct):
    nics: list[rdma_rails.Nic]
    nearest_nics: list[list[str]]  # for each GPU that the process uses


class RdmaTransport(Transport):
    def __init__(self, context: TransportContext) -> None:
        self._context = context
        self._tuning = tuning.path_settings(context.settings.timeout)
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
        usable = {name: device.usable_ports() for name, device in self._devices.items()}
        nics = [rdma_rails.Nic(name, ports) for name, ports in usable.items() if ports]
        return _Params(nics, self._gpus.nearest_nics())

    async def establish(self, setup: Setup) -> BuiltLink:
        probes: list[_RailProbe] = []
        try:
            with contextlib.ExitStack() as claims:
                return await self._establish(setup, probes, claims)
        finally:
            # A traceback would keep the queue pairs alive, and connected, until it is collected.
            for probe in probes:
                probe.pairs = []

    async def _establish(
        self, setup: Setup, probes: list["_RailProbe"], claims: contextlib.ExitStack
    ) -> BuiltLink:
        verbs = devices.load_verbs()
        untried = _candidates(setup)
        most_rails = min(verbs.MAX_RAILS, verbs.MAX_LANES // setup.width)
        # Each queue pair takes a descriptor, so a process that is short of them uses one rail.
        rail_count = len(rdma_rails.next_round(untried, [], most_rails))
        has_room = claims.enter_context(
            file_limit.claim_if_plentiful(rail_count * _queue_pairs_per_rail(setup))
        )
        is_short = rail_count > 1 and not (await setup.exchange(has_room, bool) and has_room)
        most_rails = 1 if is_short else most_rails
        for _ in range(_MAX_ROUNDS):
            taken = [probe.rail for probe in probes if not probe.failure]
            if not (rails := rdma_rails.next_round(untried, taken, most_rails)):
                break
            untried = [rail for rail in untried if rail not in rails]
            probes += [_RailProbe(rail, setup.handshake.is_dialler) for rail in rails]
            await self._probe_rails(setup, probes[-len(rails) :])
        proven = [probe for probe in probes if not probe.failure]
        failed = [probe for probe in probes if probe.failure]
        failures = "; ".join(f"{t.here.name} to {t.there.name}: {t.failure}" for t in failed)
        if not proven:
            raise setup.decline(f"no pair of NICs works ({failures})")
        taken = [probe.rail for probe in proven]
        is_degraded = bool(rdma_rails.next_round([t.rail for t in failed], taken, most_rails))
        mine, theirs = (params.nearest_nics for params in setup.params("rdma", _Params))
        ends = (mine, theirs) if setup.handshake.is_dialler else (theirs, mine)
        if crossing := [
            _RailProbe(rail, setup.handshake.is_dialler, _CROSS_PROBE_TIMEOUT)
            for rail in affinity.cross_rails(untried, taken, *ends, most_rails)
        ]:
            probes += crossing
            await self._probe_rails(setup, crossing)
            proven += [probe for probe in crossing if not probe.failure]
        apart = [f"{t.here.name} to {t.there.name}" for t in crossing if t.failure]
        # Neighbouring lanes lie on different rails, so that even a short transfer uses several.
        lanes = [
            (probe.pairs[i], self._numa_node(probe.here), probe.there.name)
            for i in range(setup.width)
            for probe in proven
        ]
        names = [(probe.here.name, probe.there.name) for probe in proven]
        pipes = proven[0].pairs[setup.width :]
        message_bytes = await _agree_on_message_bytes(setup) if pipes else 0
        link = verbs.open_link(
            setup.peer, lanes, message_bytes, *pipes[:: 1 if setup.handshake.is_dialler else -1]
        )
        self._gpus.describe_to(link, names, theirs)
        note = failures or (_ONE_RAIL if is_short else None)
        if apart and not note:
            note = f"GPU memory takes a distant NIC, as there is no path from {' or '.join(apart)}"
        return BuiltLink(link, names, setup.width, note, is_degraded, uses_ib_port=True)

    def close(self) -> None:
        self._gpus.close()
        for device in self._devices.values():
            if device.handle is not None:
                device.handle.close()

    async def _probe_rails(self, setup: Setup, probes: list["_RailProbe"]) -> None:
        """Create, connect and test the queue pairs of several rails, in step with the peer."""

        async def step(work: Callable[[_RailProbe], None]) -> None:
            """Do `work` on every rail that has not failed, then exchange results with the peer."""
            await asyncio.gather(*(probe.advance(setup, work) for probe in probes))
            reports = await setup.exchange(
                [probe.report() for probe in probes], list[tuple[str | None, list[bytes]]]
            )
            for probe, (failure, endpoints) in zip(probes, reports, strict=True):
                probe.endpoints = endpoints
                if failure and not probe.failure:
                    probe.fail(f"at the peer, {failure}")

        count = _queue_pairs_per_rail(setup)
        await step(lambda probe: probe.pairs.extend(self._open(probe.here) for _ in range(count)))
        await step(_RailProbe.connect)
        await step(_RailProbe.test)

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
        self._devices[name] = devices.describe(name, before.handle)
        if self._devices[name].nic != before.nic:
            self._context.on_nics_changed()


class _RailProbe:
    """One rail that is being tested, and its queue pairs. Dropping those destroys them."""

    def __init__(self, rail: Rail, is_dialler: bool, timeout: float = _PROBE_TIMEOUT) -> None:
        self._timeout = timeout
        self.rail = rail
        self.here, self.there = rail if is_dialler else rail[::-1]
        self.pairs: list[QueuePair] = []
        self.endpoints: list[bytes] = []  # the addresses of the peer's queue pairs
        self.failure: str | None = None

    async def advance(self, setup: Setup, work: Callable[["_RailProbe"], None]) -> None:
        def work_or_fail() -> None:
            # The error is caught on the worker thread, so that no traceback outlives this call.
            try:
                work(self)
            except TransportUnavailable as error:
                self.fail(str(error))

        if not self.failure:
            await setup.event_loop.offload(work_or_fail)

    def fail(self, reason: str) -> None:
        self.failure, self.pairs = reason, []

    def report(self) -> tuple[str | None, list[bytes]]:
        return self.failure, [pair.endpoint() for pair in self.pairs]

    def connect(self) -> None:
        for pair, endpoint in zip(self.pairs, self.endpoints, strict=True):
            pair.connect(endpoint)

    def test(self) -> None:
        for pair in self.pairs:
            pair.probe(self._timeout)


def _queue_pairs_per_rail(setup: Setup) -> int:
    return setup.width + 2 * setup.needs_staging


async def _agree_on_message_bytes(setup: Setup) -> int:
    """Return the size of the pipes' buffers, which both ends must have the locked memory for."""
    mine: int = devices.load_verbs().pipe_message_bytes()
    theirs: int = await setup.exchange(mine, Annotated[int, Meta(ge=1)])
    return min(mine, theirs)


def _candidates(setup: Setup) -> list[Rail]:
    sides = []
    for request, other, nics in zip(
        (setup.mine, setup.theirs),
        (setup.theirs, setup.mine),
        (params.nics for params in setup.params("rdma", _Params)),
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
