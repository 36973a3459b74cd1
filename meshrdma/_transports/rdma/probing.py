"""Finds the rails that work, with the GIDs and the MTU at which they do.

Both ends take the same steps, because each decision rests only on what they have told each other.
"""

import asyncio
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from meshrdma._errors import TransportUnavailable
from meshrdma._transports.rdma import rails as rdma_rails
from meshrdma._transports.rdma.rails import End, Rail
from meshrdma._wireup.negotiation import Setup

if TYPE_CHECKING:
    from meshrdma._transports._rdma import QueuePair

_PROBE_TIMEOUT = 1.5
_CROSS_PROBE_TIMEOUT = 0.3  # On a rail-only fabric every link waits this long for nothing.
_MAX_ROUNDS = 4  # A round of probes that includes a dead pair of NICs takes seconds.
_MOST_GID_PAIRS = 32  # These are probed at once, each with a thread and a descriptor.
_MTUS = (0, 256, 512, 1024, 2048, 4096)  # by the last byte of an endpoint, as in queue_pair.h


class _Report(Struct, array_like=True):
    failure: str | None
    endpoints: list[bytes]
    largest_packet: Literal[0, 256, 512, 1024, 2048, 4096]


class RailProbe:
    """One rail that is being tested, and its queue pairs. Dropping those destroys them."""

    def __init__(self, rail: Rail, is_dialler: bool, timeout: float = _PROBE_TIMEOUT) -> None:
        self._timeout = timeout
        self.rail = rail
        self.here, self.there = rail if is_dialler else rail[::-1]
        self.mtu = self.port_mtu = min(_known_mtu(end.port.mtu) for end in rail)
        self.pairs: list[QueuePair] = []
        self.endpoints: list[bytes] = []  # the addresses of the peer's queue pairs
        self.failure: str | None = None
        self.largest_packet = 0  # the largest payload that crossed before the test failed

    @property
    def name(self) -> str:
        return f"{self.here.name} to {self.there.name}"

    def fail(self, reason: str) -> None:
        self.failure, self.pairs = reason, []

    def connect(self) -> None:
        for pair, endpoint in zip(self.pairs, self.endpoints, strict=True):
            pair.connect(endpoint[:-1] + bytes([_MTUS.index(min(self.mtu, _mtu_of(endpoint)))]))

    def test(self) -> None:
        """Test each queue pair, since a bond or a fabric may give each a path of its own."""
        for pair in self.pairs:
            try:
                pair.probe(self._timeout)
            except TransportUnavailable:
                self.largest_packet = _mtu_of(pair.endpoint())
                raise

    def lower_mtu(self) -> bool:
        """If only the larger packets were lost, prepare for another test without them."""
        if not self.failure or not 0 < self.largest_packet < self.mtu:
            return False
        self.mtu, self.failure, self.largest_packet = self.largest_packet, None, 0
        return True


class Prober:
    """One end's search for the rails of a link. Only the event loop thread may use it."""

    def __init__(
        self,
        setup: Setup,
        open_pair: Callable[[End], "QueuePair"],
        other_gids: Callable[[Rail], list[Rail]],
    ) -> None:
        self._setup = setup
        self._open_pair = open_pair
        self._other_gids = other_gids
        self._probes: list[RailProbe] = []
        self._scouts: list[RailProbe] = []  # Each has one queue pair, to try a pair of GIDs.

    @property
    def proven(self) -> list[RailProbe]:
        return [probe for probe in self._probes if not probe.failure]

    @property
    def failed(self) -> list[RailProbe]:
        return [probe for probe in self._probes if probe.failure]

    @property
    def narrowed(self) -> list[RailProbe]:
        return [probe for probe in self.proven if probe.mtu < probe.port_mtu]

    def findings(self) -> str:
        """Describe each pair of NICs that failed, and each that works only at a lower MTU."""
        failures = [f"{probe.name}: {probe.failure}" for probe in self.failed]
        narrowings = [
            f"{probe.name} uses an MTU of {probe.mtu} and not {probe.port_mtu}, as the path drops "
            "larger packets, so raise the MTU of its switches"
            for probe in self.narrowed
        ]
        return "; ".join(failures + narrowings)

    def close(self) -> None:
        """Destroy the queue pairs that no link has taken, which a traceback would keep alive."""
        for probe in self._probes + self._scouts:
            probe.pairs = []

    async def search(self, untried: list[Rail], most_rails: int, pairs_per_rail: int) -> list[Rail]:
        """Pair the NICs one to one. Returns the pairs that are still untried."""
        scouted: set[tuple[int, str]] = set()
        for _ in range(_MAX_ROUNDS):
            taken = [probe.rail for probe in self.proven]
            if not (rails := rdma_rails.next_round(untried, taken, most_rails)):
                break
            untried = [rail for rail in untried if rail not in rails]
            probes = await self._prove(rails, pairs_per_rail)
            # Once any rail works, a dead one must not delay the link for the sake of its GIDs.
            nics = {(side, end.name) for rail in rails for side, end in enumerate(rail)}
            if not self.proven and not nics <= scouted:
                scouted |= nics
                await self._prove(await self._scout_gids(probes), pairs_per_rail)
        return untried

    async def add_cross_rails(self, rails: list[Rail], pairs_per_rail: int) -> list[RailProbe]:
        """Try rails that many fabrics lack. Returns those that fail, which count as no fault."""
        probes = await self._prove(rails, pairs_per_rail, _CROSS_PROBE_TIMEOUT)
        missing = [probe for probe in probes if probe.failure]
        self._probes = [probe for probe in self._probes if probe not in missing]
        return missing

    async def _prove(
        self, rails: list[Rail], pairs_per_rail: int, timeout: float = _PROBE_TIMEOUT
    ) -> list[RailProbe]:
        is_dialler = self._setup.handshake.is_dialler
        probes = pending = [RailProbe(rail, is_dialler, timeout) for rail in rails]
        self._probes += probes
        while pending:
            await self._probe(pending, pairs_per_rail)
            pending = [probe for probe in pending if probe.lower_mtu()]
        return probes

    async def _scout_gids(self, failed: list[RailProbe]) -> list[Rail]:
        """Try the rails' other GIDs all at once. Returns each rail with the best that answered."""
        others = [[(probe, rail) for rail in self._other_gids(probe.rail)] for probe in failed]
        in_turn = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*others)))
        scouts = {
            RailProbe(rail, self._setup.handshake.is_dialler): probe
            for probe, rail in itertools.islice(in_turn, _MOST_GID_PAIRS)
        }
        self._scouts += scouts
        if scouts:
            await self._probe(list(scouts), 1)
        best: dict[RailProbe, RailProbe] = {}
        for scout, probe in scouts.items():
            scout.pairs = []
            if not scout.failure or scout.largest_packet:
                best.setdefault(probe, scout)
        for probe in dict.fromkeys(scouts.values()):
            outcome = f"{_gids(best[probe])} answer" if probe in best else "no other GIDs answer"
            probe.fail(f"{probe.failure} with {_gids(probe)}, and {outcome}")
        return [scout.rail for scout in best.values()]

    async def _probe(self, probes: list[RailProbe], count: int) -> None:
        """Create, connect and test `count` queue pairs on each rail, in step with the peer."""

        def create(probe: RailProbe) -> None:
            probe.pairs.extend(self._open_pair(probe.here) for _ in range(count))

        for work in (create, RailProbe.connect, RailProbe.test):
            await asyncio.gather(*(self._run(work, it) for it in probes if not it.failure))
            mine = [
                (it.failure, [pair.endpoint() for pair in it.pairs], it.largest_packet)
                for it in probes
            ]
            theirs = await self._setup.exchange(mine, list[_Report])
            for probe, report in zip(probes, theirs, strict=True):
                probe.endpoints = report.endpoints
                # An end that fails stops answering, so the other's figure may be too low.
                probe.largest_packet = max(probe.largest_packet, report.largest_packet)
                if report.failure and not probe.failure:
                    probe.fail(f"at the peer, {report.failure}")

    async def _run(self, work: Callable[[RailProbe], None], probe: RailProbe) -> None:
        def work_or_fail() -> None:
            # The error is caught on the worker thread, so that no traceback outlives this call.
            try:
                work(probe)
            except TransportUnavailable as error:
                probe.fail(str(error))

        await self._setup.event_loop.offload(work_or_fail)


def _gids(probe: RailProbe) -> str:
    here, there = probe.here.port, probe.there.port
    return f"the {here.gid_type} GIDs {here.gid} and {there.gid}"


def _mtu_of(endpoint: bytes) -> int:
    if not endpoint or endpoint[-1] >= len(_MTUS):
        raise TransportUnavailable("the peer's endpoint is malformed")
    return _MTUS[endpoint[-1]]


def _known_mtu(mtu: int | None) -> int:
    return mtu if mtu and mtu in _MTUS else _MTUS[-1]
