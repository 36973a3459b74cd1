"""Setting up the rdma transport: queue pairs on every rail that a probe proves to work."""

import asyncio
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec import Struct

from ctrlplane._schema.models import Nic
from meshrdma._base.settings import environment_integer
from meshrdma._cuda import devices as cuda_devices
from meshrdma._errors import TransportUnavailable
from meshrdma._transports.base import Transport, TransportContext
from meshrdma._transports.rdma import devices
from meshrdma._transports.rdma import rails as rdma_rails
from meshrdma._transports.rdma.rails import End, Rail
from meshrdma._wireup.negotiation import Lanes, Setup

if TYPE_CHECKING:
    from meshrdma._transports._rdma import QueuePair

_log = logging.getLogger("meshrdma")

_PROBE_TIMEOUT = 1.5
_ACK_TIMEOUT = 16  # seven attempts of 0.27 s, so a dead path is reported in about 2 s
_MAX_ROUNDS = 4  # one with a dead pair costs seconds


class _Params(Struct):
    nics: list[rdma_rails.Nic]
    may_have_gpu: bool  # if either end may, the link gets two pipes for staging


class RdmaTransport(Transport):
    def __init__(self, surroundings: TransportContext) -> None:
        self._surroundings = surroundings
        self._tuning = (
            environment_integer("MESHRDMA_SERVICE_LEVEL", 0, 15) or 0,
            environment_integer("MESHRDMA_TRAFFIC_CLASS", 0, 255) or 0,
            environment_integer("MESHRDMA_PKEY_INDEX", 0, 255) or 0,
            environment_integer("MESHRDMA_ACK_TIMEOUT", 1, 31) or _ACK_TIMEOUT,
        )
        wanted = surroundings.settings.devices
        present = devices.kernel_devices()
        for name in wanted or ():
            if name not in (*present, surroundings.interface):
                raise TransportUnavailable(
                    f"this host has no RDMA device {name!r}; it has {', '.join(present) or 'none'}"
                )
        self._devices = {device.nic.name: device for device in devices.discover(wanted)}
        for name, device in self._devices.items():
            if device.handle is not None:
                event_loop = surroundings.event_loop
                event_loop.post(
                    event_loop.loop.add_reader, device.handle.fileno(), self._on_events, name
                )

    def why_not(self) -> str | None:
        if not self._devices:
            return (
                "no RDMA device was chosen"
                if devices.kernel_devices()
                else "there is no RDMA device"
            )
        if any(device.usable_ports() for device in self._devices.values()):
            return None
        return ", ".join(f"{nic.name}: {nic.reason}" for nic in self.nics())

    def nics(self) -> list[Nic]:
        return [device.nic for device in self._devices.values()]

    def params(self) -> "_Params":
        usable = {name: device.usable_ports() for name, device in self._devices.items()}
        nics = [rdma_rails.Nic(name, ports) for name, ports in usable.items() if ports]
        return _Params(nics, cuda_devices.may_exist())

    async def establish(self, setup: Setup) -> Lanes:
        trials: list[_Trial] = []
        try:
            return await self._establish(setup, trials)
        finally:
            # A traceback would keep the queue pairs alive, and connected, until it is collected.
            for trial in trials:
                trial.pairs = []

    async def _establish(self, setup: Setup, trials: list["_Trial"]) -> Lanes:
        verbs = devices.load_verbs()
        untried = _candidates(setup)
        most_rails = min(verbs.MAX_RAILS, verbs.MAX_LANES // setup.width)
        for _ in range(_MAX_ROUNDS):
            taken = [trial.rail for trial in trials if not trial.failure]
            if not (rails := rdma_rails.next_round(untried, taken, most_rails)):
                break
            untried = [rail for rail in untried if rail not in rails]
            trials += [_Trial(rail, setup.handshake.is_dialler) for rail in rails]
            await self._try(setup, trials[-len(rails) :])
        proven = [trial for trial in trials if not trial.failure]
        failed = [trial for trial in trials if trial.failure]
        failures = "; ".join(f"{t.here.name} to {t.there.name}: {t.failure}" for t in failed)
        if not proven:
            raise setup.decline(f"no pair of NICs works ({failures})")
        # Neighbouring lanes lie on different rails, so that a short transfer spreads too.
        lanes = [
            (trial.pairs[i], self._numa_node(trial.here), trial.there.name)
            for i in range(setup.width)
            for trial in proven
        ]
        names = [(trial.here.name, trial.there.name) for trial in proven]
        taken = [trial.rail for trial in proven]
        is_degraded = bool(rdma_rails.next_round([t.rail for t in failed], taken, most_rails))
        pipes = proven[0].pairs[setup.width :]
        link = verbs.open_link(
            setup.peer, lanes, *pipes[:: 1 if setup.handshake.is_dialler else -1]
        )
        return Lanes(link, names, setup.width, failures or None, is_degraded)

    def close(self) -> None:
        for device in self._devices.values():
            if device.handle is not None:
                device.handle.close()

    async def _try(self, setup: Setup, trials: list["_Trial"]) -> None:
        async def step(work: Callable[[_Trial], None]) -> None:
            """Do `work` on all live trials at once, then pool the verdicts with the peer's."""
            await asyncio.gather(*(trial.advance(setup, work) for trial in trials))
            reports = await setup.exchange(
                [trial.report() for trial in trials], list[tuple[str | None, list[bytes]]]
            )
            for trial, (failure, endpoints) in zip(trials, reports, strict=True):
                trial.endpoints = endpoints
                if failure and not trial.failure:
                    trial.fail(f"at the peer, {failure}")

        count = setup.width + 2 * any(
            params.may_have_gpu for params in setup.params_by_transport("rdma", _Params)
        )
        await step(lambda trial: trial.pairs.extend(self._open(trial.here) for _ in range(count)))
        await step(_Trial.connect)
        await step(_Trial.probe)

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
            self._surroundings.event_loop.loop.remove_reader(before.handle.fileno())
        self._devices[name] = devices.describe(name, before.handle)
        if self._devices[name].nic != before.nic:
            self._surroundings.on_nics_changed()


class _Trial:
    """One rail on its way to being proven. Dropping its queue pairs destroys them."""

    def __init__(self, rail: Rail, is_dialler: bool) -> None:
        self.rail = rail
        self.here, self.there = rail if is_dialler else rail[::-1]
        self.pairs: list[QueuePair] = []
        self.endpoints: list[bytes] = []  # the peer's
        self.failure: str | None = None

    async def advance(self, setup: Setup, work: Callable[["_Trial"], None]) -> None:
        def work_or_fail() -> None:
            # Caught on the worker's thread, so that no traceback outlives this call.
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

    def probe(self) -> None:
        for pair in self.pairs:
            pair.probe(_PROBE_TIMEOUT)


def _candidates(setup: Setup) -> list[Rail]:
    sides = []
    for request, other, nics in zip(
        (setup.mine, setup.theirs),
        (setup.theirs, setup.mine),
        (params.nics for params in setup.params_by_transport("rdma", _Params)),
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
