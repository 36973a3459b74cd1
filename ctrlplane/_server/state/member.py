"""A live agent, as this server knows it."""

import hashlib
import hmac
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from ctrlplane._schema.errors import LeaseLost, Replaced
from ctrlplane._schema.models import VISITOR_LABEL, AgentRecord, Order
from ctrlplane._schema.protocol import Caller
from ctrlplane._server.state.keys import Seat


@dataclass(eq=False, slots=True)
class Member:
    """Each join or order makes a new one."""

    seat: Seat
    record: AgentRecord
    identity: str
    term: float
    lease: int
    revision: int
    epoch: int  # the latest that its requests have carried
    order: Order | None
    regions_at_most: int | None = None  # None: not counted yet

    @property
    def is_visitor(self) -> bool:
        return VISITOR_LABEL in self.record.labels

    def has_identity(self, identity: str) -> bool:
        return hmac.compare_digest(self.identity, identity)

    def matches(self, select: Mapping[str, str]) -> bool:
        return select.items() <= self.record.labels.items()


def identity_of(caller: Caller) -> str:
    # The owner secret is random and long, so a plain hash is enough.
    return hashlib.sha256(msgspec.json.encode((caller.run, caller.owner))).hexdigest()


def lease_lost(seat: Seat) -> LeaseLost:
    return LeaseLost(
        f"the control plane does not know {seat}: it left, its lease ran out, or the server "
        "restarted empty; join again"
    )


def replaced(holder: Member) -> Replaced:
    return Replaced(
        f"another run, on {holder.record.host.name!r}, now holds the alias {holder.seat}; "
        "stop this one or give it another alias"
    )
