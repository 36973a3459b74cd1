"""What the status page asks for and shows. Only the page uses these, so they may change."""

from typing import Annotated, Generic, Literal, TypeVar

from msgspec import Meta, Struct

from ctrlplane._schema.events import Event
from ctrlplane._schema.models import AgentSummary, Host, Load
from ctrlplane._schema.protocol import DEFAULT_SCOPE, JobState
from ctrlplane._schema.topology import LinkStatus, TopologyStatus

T = TypeVar("T")

Section = Literal["agents", "lost", "down", "links", "errors", "events", "weights", "jobs"]


class DashboardRequest(Struct, frozen=True):
    scope: str = DEFAULT_SCOPE
    filter: Annotated[str, Meta(max_length=1024)] = ""  # terms between spaces; all must match
    alias: str | None = None  # the selected agent
    links_by: Literal["latency", "rate"] = "latency"
    rows: dict[Section, Annotated[int, Meta(ge=1, le=100_000)]] = {}  # the most to list


class Listing(Struct, Generic[T], frozen=True):
    rows: list[T]
    matching: int  # how many pass the filter
    total: int


class Flow(Struct, frozen=True):
    """An agent's bytes so far, and its current rates in bytes a second."""

    fetched: int  # It read these from peers.
    served: int  # Peers read these from it.
    written: int  # It wrote these to peers.
    received: int  # Peers wrote these to it.
    rate_in: float
    rate_out: float
    errors: int


class AgentRow(Struct, frozen=True):
    alias: str
    # It is an AgentState, or "lost", or "missing" while the agent still has time to come back.
    state: str
    host: Host
    labels: dict[str, str]
    lost: Event | None = None
    # Only a live agent has the rest.
    overdue_age: float | None = None  # the age of its report, if that is out of date
    nics: dict[str, bool] = {}  # whether each is available
    gpus: int = 0
    load: Load | None = None
    flow: Flow | None = None
    status: str = ""  # the start of its JSON, or the part that the filter has found


class LinkRow(Struct, frozen=True):
    link: LinkStatus
    # Each pair has the bytes from the first agent to the second, and then those the other way.
    rates: tuple[float, float]
    moved: tuple[int, int]
    transfer_rate: float
    mean_seconds: float | None  # None means that no transfer has succeeded lately.
    p99_seconds: float | None
    errors: dict[str, int]
    overdue_age: float | None  # If an end's report is out of date, its rates are left out.


class ErrorRow(Struct, frozen=True):
    alias: str
    peer: str
    kind: str
    count: int


class Holders(Struct, frozen=True):
    aliases: list[str]  # the first few, or those that the filter has found
    count: int


class VersionRow(Struct, frozen=True):
    name: str
    number: int
    problem: str | None  # why readers cannot fetch it
    publishers: Holders
    complete: Holders  # the readers that offer all that they wanted
    fetching: Holders


class JobRow(Struct, frozen=True):
    id: str
    command: str
    state: JobState
    agent: str | None
    attempts: int
    error: str | None
    finished_at: float | None


class Detail(Struct, frozen=True):
    """The selected agent. The filter does not apply to it."""

    alias: str
    row: AgentRow | None
    summary: AgentSummary | None
    links: list[LinkRow]
    events: list[Event]


class Dashboard(Struct, frozen=True):
    scope: str
    now: float
    scopes: list[str]  # Those that have agents, a topology or jobs come first.
    active_scopes: int
    counts: dict[str, int]  # agents that are "live", "lost", "missing" and "overdue"
    job_counts: dict[str, int]  # by state
    topology: TopologyStatus  # Its links are the ones to draw.
    links_in_focus: int  # how many links that is a sample of
    nodes: list[tuple[str, str, bool]]  # each agent's alias and state, and whether it matches
    agents: Listing[AgentRow]
    lost: Listing[AgentRow]
    down: Listing[LinkStatus]
    links: Listing[LinkRow]
    errors: Listing[ErrorRow]
    events: Listing[Event]
    weights: Listing[VersionRow]
    jobs: Listing[JobRow]
    detail: Detail | None
