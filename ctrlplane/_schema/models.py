"""The data that agents and the control plane exchange as JSON.

Field names are part of the HTTP API and of the stored values, so they must not change. Where the
code uses another name, `field(name=...)` gives the one in JSON.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field, structs

from ctrlplane._schema.limits import (
    MAX_DIMENSIONS,
    MAX_DTYPE_LENGTH,
    MAX_REASON_LENGTH,
    MAX_SPECS,
    MAX_WORD_LENGTH,
)

Access = Literal["rw", "r", "none"]
Order = Literal["drain", "stop"]
AgentState = Literal["running", "draining", "drained", "stopped"]

# This label marks a short-lived diagnostic agent, which topologies and broadcasts leave out.
DIAGNOSTIC_LABEL = "meshrdma.visitor"
# These are the upper bounds of the latency buckets in seconds. csrc/link/stats.h has the same.
LATENCY_BOUNDS = tuple(4**power / 1e6 for power in range(13))
MOST_LINK_FAILURES = 256  # in one report

# These limits are checked when a message is decoded, and not when a model is constructed.
Word = Annotated[str, Meta(max_length=MAX_WORD_LENGTH)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Amount = Annotated[float, Meta(ge=0, le=1e18)]
Stride = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]


class Port(Struct, frozen=True, omit_defaults=True):
    port: int
    link_type: str  # "RoCE", "IB", "iWARP", "Ethernet" or "Loopback"
    state: str  # "ACTIVE", "DOWN", ...
    mtu: int | None = None
    lid: int | None = None
    gid: str | None = None
    gid_index: int | None = None
    gid_type: str | None = None
    netdev: str | None = None


class Nic(Struct, frozen=True, omit_defaults=True):
    name: str
    kind: Literal["rdma", "tcp"]
    health: Literal["AVAILABLE", "UNAVAILABLE"]
    ports: list[Port]
    numa_node: int | None = None
    reason: str | None = None  # why it is unavailable


class Host(Struct, frozen=True):
    address: str
    name: str


class Contact(Struct, frozen=True):
    """Where an agent accepts links, and the secret that a connecting peer must prove it knows.

    In a record that the server gives out, `secret` is the caller's pair key.
    """

    address: str
    port: int
    secret: str
    loopback: str = ""  # Agents that share a loopback interface have the same id here, if any.
    other_addresses: list[str] = []  # An agent that cannot tell which one peers reach lists these.

    def __repr__(self) -> str:
        return f"Contact({self.address!r}, {self.port})"


class Capabilities(Struct, frozen=True):
    cpus: Count = 0
    memory_bytes: Count = 0
    gpus: list[Word] = []  # the model name of each GPU


class AgentRecord(Struct, frozen=True):
    """What an agent publishes about itself when it joins."""

    alias: str
    run: str  # the run id, which differs for each start of an agent
    labels: dict[str, str]
    host: Host
    nics: list[Nic]
    transports: list[str]
    contact: Contact
    capabilities: Capabilities = Capabilities()


class Region(Struct, frozen=True, omit_defaults=True):
    """A registered region as other agents may see it. It holds no address and no memory key."""

    name: str
    nbytes: Count
    access: Access
    memory: Word = "host"
    dtype: Annotated[str, Meta(max_length=MAX_DTYPE_LENGTH)] | None = None
    shape: Annotated[list[Count], Meta(max_length=MAX_DIMENSIONS)] | None = None
    strides: Annotated[list[Stride], Meta(max_length=MAX_DIMENSIONS)] | None = None  # in bytes
    library: Word | None = None  # "torch" or "numpy", if the tensor came from one of them


class ConnectionSpec(Struct, frozen=True, omit_defaults=True):
    """A connection that one agent has declared. Devices are named from its point of view."""

    transport: Word | None = None
    local_device: Word | None = None
    peer_device: Word | None = None
    ib_port: Count = 1
    qp_num: Count = 1

    @property
    def names_a_path(self) -> bool:
        return bool(self.transport or self.local_device or self.peer_device)


class Changes(Struct, frozen=True, omit_defaults=True):
    """An atomic edit of what an agent has published. None removes an entry."""

    regions: dict[str, Region | None] = {}
    # The key is the peer's alias.
    specs: dict[str, ConnectionSpec | None] = field(default={}, name="wishes")
    announcements: dict[str, Any] = {}  # by topic


class PeerView(Struct, frozen=True):
    """The current state of one other alias, as a watching agent needs to know it."""

    alias: str
    record: AgentRecord | None  # None means that no agent has the alias.
    spec: ConnectionSpec | None = field(name="wish")  # what that agent declared to the watcher
    # This is the link that the topology wants between the two.
    from_topology: ConnectionSpec | None = field(default=None, name="planned")
    serial: Count = 0  # that agent's `Caller.serial`, or 0 if it is unknown


class Task(Struct, frozen=True):
    """One attempt at a command, given to one agent."""

    id: str
    claim: str  # a random id of this attempt
    command: str
    args: Any
    attempt: int
    cancelled: bool


class Directives(Struct, frozen=True):
    """Everything that is currently asked of an agent: an order, and the commands to run."""

    order: Order | None = None
    tasks: list[Task] = []


class WatchBatch(Struct, frozen=True):
    """One update of a watch."""

    snapshot: bool  # If this is true, `views` lists every alias that the watch covers.
    views: list[PeerView]
    directives: Directives | None = field(default=None, name="duties")  # None means unchanged.


class Joined(Struct, frozen=True):
    alias: str
    lease: float  # seconds without a heartbeat after which the agent is dropped
    serial: Count = 0  # of the join, for `Caller.serial`


class Counters(Struct, frozen=True):
    """The transfers that an agent has submitted over one transport, since it started."""

    reads: Count = 0
    writes: Count = 0
    bytes_read: Count = 0
    bytes_written: Count = 0
    errors: Annotated[dict[Word, Count], Meta(max_length=32)] = {}  # by exception class
    latency_seconds: Amount = 0.0
    # Each item counts the transfers in one bucket of LATENCY_BOUNDS. The last counts the slower
    # ones.
    latency_counts: Annotated[list[Count], Meta(max_length=len(LATENCY_BOUNDS) + 1)] = []


class Load(Struct, frozen=True):
    cpu_cores: Amount = 0.0  # the cores that the agent's process has recently been using
    resident_bytes: Count = 0
    commands: Count = 0
    regions: Count = 0
    registered_bytes: Count = 0


Encryption = Literal["all", "control", "none"]  # what a link encrypts


class LinkReport(Struct, frozen=True, omit_defaults=True, gc=False):
    transport: Word | None = None  # None means that the link is down.
    reason: Annotated[str, Meta(max_length=MAX_REASON_LENGTH)] | None = None
    encryption: Encryption | None = None  # None means that it is not reported.


class Recent(Struct, frozen=True, gc=False):
    """The transfers with one peer that have succeeded in the last few seconds."""

    read_rate: Amount  # in bytes a second
    write_rate: Amount
    transfer_rate: Amount  # in transfers a second
    mean_seconds: Amount
    # 99 % took at most this, which is one of LATENCY_BOUNDS. None means more than the last of them.
    p99_seconds: Amount | None


class Traffic(Struct, frozen=True, omit_defaults=True):
    """The transfers that an agent has submitted to one run of a peer."""

    run: Word
    bytes_read: Count = 0
    bytes_written: Count = 0
    errors: Annotated[dict[Word, Count], Meta(max_length=32)] = {}  # by exception class
    recent: Recent | None = None


class LinkFailure(Struct, frozen=True, gc=False):
    """A link that ended although neither of its agents meant it to."""

    serial: Count  # This rises with each failure of a run, which several reports repeat.
    peer: Word
    transport: Word
    reason: Annotated[str, Meta(max_length=MAX_REASON_LENGTH)]
    age: Annotated[float, Meta(ge=0, le=1e9)] = 0.0  # in seconds, since clocks may differ


class Report(Struct, frozen=True):
    """What an agent reports about itself in a heartbeat."""

    serial: Count = 0  # This rises with each report of a run, so that a late report can be ignored.
    state: AgentState = "running"
    status: dict[str, Any] = {}
    load: Load = Load()
    counters: Annotated[dict[Word, Counters], Meta(max_length=16)] = {}  # by transport
    links: Annotated[dict[Word, LinkReport], Meta(max_length=MAX_SPECS)] = {}  # by alias
    traffic: Annotated[dict[Word, Traffic], Meta(max_length=MAX_SPECS)] = {}  # by alias
    failures: Annotated[list[LinkFailure], Meta(max_length=MOST_LINK_FAILURES)] = []


class AgentSummary(Struct, frozen=True):
    """An agent as a listing shows it. It leaves out the contact, which holds a secret."""

    alias: str
    host: Host
    labels: dict[str, str]
    nics: list[Nic]
    transports: list[str]
    capabilities: Capabilities
    state: AgentState
    status: dict[str, Any]
    load: Load
    counters: dict[str, Counters]

    @classmethod
    def of(cls, record: AgentRecord, report: Report, state: AgentState) -> "AgentSummary":
        return AgentSummary(
            *(record.alias, record.host, record.labels, record.nics, record.transports),
            *(record.capabilities, state, report.status, report.load, report.counters),
        )


class Resource(AgentSummary, frozen=True):
    """An agent's summary together with its regions, as `get_resource` returns it."""

    memory_keys: list[str]
    regions: dict[str, Region]

    @classmethod
    def with_regions(cls, summary: AgentSummary, regions: dict[str, Region]) -> "Resource":
        return cls(**structs.asdict(summary), memory_keys=sorted(regions), regions=regions)
