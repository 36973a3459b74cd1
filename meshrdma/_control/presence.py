"""The interface through which an agent's record goes out and other agents' records come in.

`member.Member` implements it with a control plane, and `direct.Direct` without one.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Protocol

from ctrlplane import Client
from ctrlplane._schema.models import AgentRecord, ConnectionSpec, Region, Report, Task, WatchBatch
from meshrdma._base.event_loop import EventLoop
from meshrdma._errors import MeshError


class Presence(Protocol):
    """The program's threads may use `client`, `fetch_record` and the two `*_published` methods.

    The other methods may take a lock, so only the agent's own threads may call them.
    """

    has_control_plane: bool
    run: str  # the id of this run
    record: AgentRecord  # this agent's own, once it has joined
    lease: float  # the seconds for which an agent stays listed without a heartbeat
    trouble: str | None  # why the control plane is not up to date

    @property
    def client(self) -> Client: ...

    def own_address(self, deadline: float) -> str:
        """Return the address of this host that peers are most likely to reach."""

    def join(self, record: AgentRecord, *, replace: bool, deadline: float) -> str:
        """Claim the record's alias, and return it. A control plane makes one up if it is empty."""

    def start(
        self,
        event_loop: EventLoop,
        on_views: Callable[[WatchBatch], object],
        on_evicted: Callable[[MeshError], object],
        make_report: Callable[[], Report],
    ) -> None:
        """Begin to publish and to watch. The callbacks run on other threads, and must not block."""

    def leave(self) -> None:
        """Undo `join`, and as much of `start` as has succeeded."""

    def close(self) -> None:
        """Free what is left, once the event loop has stopped."""

    def fetch_record(self, alias: str) -> AgentRecord | None: ...

    def follow_everyone(self) -> None:
        """Watch every agent in the scope, and not only those that this agent should link to."""

    def follow(self, aliases: Collection[str]) -> None:
        """Watch these too, in place of the last call's. The watch begins again with a snapshot."""

    def publish_regions(self, regions: Mapping[str, Region | None]) -> int: ...

    def publish_announcement(self, topic: str, value: object) -> int: ...

    def publish_spec(self, alias: str, spec: ConnectionSpec | None) -> None: ...

    def publish_record(self, **fields: object) -> None: ...

    def is_published(self, version: int) -> bool: ...

    def await_published(self, version: int) -> None: ...

    def report_soon(self, delay: float = ...) -> None: ...

    def set_commands(self, commands: dict[str, int]) -> None: ...

    def report_result(self, task: Task, result: object, error: str | None) -> None: ...
