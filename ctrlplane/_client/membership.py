"""The requests that an agent makes for itself. Only meshrdma's agent uses them."""

import secrets
import weakref
from collections.abc import Collection
from typing import TypeVar

from msgspec import structs

from ctrlplane._client.client import Client
from ctrlplane._client.watch import Watch
from ctrlplane._schema.arguments import check_name
from ctrlplane._schema.errors import LeaseLost, Unreachable
from ctrlplane._schema.models import AgentRecord, Changes, Joined, Report, Task, WatchBatch
from ctrlplane._schema.pair_keys import run_of
from ctrlplane._schema.protocol import (
    Beat,
    Caller,
    FinishRequest,
    FoundRecord,
    JoinRequest,
    RecordRequest,
    UpdateRequest,
    WatchRequest,
)

__all__ = ["Membership", "Watch", "WatchBatch"]

T = TypeVar("T")

_MIN_READ_TIMEOUT = 1.0  # Without a minimum, a very short lease would make a busy server look dead.
_SECONDS_PER_REGION = 1e-3  # the extra time that an edit gets for each region in it


class Membership:
    """One agent's membership of a scope, from joining to leaving.

    Any thread may call it. It starts no threads and never repeats an edit. `timeout` limits each
    request.
    """

    def __init__(self, client: Client, *, timeout: float) -> None:
        self._client = client
        self._pool = client._pool
        self._timeout = timeout
        self.replicas = len(self._pool.endpoints)
        self._owner = secrets.token_hex(32)
        self.run = run_of(self._owner)
        self._epoch = self._serial = 0
        self._last_join: Joined | None = None
        self._watches: set[weakref.ref[Watch]] = set()

    def join(self, record: AgentRecord, changes: Changes, *, replace: bool = False) -> Joined:
        """Claim `record.alias`, or a new name if that is empty, and publish exactly `changes`.

        The call may be repeated. It raises AliasTaken if another live run has the alias, unless
        `replace` is true. The record is published with this membership's `run`.
        """
        caller, record = self._caller_as(record.alias), structs.replace(record, run=self.run)
        joined = self._edit("/v1/join", JoinRequest(caller, record, changes, replace), Joined)
        self._last_join, self._serial = joined, joined.serial
        return joined

    def heartbeat(self, report: Report | None = None) -> None:
        """Renew the lease, or raise LeaseLost or Replaced if the agent has lost its alias."""
        self._pool.call("/v1/heartbeat", Beat(self._caller(), report), Joined, self._timeout_for(0))

    def update(self, changes: Changes) -> None:
        """Apply all of `changes` or none; readers see them once this returns."""
        self._edit("/v1/update", UpdateRequest(self._caller(), changes), object)
        self._serial += 1

    def leave(self, timeout: float, report: Report | None = None) -> None:
        """Withdraw everything that the agent has published, if it still has its alias."""
        if self._last_join is not None:
            self._pool.call("/v1/leave", Beat(self._caller(), report), object, timeout)

    def lookup(self, alias: str) -> AgentRecord | None:
        """Return an agent's record, with the key that this run dials it with."""
        request = RecordRequest(self._caller(), check_name("alias", alias))
        return self._pool.call("/v1/record", request, FoundRecord, self._timeout_for(0)).record

    def finish(self, task: Task, result: object, error: str | None) -> None:
        """Report how a command ended. The call may be repeated."""
        request = FinishRequest(self._caller(), task.id, task.claim, result, error)
        self._pool.call("/v1/jobs/finish", request, object, self._timeout_for(0))

    def watch(
        self,
        *,
        everyone: bool,
        commands: dict[str, int] | None = None,
        follow: Collection[str] = (),
    ) -> Watch:
        """Follow the agent's directives, and the aliases that it should link to, and `follow`.

        With `everyone`, the watch covers every alias in the scope. `commands` maps each command
        that the agent accepts to its concurrency. When its last watch drops, an agent has one
        second to watch again or send a heartbeat.
        """

        def begin() -> tuple[WatchRequest, float]:
            self._pool.check_open()
            joined = self._joined()
            request = WatchRequest(self._caller(), everyone, commands or {}, list(follow))
            return request, max(joined.lease, _MIN_READ_TIMEOUT)

        watch = Watch(self._pool, begin, self._timeout_for(0))
        self._watches.add(weakref.ref(watch, self._watches.discard))
        return watch

    def descriptors(self) -> list[int]:
        """List the open sockets of the client and the watches.

        This takes no lock, so a forked child may call it.
        """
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
        """Return a request's timeout.

        With replicas it is short, so that the agent gives up on a frozen one while there is still
        time to renew the lease at another.
        """
        if self.replicas == 1 or self._last_join is None:
            return self._timeout
        brief = min(max(self._last_join.lease / 4, _MIN_READ_TIMEOUT), self._timeout)
        return brief + regions * _SECONDS_PER_REGION

    def _joined(self) -> Joined:
        if self._last_join is None:
            raise LeaseLost("this agent has not joined the control plane; join first")
        return self._last_join

    def _caller(self) -> Caller:
        return self._caller_as(self._joined().alias)

    def _caller_as(self, alias: str) -> Caller:
        return Caller(self._client.scope, alias, self.run, self._owner, self._epoch, self._serial)
