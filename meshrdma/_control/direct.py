"""The presence of an agent that has no control plane."""

import secrets
from collections.abc import Callable, Collection, Mapping

from msgspec import structs

from ctrlplane import Client
from ctrlplane._schema.models import AgentRecord, ConnectionSpec, Region, Report, Task, WatchBatch
from meshrdma._base import network
from meshrdma._base.event_loop import EventLoop
from meshrdma._errors import MeshError


class Direct:
    """Implements `Presence`. It keeps the agent's own record, tells nobody, and lists nobody."""

    has_control_plane = False
    record: AgentRecord
    lease = 0.0
    trouble: str | None = None

    def __init__(self) -> None:
        self.run = secrets.token_hex(16)

    @property
    def client(self) -> Client:
        raise _needs_control_plane("listing agents, their regions or their announcements")

    def own_address(self, deadline: float) -> str:
        return network.outward_address()

    def join(self, record: AgentRecord, *, replace: bool, deadline: float) -> str:
        self.record = record
        return self.record.alias

    def publish_record(self, **fields: object) -> None:
        self.record = structs.replace(self.record, **fields)

    def fetch_record(self, alias: str) -> AgentRecord | None:
        return None

    def publish_announcement(self, topic: str, value: object) -> int:
        raise _needs_control_plane("announcing")

    def set_commands(self, commands: dict[str, int]) -> None:
        raise _needs_control_plane("taking commands")

    def report_result(self, task: Task, result: object, error: str | None) -> None:
        raise _needs_control_plane("taking commands")

    # The rest have nothing to do, because peers learn all that they need over their links.

    def start(
        self,
        event_loop: EventLoop,
        on_views: Callable[[WatchBatch], object],
        on_evicted: Callable[[MeshError], object],
        make_report: Callable[[], Report],
    ) -> None:
        pass

    def leave(self) -> None:
        pass

    def close(self) -> None:
        pass

    def follow_everyone(self) -> None:
        pass

    def follow(self, aliases: Collection[str]) -> None:
        pass

    def publish_regions(self, regions: Mapping[str, Region | None]) -> int:
        return 0

    def publish_spec(self, alias: str, spec: ConnectionSpec | None) -> None:
        pass

    def is_published(self, version: int) -> bool:
        return True

    def await_published(self, version: int) -> None:
        pass

    def report_soon(self, delay: float = 0.0) -> None:
        pass


def _needs_control_plane(what: str) -> MeshError:
    """This is no `ControlPlaneError`, which callers take for an outage and wait out."""
    return MeshError(
        f"{what} needs a control plane, and a direct agent has none; use start_peer_agent"
    )
