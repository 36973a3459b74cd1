"""A snapshot of one scope's agents, from which the status page's rows are made and filtered."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Self

import msgspec

from ctrlplane._schema.dashboard import AgentRow, Flow, LinkRow
from ctrlplane._schema.models import AgentRecord, Report, Traffic
from ctrlplane._schema.topology import LinkStatus
from ctrlplane._server.services.pacing import paced
from ctrlplane._server.services.reports import Reports
from ctrlplane._server.state.history_table import Run
from ctrlplane._server.state.keys import StoredRun
from ctrlplane._server.state.member import Member

_STATUS_CHARACTERS = 120
_NO_TRAFFIC = Traffic("")


class Fleet:
    """It keeps its own references to members and reports, so the cache may change meanwhile."""

    def __init__(self, reports: Reports, filter: str) -> None:
        self.members: dict[str, Member] = {}
        self.absent: dict[str, StoredRun] = {}
        self.reported: dict[str, Report] = {}
        self.overdue: dict[str, float] = {}  # the age of each report that is out of date
        self.terms = frozenset(filter.casefold().split())
        self._reports = reports
        self._found: dict[str, frozenset[str]] = {}  # the terms that each agent matches
        self._rates = defaultdict[str, list[float]](lambda: [0.0, 0.0])  # in and out, by run

    async def load(self, members: dict[str, Member], runs: dict[str, Run]) -> Self:
        self.members = members
        async for alias, member in paced(members.items()):
            report = self.reported[alias] = self._reports.of(member)
            if (age := self._reports.overdue_age(member)) is not None:
                self.overdue[alias] = age
            else:
                self._add_rates(member.record.run, report.traffic.values())
            if self.terms:
                record = member.record
                hardware = [*(nic.name for nic in record.nics), *record.capabilities.gpus]
                self._search(alias, record, *hardware, _json(report.status))
        async for alias, run in paced(runs.items()):
            if alias not in members:
                self.absent[alias] = run.stored
                self._search(alias, run.stored)
        return self

    def matches(self, aliases: Iterable[str | None], *texts: str | None) -> bool:
        """Return whether each term is in one of a row's texts, or matches one of its agents."""
        if not (left := self.terms):
            return True
        aliases = [alias for alias in aliases if alias is not None]
        for alias in aliases:
            left -= self._found.get(alias, frozenset())
        own = " ".join(filter(None, (*aliases, *texts))).casefold()
        return all(term in own for term in left)

    def state_of(self, alias: str) -> str:
        if alias in self.members:
            return self._reports.state_of(self.members[alias])
        return "lost" if self.absent[alias].lost else "missing"

    def agent_row(self, alias: str) -> AgentRow:
        if (run := self.absent.get(alias)) is not None:
            return AgentRow(alias, self.state_of(alias), run.host, run.labels, run.lost)
        member, report = self.members[alias], self.reported[alias]
        record, counters = member.record, report.counters.values()
        served, (rate_in, rate_out) = self._reports.served.of(member), self._rates[record.run]
        flow = Flow(
            fetched=sum(each.bytes_read for each in counters),
            served=served.bytes_read,
            written=sum(each.bytes_written for each in counters),
            received=served.bytes_written,
            rate_in=rate_in,
            rate_out=rate_out,
            errors=sum(sum(each.errors.values()) for each in counters),
        )
        return AgentRow(
            *(alias, self.state_of(alias), record.host, record.labels),
            overdue_age=self.overdue.get(alias),
            nics={nic.name: nic.health == "AVAILABLE" for nic in record.nics},
            gpus=len(record.capabilities.gpus),
            load=report.load if report.serial else None,
            flow=flow if report.serial else None,
            status=self._excerpt(_json(report.status)) if report.status else "",
        )

    def has_traffic(self, link: LinkStatus) -> bool:
        one, other = link.agents
        return other in self.reported[one].traffic or one in self.reported[other].traffic

    def link_row(self, link: LinkStatus) -> LinkRow:
        one, other = link.agents
        forth, back = self._traffic(one, other), self._traffic(other, one)
        ends = [
            None if alias in self.overdue else traffic.recent
            for alias, traffic in ((one, forth), (other, back))
        ]
        reads, writes = (
            [it.read_rate if it else 0.0 for it in ends],
            [it.write_rate if it else 0.0 for it in ends],
        )
        active = [it for it in ends if it is not None and it.transfer_rate]
        transfer_rate = sum(it.transfer_rate for it in active)
        busy_seconds = sum(it.transfer_rate * it.mean_seconds for it in active)
        bounds = [it.p99_seconds for it in active if it.p99_seconds is not None]
        return LinkRow(
            link,
            rates=(writes[0] + reads[1], reads[0] + writes[1]),
            moved=(forth.bytes_written + back.bytes_read, forth.bytes_read + back.bytes_written),
            transfer_rate=transfer_rate,
            mean_seconds=busy_seconds / transfer_rate if active else None,
            p99_seconds=max(bounds) if bounds and len(bounds) == len(active) else None,
            errors={
                kind: forth.errors.get(kind, 0) + back.errors.get(kind, 0)
                for kind in forth.errors | back.errors
            },
            overdue_age=max(self.overdue.get(one, 0), self.overdue.get(other, 0)) or None,
        )

    def _traffic(self, alias: str, peer: str) -> Traffic:
        """Return what an agent has submitted to a peer, unless that was to an earlier run."""
        if alias not in self.reported:
            return _NO_TRAFFIC
        traffic, target = self.reported[alias].traffic.get(peer), self.members.get(peer)
        is_current = traffic and (target is None or target.record.run == traffic.run)
        return traffic if traffic and is_current else _NO_TRAFFIC

    def _add_rates(self, run: str, traffic: Iterable[Traffic]) -> None:
        for each in traffic:
            if (recent := each.recent) is not None:
                mine, theirs = self._rates[run], self._rates[each.run]
                mine[0] += recent.read_rate
                mine[1] += recent.write_rate
                theirs[0] += recent.write_rate
                theirs[1] += recent.read_rate

    def _search(self, alias: str, about: AgentRecord | StoredRun, *more: str) -> None:
        labels = [f"{name}={value}" for name, value in about.labels.items()]
        words = [alias, self.state_of(alias), about.host.name, about.host.address, *labels, *more]
        text = " ".join(words).casefold()
        self._found[alias] = frozenset(term for term in self.terms if term in text)

    def _excerpt(self, status: str) -> str:
        folded = status.casefold()
        at = max((folded.find(term) for term in self.terms), default=0)
        start = at - _STATUS_CHARACTERS // 4 if at > _STATUS_CHARACTERS // 2 else 0
        end = start + _STATUS_CHARACTERS
        return "…" * (start > 0) + status[start:end] + "…" * (end < len(status))


def _json(status: object) -> str:
    return msgspec.json.encode(status).decode()
