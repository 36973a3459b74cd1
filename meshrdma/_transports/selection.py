"""Holds the transports that an agent has, and chooses among them for each link."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import msgspec

from ctrlplane._schema.models import Nic
from meshrdma._base.settings import check_names
from meshrdma._errors import TransportUnavailable
from meshrdma._transports.base import Transport, TransportContext
from meshrdma._transports.rdma.transport import RdmaTransport
from meshrdma._transports.shm import ShmTransport
from meshrdma._transports.tcp import TcpTransport
from meshrdma._wireup.negotiation import BuiltLink, Setup
from meshrdma._wireup.protocol import LinkRequest

# These are the names that users know, best first. "local" is the shared-memory transport.
KNOWN: dict[str, Callable[[TransportContext], Transport]] = {
    "local": ShmTransport,
    "rdma": RdmaTransport,
    "tcp": TcpTransport,
}
_NIC_TRANSPORT = "rdma"  # A connection spec that names a NIC asks for this transport.


@dataclass(frozen=True)
class Choice:
    """The transport that a negotiation chose, and the lanes that it built."""

    transport: str
    lanes: BuiltLink
    passed_over: dict[str, str]  # why each better transport is not in use
    is_degraded: bool  # Trying again later might give a better link.


def check_transports(what: str, value: object) -> list[str]:
    names = [name.lower() for name in check_names(what, value)]
    for name in names:
        if name not in KNOWN:
            raise ValueError(f"{what} names {name!r}; the transports are {', '.join(KNOWN)}")
    return names


def allowed_transports(argument: object) -> list[str]:
    if argument is not None:
        return check_transports("transports", argument)
    return check_transports("MESHRDMA_TRANSPORTS", os.environ.get("MESHRDMA_TRANSPORTS") or KNOWN)


class Transports:
    """One agent's instance of every known transport."""

    def __init__(self, context: TransportContext) -> None:
        self._allowed = context.settings.transports
        self._all: dict[str, Transport] = {}
        try:
            for name, make in KNOWN.items():
                self._all[name] = make(context)
            if not self.usable():
                reasons = {name: self.why_not(name) for name in self._allowed}
                raise TransportUnavailable(f"no allowed transport works here. {_listing(reasons)}")
        except BaseException:
            self.close()
            raise

    def why_not(self, name: str) -> str | None:
        """Return why this agent cannot use a transport with any peer, or None if it can."""
        if name not in self._allowed:
            return "it is not among the allowed transports"
        return self._all[name].why_not()

    def usable(self) -> list[str]:
        return [name for name in self._allowed if self.why_not(name) is None]

    def nics(self) -> list[Nic]:
        return [nic for transport in self._all.values() for nic in transport.nics()]

    def params(self) -> dict[str, msgspec.Raw]:
        """Return the encoded parameters of each usable transport, best first."""
        encode = msgspec.msgpack.encode
        return {name: msgspec.Raw(encode(self._all[name].params())) for name in self.usable()}

    def unusable(self) -> dict[str, str]:
        return {name: why for name in KNOWN if (why := self.why_not(name)) is not None}

    def has_nics(self) -> bool:
        """Return whether a link might pin memory, and might improve or lose a NIC by itself."""
        return any(self._all[name].nics() for name in self._allowed)

    def still_has(self, choice: Choice) -> bool:
        """Return whether all the NICs that a link uses at this end are still usable."""
        down = {n.name for n in self._all[choice.transport].nics() if n.health != "AVAILABLE"}
        return down.isdisjoint(here for here, _ in choice.lanes.rails)

    async def negotiate(self, setup: Setup) -> Choice:
        """Try the transports in an order that both ends agree on, and keep the first that works."""
        reasons = _ruled_out(setup)
        order = _in_joint_order(list(setup.mine.params), list(setup.theirs.params))
        if (current_transport := setup.mine.current_transport) in order:
            # A trial tries only transports with devices that are at least as good as the current.
            order = [
                name
                for name in (*_before(current_transport, order), current_transport)
                if self._all[name].nics()
            ]
        is_degraded = False
        for name in order:
            if name in reasons:
                continue
            try:
                lanes = await setup.attempt(self._all[name].establish)
            except TransportUnavailable as error:
                reasons[name] = str(error)
                is_degraded |= bool(self._all[name].nics())
            else:
                better = {*_before(name, list(KNOWN)), *_before(name, self._allowed)}
                passed_over = {n: reasons[n] for n in KNOWN if n in better and n in reasons}
                return Choice(name, lanes, passed_over, is_degraded or lanes.is_degraded)
        raise TransportUnavailable(f"no transport works between the two. {_listing(reasons)}")

    def close(self) -> None:
        for transport in self._all.values():
            transport.close()


def _ruled_out(setup: Setup) -> dict[str, str]:
    """Return the transports that the two link requests exclude, each with the reason."""
    mine, theirs, alias = setup.mine, setup.theirs, setup.handshake.alias
    demanded = _demanded_transport(alias, mine, theirs)
    reasons = {name: f"here, {why}" for name, why in mine.unusable.items()}
    for name in mine.params:
        if name not in theirs.params:
            reasons[name] = f"at {alias!r}, {theirs.unusable.get(name, 'it is unknown')}"
        elif demanded not in (None, name):
            reasons[name] = f"connect_to or the topology asked for {demanded}"
    return reasons


def _demanded_transport(alias: str, mine: LinkRequest, theirs: LinkRequest) -> str | None:
    """Return the one transport that the two connection specs ask for, if they ask for any."""
    demands = {_demand(mine, theirs), _demand(theirs, mine)} - {None}
    if len(demands) > 1:
        raise TransportUnavailable(
            f"this agent and peer {alias!r} asked for different transports in connect_to: "
            + " and ".join(sorted(map(str, demands)))
        )
    return demands.pop() if demands else None


def _demand(asker: LinkRequest, other: LinkRequest) -> str | None:
    spec = asker.spec
    names_own_nic = spec.local_device not in (None, asker.interface)
    names_other_nic = spec.peer_device not in (None, other.interface)
    return spec.transport or (_NIC_TRANSPORT if names_own_nic or names_other_nic else None)


def _in_joint_order(mine: list[str], theirs: list[str]) -> list[str]:
    """Return the transports that both ends have, in the same order at both ends."""
    shared = [name for name in KNOWN if name in mine and name in theirs]
    mine, theirs = ([name for name in side if name in shared] for side in (mine, theirs))
    return sorted(shared, key=lambda name: mine.index(name) + theirs.index(name))


def _before(name: str, names: list[str]) -> list[str]:
    return names[: names.index(name)]


def _listing(reasons: Mapping[str, str | None]) -> str:
    return "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
