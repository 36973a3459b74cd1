"""The layout of the store: its keys, and the models of their values.

fleet/agents/SCOPE/ALIAS        StoredAgent
fleet/wishes/SCOPE/ALIAS/PEER   ConnectionSpec
fleet/announcements/SCOPE/ALIAS/TOPIC  any JSON
fleet/serials/SCOPE/ALIAS       a number; see services/serials.py
fleet/graces/SCOPE/ALIAS        empty; the agent is in its reconnect grace period
fleet/reports/SCOPE/ALIAS       Report; only in a store that replicas share
regions/SCOPE/ALIAS/NAME        Region
fleet/topologies/SCOPE          Topology
fleet/jobs/SCOPE/ID             StoredJob
jobs/SCOPE/ID/FIELD             any JSON; a large value of that job
fleet/runs/SCOPE/ALIAS          StoredRun; it has no lease
fleet/past-runs/SCOPE/ID        the list of Events of one run that has ended
fleet/link-failures/SCOPE/ID    a list of one Event

Any other key with an ALIAS is attached to that agent's lease, and is deleted when the lease ends.
Existing stores hold these prefixes and field names, so they must not change.
"""

from typing import Any, NamedTuple

from msgspec import Struct

from ctrlplane._schema.events import Event
from ctrlplane._schema.models import AgentRecord, Host, Order
from ctrlplane._schema.protocol import JobState

CACHED = "fleet/"  # The server caches these keys in memory. There are too many regions for that.
AGENTS = f"{CACHED}agents/"
SPECS = f"{CACHED}wishes/"
ANNOUNCEMENTS = f"{CACHED}announcements/"
SERIALS = f"{CACHED}serials/"
HOLDINGS = f"{CACHED}holdings/"  # It is only read; see migration.py.
GRACE_PERIODS = f"{CACHED}graces/"
REPORTS = f"{CACHED}reports/"
TOPOLOGIES = f"{CACHED}topologies/"
JOBS = f"{CACHED}jobs/"
RUNS = f"{CACHED}runs/"
PAST_RUNS = f"{CACHED}past-runs/"
LINK_FAILURES = f"{CACHED}link-failures/"
REGIONS = "regions/"
JOB_VALUES = "jobs/"


class AgentKey(NamedTuple):
    """A scope and an alias, which together name an agent. The alias may be free."""

    scope: str
    alias: str

    def __str__(self) -> str:
        return f"{self.alias!r} in scope {self.scope!r}"


class StoredAgent(Struct, frozen=True):
    record: AgentRecord
    identity: str  # a hash of the run id and the owner secret
    term: float  # the length of its lease, in seconds
    epoch: int = 0  # the caller's epoch when it joined
    order: Order | None = None


class StoredRun(Struct, frozen=True):
    """The latest run of an alias, for as long as it is live or is shown as lost."""

    identity: str
    term: float
    host: Host
    labels: dict[str, str]
    joined: Event
    lost: Event | None = None

    @property
    def events(self) -> list[Event]:
        return [self.joined] if self.lost is None else [self.joined, self.lost]


class StoredJob(Struct, frozen=True, omit_defaults=True):
    command: str
    args: Any
    to: str | None
    select: dict[str, str]
    retries: int
    state: JobState = "pending"
    attempts: int = 0
    # the alias of the latest attempt, or the one that a broadcast addressed
    agent: str | None = None
    run: str | None = None  # that agent's run id, for as long as the job depends on it
    claim: str | None = None  # the id of the current attempt, until its agent reports or is lost
    result: Any = None
    error: str | None = None
    apart: dict[str, int] = {}  # the size of each field that has a key of its own
    finished_at: float | None = None  # Unix time


def key_of(prefix: str, *names: str) -> str:
    return prefix + "/".join(map(escape, names))


def record_key(agent: AgentKey) -> str:
    return key_of(AGENTS, *agent)


def prefix_of(kind: str, agent: AgentKey) -> str:
    """Return the prefix of an agent's REGIONS, SPECS or ANNOUNCEMENTS."""
    return key_of(kind, *agent, "")


def escape(name: str) -> str:
    return name.replace("%", "%25").replace("/", "%2F")


def names_in(key: str, prefix: str) -> list[str]:
    parts = key.removeprefix(prefix).split("/")
    return [part.replace("%2F", "/").replace("%25", "%") for part in parts]
