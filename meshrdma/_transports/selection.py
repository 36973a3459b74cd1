"""The transports that an agent has, and the choice among them for one link."""

import os
from collections.abc import Callable, Mapping

import msgspec

from ctrlplane._schema.models import Nic
from meshrdma._base.settings import check_names
from meshrdma._errors import TransportUnavailable
from meshrdma._transports.base import Transport, TransportContext
from meshrdma._transports.rdma.transport import RdmaTransport
from meshrdma._transports.shm import ShmTransport
from meshrdma._transports.tcp import TcpTransport
from meshrdma._wireup.negotiation import Choice, Setup, demanded_transport

# Best first.
KNOWN: dict[str, Callable[[TransportContext], Transport]] = {
    "local": ShmTransport,
    "rdma": RdmaTransport,
    "tcp": TcpTransport,
}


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
    def __init__(self, surroundings: TransportContext) -> None:
        self._allowed = surroundings.settings.transports
        self._all: dict[str, Transport] = {}
        try:
            for name, make in KNOWN.items():
                self._all[name] = make(surroundings)
            if not self.usable():
                reasons = {name: self.why_not(name) for name in self._allowed}
                raise TransportUnavailable(f"no allowed transport works here. {_listing(reasons)}")
        except BaseException:
            self.close()
            raise

    def why_not(self, name: str) -> str | None:
        """What keeps this agent from using a transport with anyone."""
        if name not in self._allowed:
            return "it is not among the allowed transports"
        return self._all[name].why_not()

    def usable(self) -> list[str]:
        return [name for name in self._allowed if self.why_not(name) is None]

    def nics(self) -> list[Nic]:
        return [nic for transport in self._all.values() for nic in transport.nics()]

    def params_by_transport(self) -> tuple[dict[str, msgspec.Raw], dict[str, str]]:
        """For an Offer: each usable transport's card, and each other one's reason."""
        encode = msgspec.msgpack.encode
        params_by_transport = {
            name: msgspec.Raw(encode(self._all[name].params())) for name in self.usable()
        }
        return params_by_transport, {
            name: self.why_not(name) or "" for name in KNOWN if name not in params_by_transport
        }

    def can_recover(self) -> bool:
        """Whether a link might get better, or lose a NIC, with no change of wishes."""
        return any(self._all[name].nics() for name in self._allowed)

    def still_has(self, choice: Choice) -> bool:
        """Whether this end's NICs of a link are all still usable."""
        down = {n.name for n in self._all[choice.transport].nics() if n.health != "AVAILABLE"}
        return down.isdisjoint(here for here, _ in choice.lanes.rails)

    async def negotiate(self, setup: Setup) -> Choice:
        reasons = _ruled_out(setup)
        order = _in_joint_order(
            list(setup.mine.params_by_transport), list(setup.theirs.params_by_transport)
        )
        if (current_transport := setup.mine.current_transport) in order:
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
    """The transports that the two offers exclude, and why."""
    mine, theirs, alias = setup.mine, setup.theirs, setup.handshake.alias
    demanded = demanded_transport(alias, mine, theirs)
    reasons = {name: f"here, {why}" for name, why in mine.unusable.items()}
    for name in mine.params_by_transport:
        if name not in theirs.params_by_transport:
            reasons[name] = f"at {alias!r}, {theirs.unusable.get(name, 'it is unknown')}"
        elif demanded not in (None, name):
            reasons[name] = f"connect_to or the topology asked for {demanded}"
    return reasons


def _in_joint_order(mine: list[str], theirs: list[str]) -> list[str]:
    """The transports that both have, ranked alike at both ends whichever of them dialled."""
    shared = [name for name in KNOWN if name in mine and name in theirs]
    mine, theirs = ([name for name in side if name in shared] for side in (mine, theirs))
    return sorted(shared, key=lambda name: mine.index(name) + theirs.index(name))


def _before(name: str, names: list[str]) -> list[str]:
    return names[: names.index(name)]


def _listing(reasons: Mapping[str, str | None]) -> str:
    return "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
