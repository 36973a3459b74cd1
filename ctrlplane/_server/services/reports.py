"""What agents say of themselves in heartbeats, and the fleet's running totals of their counters.

Reports stay in memory. Servers that share a store pass one on through it when its state, status or
links have changed, and otherwise now and then.
"""

import time
from collections import OrderedDict
from dataclasses import dataclass

import msgspec

from ctrlplane._schema.counters import combine
from ctrlplane._schema.limits import MAX_STATUS_BYTES
from ctrlplane._schema.models import AgentState, AgentSummary, Counters, LinkReport, Report
from ctrlplane._server.services.validation import valid_json
from ctrlplane._server.state import keys
from ctrlplane._server.state.cache import Fleet, Observer
from ctrlplane._server.state.keys import Seat
from ctrlplane._server.state.member import Member
from ctrlplane._server.store.interface import Entry, Put, Store

_SHARE_SECONDS = 15.0
_MOST_SHARED_BYTES = 2**20
_DEPARTED_REMEMBERED = 10_000
_SILENCE = Report()


@dataclass(slots=True)
class _Latest:
    report: Report = _SILENCE
    shared_at: float = 0.0
    shared_lease: int | None = None


class Reports(Observer):
    def __init__(self, store: Store, fleet: Fleet) -> None:
        self.totals: dict[str, Counters] = {}  # by transport; they include agents that have left
        self._store, self._fleet = store, fleet
        self._latest: dict[str, _Latest] = {}  # by identity
        # So that an agent whose lease lapses is not counted twice when it joins again.
        self._departed: OrderedDict[str, dict[str, Counters]] = OrderedDict()
        fleet.observers.append(self)
        fleet.handlers[keys.REPORTS] = self._on_key

    def of(self, member: Member) -> Report:
        """Its serial is 0 if there has been none."""
        return self._latest[member.identity].report if member.identity in self._latest else _SILENCE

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
            valid_json("the status", report.status, MAX_STATUS_BYTES)
        if (latest := self._take(member, report)) is None or not self._store.is_shared:
            return
        is_due = time.monotonic() - latest.shared_at > _SHARE_SECONDS
        if is_due or latest.shared_lease != member.lease or _gist(before) != _gist(report):
            latest.shared_lease = None  # until the write has succeeded
            write = Put(keys.key_of(keys.REPORTS, *member.seat), _shared(report), member.lease)
            if await self._store.commit({keys.agent_key(member.seat): member.revision}, [write]):
                latest.shared_at, latest.shared_lease = time.monotonic(), member.lease

    async def receive_last(self, member: Member, report: Report) -> None:
        if (latest := self._latest.get(member.identity)) is not None and report.counters:
            latest.shared_lease = None  # the other servers need its final counts
        await self.receive(member, report)

    def agent_changed(self, seat: Seat, old: Member | None, new: Member | None) -> None:
        has_left = old is not None and (new is None or new.identity != old.identity)
        if old is not None and has_left and (latest := self._latest.pop(old.identity, None)):
            self._departed[old.identity] = latest.report.counters
            if len(self._departed) > _DEPARTED_REMEMBERED:
                self._departed.popitem(last=False)

    def _on_key(self, names: list[str], entry: Entry | None) -> None:
        member = self._fleet.holder(Seat(*names))
        if entry is not None and member is not None and entry.lease == member.lease:
            self._take(member, msgspec.json.decode(entry.value, type=Report))

    def _take(self, member: Member, report: Report) -> _Latest | None:
        holder = self._fleet.holder(member.seat)
        if holder is None or holder.identity != member.identity:
            return None
        latest = self._latest.setdefault(member.identity, _Latest())
        if report.serial < latest.report.serial:
            return None
        counted = self._departed.pop(member.identity, latest.report.counters)
        for transport, now in report.counters.items():
            if now != (before := counted.get(transport, Counters())):
                growth = combine(now, before, -1)
                self.totals[transport] = combine(self.totals.get(transport, Counters()), growth)
        latest.report = report
        return latest


def _gist(report: Report) -> object:
    return report.state, report.status, report.links


def _shared(report: Report) -> bytes:
    """etcd limits a value, so a huge one goes without its reasons, or else without its links."""
    bare = {alias: LinkReport(link.transport) for alias, link in report.links.items()}
    for links in (report.links, bare, {}):
        value = msgspec.json.encode(msgspec.structs.replace(report, links=links))
        if len(value) <= _MOST_SHARED_BYTES:
            break
    return value
