"""One agent's standing with the control plane. Internal: meshrdma's agent is the only user."""

import secrets
import weakref
from typing import TypeVar

from ctrlplane._client.client import Client
from ctrlplane._client.watch import Watch
from ctrlplane._schema.arguments import check_name
from ctrlplane._schema.errors import LeaseLost, Unreachable
from ctrlplane._schema.models import AgentRecord, Changes, Joined, Report, Task, WatchBatch
from ctrlplane._schema.protocol import (
    Beat,
    Caller,
    FinishRequest,
    FoundRecord,
    JoinRequest,
    UpdateRequest,
    WatchRequest,
)

__all__ = ["Joined", "Membership", "Watch", "WatchBatch"]

T = TypeVar("T")

_LEAST_SILENCE = 1.0  # with a very short lease, a busy server would pass for a dead one
_SECONDS_PER_REGION = 1e-3


class Membership:
    """Thread-safe. It starts no threads and repeats no edit; `timeout` bounds each request."""

    def __init__(self, client: Client, *, timeout: float) -> None:
        self._client = client
        self._pool = client._pool
        self._timeout = timeout
        self.replicas = len(self._pool.endpoints)
        self._owner = secrets.token_hex(32)
        self._epoch = 0
        self._standing: tuple[Joined, str] | None = None  # the last join, and its run
        self._watches: set[weakref.ref[Watch]] = set()

    def join(self, record: AgentRecord, changes: Changes, *, replace: bool = False) -> Joined:
        """Claim `record.alias` (if empty, a new name) and publish exactly `changes`.

        May be repeated. Raises AliasTaken if another live run holds the alias, unless `replace`.
        """
        caller = Caller(self._client.scope, record.alias, record.run, self._owner, self._epoch)
        joined = self._edit("/v1/join", JoinRequest(caller, record, changes, replace), Joined)
        self._standing = (joined, record.run)
        return joined

    def heartbeat(self, report: Report | None = None) -> None:
        """Give the lease a full term. Raises LeaseLost or Replaced."""
        self._pool.call("/v1/heartbeat", Beat(self._caller(), report), Joined, self._timeout_for(0))

    def update(self, changes: Changes) -> None:
        """Apply all of `changes` or none; readers see them once this returns."""
        self._edit("/v1/update", UpdateRequest(self._caller(), changes), object)

    def leave(self, timeout: float, report: Report | None = None) -> None:
        """Withdraw the record, regions and wishes, if they are still this agent's."""
        if self._standing is not None:
            self._pool.call("/v1/leave", Beat(self._caller(), report), object, timeout)

    def lookup(self, alias: str) -> AgentRecord | None:
        path = self._client._path("/v1/record", alias=check_name("alias", alias))
        return self._pool.call(path, None, FoundRecord, self._timeout_for(0)).record

    def finish(self, task: Task, result: object, error: str | None) -> None:
        """Report how a command ended. May be repeated."""
        request = FinishRequest(self._caller(), task.id, task.claim, result, error)
        self._pool.call("/v1/jobs/finish", request, object, self._timeout_for(0))

    def watch(self, *, everyone: bool, commands: dict[str, int] | None = None) -> Watch:
        """Follow its duties, and the aliases that it should link to or `everyone` in its scope.

        When its last watch drops, an agent has one second to watch again or send a heartbeat.
        """

        def begin() -> tuple[WatchRequest, float]:
            self._pool.check_open()
            joined, _ = self._joined()
            request = WatchRequest(self._caller(), everyone, commands or {})
            return request, max(joined.lease, _LEAST_SILENCE)

        watch = Watch(self._pool, begin, self._timeout_for(0))
        self._watches.add(weakref.ref(watch, self._watches.discard))
        return watch

    def descriptors(self) -> list[int]:
        """The open sockets of the client and the watches. Takes no lock, for use after a fork."""
        found = self._pool.sockets.descriptors()
        for reference in self._watches.copy():
            if (watch := reference()) is not None:
                found += watch.descriptors()
        return found

    def _edit(self, path: str, body: JoinRequest | UpdateRequest, model: type[T]) -> T:
        regions = len(body.changes.regions)
        try:
            return self._pool.call_once(path, body, model, self._timeout_for(regions))
        except Unreachable:
            # The request may yet arrive. The server drops it if a later epoch got there first.
            self._epoch = max(self._epoch, body.caller.epoch + 1)
            raise

    def _timeout_for(self, regions: int) -> float:
        """A frozen replica must be given up while there is time to renew the lease at another."""
        if self.replicas == 1 or self._standing is None:
            return self._timeout
        brief = min(max(self._standing[0].lease / 4, _LEAST_SILENCE), self._timeout)
        return brief + regions * _SECONDS_PER_REGION

    def _joined(self) -> tuple[Joined, str]:
        if self._standing is None:
            raise LeaseLost("this agent has not joined the control plane; join first")
        return self._standing

    def _caller(self) -> Caller:
        joined, run = self._joined()
        return Caller(self._client.scope, joined.alias, run, self._owner, self._epoch)
