"""Keeps the latest report of each agent, and running totals of their transfer counters.

Reports stay in memory. With a shared store, a replica also writes a report there for the other
replicas: at once if its state, status or links have changed, and otherwise every _SHARE_SECONDS.
Changed traffic goes sooner, as far as _TRAFFIC_SHARES_PER_SECOND allows in a scope of that size.
"""

import time
from collections import OrderedDict
from dataclasses import dataclass

import msgspec

from ctrlplane._schema.counters import combine
from ctrlplane._schema.json_values import plain_json
from ctrlplane._schema.limits import MAX_STATUS_BYTES
from ctrlplane._schema.models import AgentState, AgentSummary, Counters, Report
from ctrlplane._schema.reports import fitted
from ctrlplane._server.services.history import History
from ctrlplane._server.services.served import Served
from ctrlplane._server.services.validation import as_rejection
from ctrlplane._server.state import keys
from ctrlplane._server.state.cache import Observer, StateCache
from ctrlplane._server.state.keys import AgentKey
from ctrlplane._server.state.member import Member
from ctrlplane._server.store.interface import Entry, Put, Store

_SHARE_SECONDS = 15.0
_TRAFFIC_SHARES_PER_SECOND = 100
_DEPARTED_REMEMBERED = 10_000
_SCOPES_TOTALLED = 10_000
_NO_REPORT = Report()


@dataclass(slots=True)
class _Latest:
    """An agent's latest report, and when and under which lease this replica last stored one."""

    report: Report = _NO_REPORT
    received_at: float = 0.0
    is_second_hand: bool = False  # It came through the store.
    has_unshared_traffic: bool = False
    shared_at: float = 0.0
    shared_lease: int | None = None


class Reports(Observer):
    def __init__(self, store: Store, cache: StateCache, history: History) -> None:
        self.served = Served(cache)
        self._store, self._cache, self._history = store, cache, history
        self._latest: dict[str, _Latest] = {}  # by identity
        # The key is a scope, or None for all of them. The one that grew longest ago is first.
        self._totals: OrderedDict[str | None, dict[str, Counters]] = OrderedDict()
        # These are the last counters of agents that have left. They keep an agent that loses its
        # lease and joins again from being counted twice.
        self._departed: OrderedDict[str, dict[str, Counters]] = OrderedDict()
        cache.observers.append(self)
        cache.handlers[keys.REPORTS] = self._on_key

    def of(self, member: Member) -> Report:
        """Return the member's latest report. Its serial is 0 if the member has sent none."""
        return (
            self._latest[member.identity].report if member.identity in self._latest else _NO_REPORT
        )

    def totals(self, scope: str | None) -> dict[str, Counters]:
        """Return the counters of a scope, or of all, by transport. Agents that have left count."""
        return self._totals.get(scope, {})

    def overdue_age(self, member: Member) -> float | None:
        """Return the age of the member's report if two later ones should have come by now."""
        if (latest := self._latest.get(member.identity)) is None:
            return None
        age = time.monotonic() - latest.received_at
        allowed = max(0.75 * member.term, 1.0) + _SHARE_SECONDS * latest.is_second_hand
        return age if age > allowed else None

    def state_of(self, member: Member) -> AgentState:
        state = self.of(member).state
        if member.order == "stop":
            return "stopped"
        return "draining" if member.order == "drain" and state == "running" else state

    def summary(self, member: Member) -> AgentSummary:
        return AgentSummary.of(member.record, self.of(member), self.state_of(member))

    async def receive(self, member: Member, report: Report) -> None:
        before = self.of(member)
        if report.status != before.status:
            with as_rejection():
                plain_json("the status", report.status, MAX_STATUS_BYTES)
        if (latest := self._record(member, report, is_second_hand=False)) is None:
            return
        seen = max((failure.serial for failure in before.failures), default=0)
        self._history.note_failures(member, (it for it in report.failures if it.serial > seen))
        if not self._store.is_shared:
            return
        latest.has_unshared_traffic |= before.traffic != report.traffic
        spacing = _SHARE_SECONDS
        if latest.has_unshared_traffic:
            agents = len(self._cache.members(member.agent_key.scope))
            spacing = min(spacing, agents / _TRAFFIC_SHARES_PER_SECOND)
        if (
            time.monotonic() - latest.shared_at > spacing
            or latest.shared_lease != member.lease
            or _urgent_fields(before) != _urgent_fields(report)
        ):
            latest.shared_lease = None  # If the write fails, the next heartbeat tries again.
            value = msgspec.json.encode(fitted(msgspec.structs.replace(report, failures=[])))
            write = Put(keys.key_of(keys.REPORTS, *member.agent_key), value, member.lease)
            if await self._store.commit(
                {keys.record_key(member.agent_key): member.revision}, [write]
            ):
                latest.shared_at, latest.shared_lease = time.monotonic(), member.lease
                latest.has_unshared_traffic = False

    async def receive_last(self, member: Member, report: Report) -> None:
        if (latest := self._latest.get(member.identity)) is not None and report.counters:
            latest.shared_lease = None  # The other replicas need the agent's final counts.
        await self.receive(member, report)

    def agent_changed(self, agent: AgentKey, old: Member | None, new: Member | None) -> None:
        has_left = old is not None and (new is None or new.identity != old.identity)
        if old is not None and has_left and (latest := self._latest.pop(old.identity, None)):
            self._departed[old.identity] = latest.report.counters
            if len(self._departed) > _DEPARTED_REMEMBERED:
                self._departed.popitem(last=False)

    def _on_key(self, names: list[str], entry: Entry | None) -> None:
        member = self._cache.member(AgentKey(*names))
        if entry is not None and member is not None and entry.lease == member.lease:
            report = msgspec.json.decode(entry.value, type=Report)
            if report.serial > self.of(member).serial:  # Otherwise this replica has written it.
                self._record(member, report, is_second_hand=True)

    def _record(self, member: Member, report: Report, *, is_second_hand: bool) -> _Latest | None:
        """Keep a report and add to the totals. Return None if the report is out of date."""
        current = self._cache.member(member.agent_key)
        if current is None or current.identity != member.identity:
            return None
        latest = self._latest.setdefault(member.identity, _Latest())
        if report.serial < latest.report.serial:
            return None
        counted = self._departed.pop(member.identity, latest.report.counters)
        for transport, now in report.counters.items():
            if now != (before := counted.get(transport, Counters())):
                self._add_to_totals(member.agent_key.scope, transport, combine(now, before, -1))
        self.served.count(member, report.traffic.values())
        latest.report, latest.received_at = report, time.monotonic()
        latest.is_second_hand = is_second_hand
        return latest

    def _add_to_totals(self, scope: str, transport: str, growth: Counters) -> None:
        for key in (scope, None):
            totals = self._totals.setdefault(key, {})
            totals[transport] = combine(totals.get(transport, Counters()), growth)
            self._totals.move_to_end(key)
        if len(self._totals) > _SCOPES_TOTALLED:
            self._totals.popitem(last=False)


def _urgent_fields(report: Report) -> object:
    return report.state, report.status, report.links
