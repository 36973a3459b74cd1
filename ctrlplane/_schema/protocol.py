"""The messages of the HTTP API: request bodies, responses, failures and the lines of a watch."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ctrlplane._schema.errors import ControlPlaneError
from ctrlplane._schema.limits import (
    MAX_COMMAND_NAMES,
    MAX_CONCURRENCY,
    MAX_ERROR_LENGTH,
    MAX_SPECS,
    MAX_WAIT_SECONDS,
)
from ctrlplane._schema.models import (
    AgentRecord,
    Changes,
    Count,
    Order,
    Report,
    Resource,
    WatchBatch,
    Word,
)
from ctrlplane._schema.topology import Topology

# Every response has this header, so that a client can tell a control plane from another server.
API_HEADER = "Ctrlplane-Api"
API_VERSION = "1"
DEFAULT_PORT = 3000
DEFAULT_SCOPE = "default"
DEFAULT_LEASE_SECONDS = 10.0
DEFAULT_KEEP_SECONDS = 86_400.0  # how long a finished job is remembered

JobState = Literal["pending", "running", "succeeded", "failed", "cancelled"]
FINAL_STATES = ("succeeded", "failed", "cancelled")

Wait = Annotated[float, Meta(ge=0, le=MAX_WAIT_SECONDS)]
Concurrency = Annotated[int, Meta(ge=1, le=MAX_CONCURRENCY)]


class Caller(Struct, frozen=True):
    """The agent that sends a request. `owner` is a secret that only this run of the agent knows."""

    scope: str
    alias: str
    run: Word
    owner: Annotated[str, Meta(min_length=16, max_length=256)]
    # The agent raises its epoch when it gives up on a request. The server refuses edits from an
    # earlier epoch, so that a delayed request cannot undo a later one.
    epoch: Count = 0
    # This is the serial of the latest join, plus one for each update acknowledged since.
    serial: Count = 0

    def __repr__(self) -> str:
        return f"Caller({self.scope!r}, {self.alias!r})"


class JoinRequest(Struct, frozen=True):
    caller: Caller
    record: AgentRecord
    changes: Changes = Changes()
    replace: bool = False


class Beat(Struct, frozen=True):
    """The body of a heartbeat, and of a request to leave."""

    caller: Caller
    report: Report | None = None


class UpdateRequest(Struct, frozen=True):
    caller: Caller
    changes: Changes


class WatchRequest(Struct, frozen=True):
    caller: Caller
    everyone: bool = False
    # The agent accepts these commands while this watch lasts, and runs this many of each at once.
    commands: Annotated[dict[Word, Concurrency], Meta(max_length=MAX_COMMAND_NAMES)] = {}
    # The watch covers these aliases too, though no connection is declared.
    follow: Annotated[list[Word], Meta(max_length=MAX_SPECS)] = []


class RecordRequest(Struct, frozen=True):
    caller: Caller
    alias: str


class SearchRequest(Struct, frozen=True):
    scope: str = DEFAULT_SCOPE
    select: dict[str, str] = {}
    at_least: Count = 0
    wait: Wait = 0.0


class AnnouncementsRequest(Struct, frozen=True):
    topic: str
    scope: str = DEFAULT_SCOPE
    since: Word | None = None  # The server waits while this is the topic's tag.
    wait: Wait = 0.0


class FoundAnnouncements(Struct, frozen=True):
    by_peer: dict[str, Any]  # The values are in the order of their last changes.
    tag: str


class TopologyRequest(Struct, frozen=True):
    topology: Topology
    scope: str = DEFAULT_SCOPE


class OrderRequest(Struct, frozen=True):
    alias: str
    order: Order
    scope: str = DEFAULT_SCOPE


class SubmitRequest(Struct, frozen=True):
    id: str
    command: str
    args: Any = None
    to: str | None = None
    select: dict[str, str] = {}
    retries: Count = 0
    scope: str = DEFAULT_SCOPE


class BroadcastRequest(Struct, frozen=True):
    id: str
    command: str
    args: Any = None
    select: dict[str, str] = {}
    scope: str = DEFAULT_SCOPE


class JobRequest(Struct, frozen=True):
    id: str
    scope: str = DEFAULT_SCOPE
    wait: Wait = 0.0


class FinishRequest(Struct, frozen=True):
    caller: Caller
    id: str
    claim: Word
    result: Any = None
    error: Annotated[str, Meta(max_length=MAX_ERROR_LENGTH)] | None = None


class JobView(Struct, frozen=True):
    id: str
    command: str
    state: JobState
    attempts: int
    agent: str | None  # the alias of the agent that had the latest attempt
    result: Any
    error: str | None
    to: str | None = None


class FoundJob(Struct, frozen=True):
    job: JobView | None


class FoundRecord(Struct, frozen=True):
    record: AgentRecord | None


class FoundResource(Struct, frozen=True):
    resource: Resource | None


class Done(Struct, frozen=True):
    """An empty response."""


class Failure(Struct, frozen=True):
    error: str
    message: str

    @classmethod
    def of(cls, error: ControlPlaneError) -> "Failure":
        return cls(error._code, str(error))

    def exception(self) -> ControlPlaneError:
        return _ERROR_BY_CODE.get(self.error, ControlPlaneError)(self.message)


class WatchLine(Struct, frozen=True, omit_defaults=True):
    """One line of a watch. With neither field it is a keep-alive; a failure is the last line."""

    batch: WatchBatch | None = None
    failure: Failure | None = None


_ERROR_BY_CODE = {error._code: error for error in ControlPlaneError.__subclasses__()}
