"""Builds what the status page shows.

The server filters and ranks the rows, so a response stays small in a fleet of any size, and the
filter sees every link and the whole of each status. The work is paced, so that lookups stay fast.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

import msgspec

from ctrlplane._schema import dashboard as page
from ctrlplane._schema.events import Event, EventsRequest
from ctrlplane._schema.topology import LinkStatus
from ctrlplane._server.services.dashboard_rows import Fleet
from ctrlplane._server.services.pacing import paced
from ctrlplane._server.services.ranking import Ranking
from ctrlplane._server.services.registry import Registry
from ctrlplane._server.services.reports import Reports
from ctrlplane._server.services.topology_status import Links, all_links, sample, summarize
from ctrlplane._server.services.weight_versions import weight_versions
from ctrlplane._server.state.job_table import Job
from ctrlplane._server.state.topology_index import natural_order

T = TypeVar("T")
R = TypeVar("R")
ScopeFilter = Callable[[Iterable[str]], list[str]]  # It keeps the scopes that the reader may see.

_DEFAULT_ROWS = 100
_LINKS_DRAWN = 1500
_HOLDERS_NAMED = 24


class Dashboards:
    def __init__(self, registry: Registry, reports: Reports) -> None:
        self._registry, self._reports = registry, reports
        self._building = asyncio.Lock()  # Many open pages then cost lookups no more than one.

    async def build(self, request: page.DashboardRequest, visible: ScopeFilter) -> page.Dashboard:
        cache, history = self._registry.cache, self._registry.history.table
        async with self._building:
            members, runs = dict(cache.members(request.scope)), dict(history.runs(request.scope))
            fleet = await Fleet(self._reports, request.filter).load(members, runs)
            return await _Builder(self._registry, self._reports, request, fleet).dashboard(visible)


class _Rows(Generic[T]):
    """Counts the items of one table, and keeps the best of those that pass the filter."""

    def __init__(self, limit: int) -> None:
        self._ranking, self._total = Ranking[T](limit), 0

    def add(self, item: T, rank: float, matches: bool) -> None:
        self._total += 1
        if matches:
            self._ranking.add(item, rank)

    def listing(self) -> page.Listing[T]:
        return page.Listing(self._ranking.best(), self._ranking.count, self._total)

    async def listing_of(self, make_row: Callable[[T], R]) -> page.Listing[R]:
        rows = [make_row(item) async for item in paced(self._ranking.best())]
        return page.Listing(rows, self._ranking.count, self._total)


class _Builder:
    def __init__(
        self, registry: Registry, reports: Reports, request: page.DashboardRequest, fleet: Fleet
    ) -> None:
        self._registry, self._reports = registry, reports
        self._request, self._scope, self._fleet = request, request.scope, fleet
        self._places: dict[str, int] = {}  # of each alias, in natural order

    async def dashboard(self, visible: ScopeFilter) -> page.Dashboard:
        cache, fleet, chosen = self._registry.cache, self._fleet, self._request.alias
        nodes, agents = await self._agents()
        links = await all_links(cache, self._scope, fleet.reported, fleet.absent)
        down, up, in_focus = await self._links(links)
        drawn = [link for group in in_focus for link in sample(group, _LINKS_DRAWN)]
        topology = summarize(cache, self._scope, links, 1)
        active = visible(cache.scopes())
        lost = await self._lost()
        return page.Dashboard(
            scope=self._scope,
            now=time.time(),
            scopes=[
                *active,
                *sorted({*visible(self._registry.history.table.scopes())} - {*active}),
            ],
            active_scopes=len(active),
            counts={
                "live": len(fleet.members),
                "lost": lost.total,
                "missing": len(fleet.absent) - lost.total,
                "overdue": len(fleet.overdue),
            },
            job_counts={
                state: n for (scope, state), n in cache.jobs.counts.items() if scope == self._scope
            },
            topology=msgspec.structs.replace(
                topology, links=drawn if chosen is None else [*in_focus[0], *in_focus[1]]
            ),
            links_in_focus=sum(map(len, in_focus)),
            nodes=nodes,
            agents=agents,
            lost=lost,
            down=down,
            links=up,
            errors=await self._errors(),
            events=await self._events(),
            weights=await self._weights(),
            jobs=await self._jobs(),
            detail=None if chosen is None else await self._detail(chosen, in_focus),
        )

    def _limit(self, section: page.Section) -> int:
        return self._request.rows.get(section, _DEFAULT_ROWS)

    def _place(self, aliases: tuple[str, str]) -> int:
        one, other = (self._places.get(alias, 0) for alias in aliases)
        return one * len(self._places) + other

    async def _agents(self) -> tuple[list[tuple[str, str, bool]], page.Listing[page.AgentRow]]:
        """List the agents that are absent or overdue first, and the rest in natural order."""
        fleet, rows, nodes = self._fleet, _Rows[str](self._limit("agents")), []
        # Strings compare several times faster than lists of them, and the sort is not paced.
        order = {
            alias: "\0".join([*natural_order(alias)[0], alias])
            async for alias in paced([*fleet.members, *fleet.absent])
        }
        async for place, alias in paced(enumerate(sorted(order, key=order.__getitem__))):
            self._places[alias], matches = place, fleet.matches([alias])
            nodes.append((alias, fleet.state_of(alias), matches))
            trouble = 2 * (alias in fleet.absent) + (alias in fleet.overdue)
            rows.add(alias, trouble * len(order) - place, matches)
        return nodes, await rows.listing_of(fleet.agent_row)

    async def _lost(self) -> page.Listing[page.AgentRow]:
        rows = _Rows[str](self._limit("lost"))
        async for alias, run in paced(self._fleet.absent.items()):
            if run.lost is not None:
                rows.add(alias, run.lost.time, self._fleet.matches([alias], run.lost.reason))
        return await rows.listing_of(self._fleet.agent_row)

    async def _links(
        self, links: Links
    ) -> tuple[page.Listing[LinkStatus], page.Listing[page.LinkRow], list[list[LinkStatus]]]:
        """Also return the mismatches and the healthy links that the selection or filter covers."""
        fleet, chosen = self._fleet, self._request.alias
        down, up = _Rows[LinkStatus](self._limit("down")), _Rows[LinkStatus](self._limit("links"))
        in_focus: list[list[LinkStatus]] = []
        for group in (links.mismatches, links.up):
            in_focus.append([])
            async for link in paced(group):
                matches = fleet.matches(link.agents, link.transport, link.encryption, link.reason)
                if matches if chosen is None else chosen in link.agents:
                    in_focus[-1].append(link)
                if link.state == "down":
                    down.add(link, -self._place(link.agents), matches)
                else:
                    up.add(link, self._rank(link) if matches else 0, matches)
        return down.listing(), await up.listing_of(fleet.link_row), in_focus

    def _rank(self, link: LinkStatus) -> float:
        """Put busy links first, and the idle ones after them in natural order."""
        if self._fleet.has_traffic(link) and (row := self._fleet.link_row(link)).mean_seconds:
            return row.mean_seconds if self._request.links_by == "latency" else sum(row.rates)
        return -self._place(link.agents)

    async def _errors(self) -> page.Listing[page.ErrorRow]:
        def of_agents() -> Iterator[list[page.ErrorRow]]:
            for alias, report in self._fleet.reported.items():
                yield [
                    page.ErrorRow(alias, peer, kind, count)
                    for peer, traffic in report.traffic.items()
                    for kind, count in traffic.errors.items()
                ]

        rows = _Rows[page.ErrorRow](self._limit("errors"))
        async for errors in paced(of_agents()):
            for it in errors:
                rows.add(it, it.count, self._fleet.matches([it.alias, it.peer], it.kind))
        return rows.listing()

    async def _events(self) -> page.Listing[Event]:
        rows = _Rows[Event](self._limit("events"))
        async for it in paced(self._registry.history.table.events(self._scope)):
            texts = it.kind, it.host, it.transport, it.reason
            rows.add(it, it.time, self._fleet.matches([it.alias, it.peer], *texts))
        return rows.listing()

    async def _weights(self) -> page.Listing[page.VersionRow]:
        rows = _Rows[page.VersionRow](self._limit("weights"))
        versions = await weight_versions(self._registry.announcements, self._scope)
        async for (name, number), it in paced(sorted(versions.items(), key=lambda it: it[0])):
            groups = [
                await self._holders(aliases, f"{name} {number}")
                for aliases in (it.publishers, it.complete, it.fetching)
            ]
            row = page.VersionRow(name, number, it.problem, *groups)
            rows.add(row, 0, any(group.aliases for group in groups))
        return rows.listing()

    async def _holders(self, aliases: list[str], version: str) -> page.Holders:
        named = Ranking[str](_HOLDERS_NAMED)
        async for alias in paced(aliases):
            if self._fleet.matches([alias], version):
                named.add(alias, -self._places.get(alias, 0))
        return page.Holders(named.best(), len(aliases))

    async def _jobs(self) -> page.Listing[page.JobRow]:
        """List the running jobs first, then the failed ones, and the latest of each kind first."""
        rows = _Rows[Job](self._limit("jobs"))
        async for job in paced(self._registry.cache.jobs.in_scope(self._scope)):
            it = job.stored
            matches = self._fleet.matches([it.agent], job.id, it.command, it.state, it.error)
            rows.add(job, {"running": 3, "failed": 2, "pending": 1}.get(it.state, 0), matches)
        return await rows.listing_of(_job_row)

    async def _detail(self, alias: str, links: list[list[LinkStatus]]) -> page.Detail:
        fleet, member = self._fleet, self._fleet.members.get(alias)
        rows = [fleet.link_row(link) for group in links async for link in paced(group)]
        rows.sort(key=lambda row: (row.link.state == "up", self._peer_place(alias, row.link)))
        return page.Detail(
            alias,
            fleet.agent_row(alias) if alias in self._places else None,
            None if member is None else self._reports.summary(member),
            rows,
            (await self._registry.history.latest(EventsRequest(self._scope, alias)))[::-1],
        )

    def _peer_place(self, alias: str, link: LinkStatus) -> int:
        return self._places.get(link.agents[link.agents[0] == alias], 0)


def _job_row(job: Job) -> page.JobRow:
    it = job.stored
    return page.JobRow(
        job.id, it.command, it.state, it.agent, it.attempts, it.error, it.finished_at
    )
