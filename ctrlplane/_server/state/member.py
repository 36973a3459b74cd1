"""The server's view of a live agent, and the errors for an agent that is no longer live."""

import hashlib
import hmac
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
from msgspec import structs

from ctrlplane._schema.errors import LeaseLost, Replaced
from ctrlplane._schema.models import DIAGNOSTIC_LABEL, AgentRecord, Order
from ctrlplane._schema.pair_keys import dialler_name, pair_key
from ctrlplane._schema.protocol import Caller
from ctrlplane._server.state.keys import AgentKey


@dataclass(eq=False, slots=True)
class Member:
    """A live agent. Every join or order replaces the object, so `is` detects a change."""

    agent_key: AgentKey
    record: AgentRecord
    identity: str  # a hash of the run id and the owner secret
    term: float
    lease: int
    revision: int
    epoch: int  # the highest epoch that its requests have carried
    order: Order | None
    regions_at_most: int | None = None  # an upper bound, or None before the first count

    @property
    def is_diagnostic(self) -> bool:
        return DIAGNOSTIC_LABEL in self.record.labels

    @property
    def dialler_name(self) -> bytes:
        return dialler_name(*self.agent_key, self.record.run)

    def record_for(self, dialler: bytes) -> AgentRecord:
        """Return the record as another member may see it, with a pair key for the secret."""
        return self.record_with(pair_key(self.record.contact.secret, dialler))

    def record_with(self, secret: str) -> AgentRecord:
        contact = structs.replace(self.record.contact, secret=secret)
        return structs.replace(self.record, contact=contact)

    def has_identity(self, identity: str) -> bool:
        return hmac.compare_digest(self.identity, identity)

    def matches(self, select: Mapping[str, str]) -> bool:
        return select.items() <= self.record.labels.items()


def identity_of(caller: Caller) -> str:
    # The owner secret is random and long, so a plain hash is enough.
    return hashlib.sha256(msgspec.json.encode((caller.run, caller.owner))).hexdigest()


def lease_lost(agent: AgentKey) -> LeaseLost:
    return LeaseLost(
        f"the control plane does not know {agent}: it left, its lease ran out, or the server "
        "restarted empty; join again"
    )


def replaced(current: Member) -> Replaced:
    return Replaced(
        f"another run, on {current.record.host.name!r}, now holds the alias {current.agent_key}; "
        "stop this one or give it another alias"
    )
