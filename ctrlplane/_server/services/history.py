"""Records joins, leaves, losses and link failures in the store, and keeps that history bounded.

A join, a leave or a drop adds its event to the commit that it makes anyway. The key of an alias's
run has no lease, so a run whose agent has gone shows that a lease has ended. A background task
records those losses. Each of its writes is conditional, so only one replica records an event.
"""

import asyncio
import itertools
import logging
import secrets
import time
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from ctrlplane._schema.events import Event, EventKind, EventsRequest
from ctrlplane._schema.limits import MAX_WORD_LENGTH
from ctrlplane._schema.models import AgentRecord, Host, LinkFailure
from ctrlplane._server.services.pacing import paced
from ctrlplane._server.services.ranking import Ranking
from ctrlplane._server.services.waiting import wait_for
from ctrlplane._server.state import keys
from ctrlplane._server.state.cache import Observer, StateCache
from ctrlplane._server.state.history_table import HistoryTable, Run
from ctrlplane._server.state.keys import AgentKey, StoredRun
from ctrlplane._server.state.member import Member
from ctrlplane._server.store.interface import ABSENT, Delete, Put, Store, StoreError, Write

LOST_SECONDS = 3600.0  # how long a lost agent stays in view
MOST_KEPT = 10_000  # of lost agents, of past runs and of link failures, over all scopes

_BATCH = 20  # Each item takes up to two writes, and etcd commits 50 at once.
_PAUSE_SECONDS = 0.002  # between batches, so that a mass loss leaves time for requests
_RETRY_SECONDS = 1.0
_REJOIN_SECONDS = 2.0  # Agents try a control plane that is down at least once a second.
_LABEL_CHARACTERS = 1024

_log = logging.getLogger("ctrlplane")


@dataclass(slots=True)
class Edit:
    """The conditions and the writes that history adds to a commit."""

    expect: dict[str, int] = field(default_factory=dict)
    writes: list[Write] = field(default_factory=list)


class History(Observer):
    def __init__(self, store: Store, cache: StateCache, term: float) -> None:
        self.table = HistoryTable(cache, self._check)
        self._store, self._cache = store, cache
        self._orphans: OrderedDict[AgentKey, None] = OrderedDict()  # runs whose agents have gone
        self._unwritten: OrderedDict[str, Event] = OrderedDict()  # link failures, by key
        # etcd ends leases while no server runs, so their agents first get time to join again.
        self._judges_from = time.monotonic() + max(term, _REJOIN_SECONDS) * store.is_shared
        self._wakeup = asyncio.Event()
        cache.observers.append(self)

    def joining(self, agent: AgentKey, record: AgentRecord, identity: str, term: float) -> Edit:
        key, run = _run_key(agent), self.table.run(agent)
        edit = Edit({key: run.revision if run else ABSENT})
        host = Host(record.host.address[:MAX_WORD_LENGTH], record.host.name[:MAX_WORD_LENGTH])
        reason = "it started"
        if run is not None:
            old, events = run.stored, run.stored.events
            if old.lost is not None:
                is_same = old.identity == identity
                reason = "the same run came back" if is_same else "it restarted after a loss"
            elif old.identity == identity:
                return edit  # It joins again, as after a restart of the server.
            elif self._is_orphan(agent):
                events.append(_lease_ran_out(old))
                reason = "it restarted after a loss"
            else:
                events.append(_ending(old, "replaced", f"a run on {host.name!r} took its alias"))
                reason = "it took the alias from another run"
            edit.writes.append(_archive(agent, events))
        joined = Event(time.time(), "joined", agent.alias, host.name, reason)
        new = StoredRun(identity, term, host, _some_labels(record.labels), joined)
        edit.writes.append(Put(key, msgspec.json.encode(new)))
        return edit

    def leaving(self, member: Member) -> Edit:
        edit = Edit()
        if (run := self._run_of(member)) is not None:
            order = f" after the order to {member.order}" if member.order else ""
            left = _ending(run.stored, "left", f"it shut down{order}")
            _retire(edit, member.agent_key, run, [run.stored.joined, left])
        return edit

    def dropping(self, member: Member) -> Edit:
        edit = Edit()
        if (run := self._run_of(member)) is not None:
            reason = (
                "its connection to the control plane closed, and it did not come back; "
                "it was killed, has crashed or is cut off"
            )
            _mark_lost(edit, member.agent_key, run, _ending(run.stored, "lost", reason))
        return edit

    def note_failures(self, member: Member, failures: Iterable[LinkFailure]) -> None:
        """Queue link failures for the store, so that the heartbeat does not wait for it."""
        scope, alias = member.agent_key
        for it in failures:
            key = keys.key_of(keys.LINK_FAILURES, scope, f"{member.identity[:16]}-{it.serial}")
            at, host = time.time() - it.age, member.record.host.name[:MAX_WORD_LENGTH]
            event = Event(at, "link-failed", alias, host, it.reason, it.peer, it.transport)
            self._unwritten[key] = event
            if len(self._unwritten) > MOST_KEPT:
                self._unwritten.popitem(last=False)
            self._wakeup.set()

    async def latest(self, request: EventsRequest) -> list[Event]:
        """Return the latest events, oldest first."""
        ranking = Ranking[Event](request.limit)
        async for event in paced(self.table.events(request.scope)):
            if request.alias is None or request.alias in (event.alias, event.peer):
                ranking.add(event, event.time)
        return ranking.best()[::-1]

    async def run(self) -> None:
        while True:
            self._wakeup.clear()
            edit = self._excess() or self._expiries() or self._losses() or self._link_failures()
            if edit is None:
                await wait_for(self._wakeup, self._time_to_next_task())
                continue
            try:
                # Whether or not it succeeds, the table then shows what is left to do.
                await self._store.commit(edit.expect, edit.writes)
            except StoreError as error:
                _log.warning("the history is held up: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)
            await asyncio.sleep(_PAUSE_SECONDS)

    def agent_changed(self, agent: AgentKey, old: Member | None, new: Member | None) -> None:
        self._check(agent)

    def _check(self, agent: AgentKey | None) -> None:
        if agent is not None and self._is_orphan(agent):
            self._orphans[agent] = None
        elif agent is not None:
            self._orphans.pop(agent, None)
        if agent is None or agent in self._orphans or agent in self.table.lost:
            self._wakeup.set()

    def _is_orphan(self, agent: AgentKey) -> bool:
        run = self.table.run(agent)
        return run is not None and run.stored.lost is None and not self._cache.member(agent)

    def _run_of(self, member: Member) -> Run | None:
        run = self.table.run(member.agent_key)
        return run if run is not None and run.stored.identity == member.identity else None

    def _losses(self) -> Edit | None:
        if not self._orphans or time.monotonic() < self._judges_from:
            return None
        edit = Edit()
        for agent in itertools.islice(self._orphans, _BATCH):
            run = self.table.runs(agent.scope)[agent.alias]
            edit.expect[keys.record_key(agent)] = ABSENT
            _mark_lost(edit, agent, run, _lease_ran_out(run.stored))
        return edit

    def _link_failures(self) -> Edit | None:
        edit = Edit()
        while self._unwritten and not edit.writes:
            for key in list(itertools.islice(self._unwritten, _BATCH)):
                if key in self.table.link_failures.scopes:
                    del self._unwritten[key]
                else:
                    edit.expect[key] = ABSENT
                    edit.writes.append(Put(key, msgspec.json.encode([self._unwritten[key]])))
        return edit if edit.writes else None

    def _expiries(self) -> Edit | None:
        edit, lost = Edit(), self.table.lost
        for index, (agent, lost_at) in enumerate(itertools.islice(lost.items(), _BATCH)):
            if time.time() - lost_at >= LOST_SECONDS or len(lost) - index > MOST_KEPT:
                run = self.table.runs(agent.scope)[agent.alias]
                _retire(edit, agent, run, run.stored.events)
        return edit if edit.writes else None

    def _excess(self) -> Edit | None:
        # Waiting for a whole batch saves a commit for each event once a log is full.
        for log in (self.table.past_runs, self.table.link_failures):
            if len(log.scopes) >= MOST_KEPT + _BATCH:
                return Edit({}, [Delete(key) for key in itertools.islice(log.scopes, _BATCH)])
        return None

    def _time_to_next_task(self) -> float:
        lost_at = next(iter(self.table.lost.values()), time.time())
        delay = lost_at + LOST_SECONDS - time.time()
        return min(delay, self._judges_from - time.monotonic()) if self._orphans else delay


def _run_key(agent: AgentKey) -> str:
    return keys.key_of(keys.RUNS, *agent)


def _ending(run: StoredRun, kind: EventKind, reason: str) -> Event:
    # Another replica's clock may have timed the join.
    at = max(time.time(), run.joined.time)
    return Event(at, kind, run.joined.alias, run.host.name, reason)


def _lease_ran_out(run: StoredRun) -> Event:
    reason = (
        f"it sent no heartbeat for {run.term:g} s, so its lease ran out; "
        "it is frozen or cut off, or its host is down"
    )
    return _ending(run, "lost", reason)


def _mark_lost(edit: Edit, agent: AgentKey, run: Run, lost: Event) -> None:
    value = msgspec.json.encode(msgspec.structs.replace(run.stored, lost=lost))
    edit.expect[_run_key(agent)] = run.revision
    edit.writes.append(Put(_run_key(agent), value))


def _retire(edit: Edit, agent: AgentKey, run: Run, events: list[Event]) -> None:
    edit.expect[_run_key(agent)] = run.revision
    edit.writes += [Delete(_run_key(agent)), _archive(agent, events)]


def _archive(agent: AgentKey, events: list[Event]) -> Put:
    key = keys.key_of(keys.PAST_RUNS, agent.scope, secrets.token_hex(8))
    return Put(key, msgspec.json.encode(events))


def _some_labels(labels: dict[str, str]) -> dict[str, str]:
    sizes = itertools.accumulate(len(name) + len(value) for name, value in labels.items())
    return dict(itertools.islice(labels.items(), sum(size <= _LABEL_CHARACTERS for size in sizes)))
