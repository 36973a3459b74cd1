"""How the fleet is laid out in the store. All of an agent's keys hang on its lease.

fleet/agents/SCOPE/ALIAS        StoredAgent
fleet/wishes/SCOPE/ALIAS/PEER   Wish
fleet/holdings/SCOPE/ALIAS/KEY  Holding
fleet/graces/SCOPE/ALIAS        empty; its watch has dropped
fleet/reports/SCOPE/ALIAS       Report; in a shared store only
regions/SCOPE/ALIAS/NAME        Region
fleet/topologies/SCOPE          Topology
fleet/jobs/SCOPE/ID             StoredJob
"""

from typing import Any, NamedTuple

from msgspec import Struct

from ctrlplane._schema.models import AgentRecord, Order
from ctrlplane._schema.protocol import JobState

FLEET = "fleet/"  # mirrored in memory; regions are too many for that
AGENTS = f"{FLEET}agents/"
SPECS = f"{FLEET}wishes/"
SERVED_VERSIONS = f"{FLEET}holdings/"
GRACES = f"{FLEET}graces/"
REPORTS = f"{FLEET}reports/"
TOPOLOGIES = f"{FLEET}topologies/"
JOBS = f"{FLEET}jobs/"
REGIONS = "regions/"


class Seat(NamedTuple):
    """An alias within its scope, whether or not anybody holds it."""

    scope: str
    alias: str

    def __str__(self) -> str:
        return f"{self.alias!r} in scope {self.scope!r}"


class StoredAgent(Struct, frozen=True):
    record: AgentRecord
    identity: str  # a hash of the run and the owner secret
    term: float  # of its lease
    epoch: int = 0  # of its join
    order: Order | None = None


class StoredJob(Struct, frozen=True, omit_defaults=True):
    command: str
    args: Any
    to: str | None
    select: dict[str, str]
    retries: int
    state: JobState = "pending"
    attempts: int = 0
    agent: str | None = None  # of the latest attempt, or the one that a broadcast meant
    run: str | None = None  # that agent's, for as long as the job depends on it
    claim: str | None = None  # of the attempt under way, until its agent reports or is lost
    result: Any = None
    error: str | None = None
    finished_at: float | None = None  # Unix time


def key_of(prefix: str, *names: str) -> str:
    return prefix + "/".join(map(escape, names))


def agent_key(seat: Seat) -> str:
    return key_of(AGENTS, *seat)


def specs_prefix(seat: Seat) -> str:
    return f"{SPECS}{escape(seat.scope)}/{escape(seat.alias)}/"


def served_versions_prefix(seat: Seat) -> str:
    return key_of(SERVED_VERSIONS, *seat, "")


def regions_prefix(seat: Seat) -> str:
    return f"{REGIONS}{escape(seat.scope)}/{escape(seat.alias)}/"


def escape(name: str) -> str:
    return name.replace("%", "%25").replace("/", "%2F")


def names_in(key: str, prefix: str) -> list[str]:
    parts = key.removeprefix(prefix).split("/")
    return [part.replace("%2F", "/").replace("%25", "%") for part in parts]
