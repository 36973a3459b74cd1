"""The HTTP routes. /openapi.json is generated from their types and docstrings.

A read first syncs the store, so that it sees what another replica has acknowledged.
A route that gives out pair keys, announcements or the results of jobs needs WRITE even if it
only reads, since those let a caller link or hold a program's own data.
"""

import functools
from typing import Any

from aiohttp import web
from msgspec import Struct

from ctrlplane._schema import protocol as wire
from ctrlplane._schema.dashboard import Dashboard, DashboardRequest
from ctrlplane._schema.events import Event, EventsRequest
from ctrlplane._schema.models import AgentSummary, Joined, Resource
from ctrlplane._schema.topology import Topology, TopologyStatus
from ctrlplane._schema.uploads import Part
from ctrlplane._server.http import openapi, page_files, streaming
from ctrlplane._server.http.access import Need, Permissions
from ctrlplane._server.http.routing import Routes
from ctrlplane._server.services import uploads
from ctrlplane._server.services.lease_keeper import keeping_lease
from ctrlplane._server.services.services import Services
from ctrlplane._server.services.topology_status import compare_links
from ctrlplane._server.state.keys import AgentKey
from ctrlplane._server.state.topology_index import natural_order

ROUTES = Routes()
page_files.add_to(ROUTES)

_LINKS_LISTED = 10_000
_LINKS_DRAWN = 1500


class Health(Struct):
    status: str


class Overview(Struct):
    scopes: list[str]
    agents: list[AgentSummary]
    topology: TopologyStatus
    jobs: dict[str, int]  # by state


# These routes only read.


@ROUTES.add("GET", "/healthz", Need.NOTHING)
async def health() -> Health:
    """Whether this server is running."""
    return Health("ok")


@ROUTES.add("GET", "/openapi.json", Need.NOTHING)
async def description() -> dict[str, Any]:
    """This document."""
    return _description()


@ROUTES.add("GET", "/metrics", Need.READ, media_type="text/plain")
async def metrics(services: Services, permissions: Permissions) -> web.Response:
    """The metrics of all agents that the token covers, for Prometheus."""
    headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
    return web.Response(body=services.metrics(permissions.scope).render(), headers=headers)


@ROUTES.add("GET", "/v1/overview", Need.READ)
async def overview(services: Services, permissions: Permissions, scope: str) -> Overview:
    """The scopes that the token covers, and this scope's agents, links and counts of jobs."""
    await services.store.sync()
    runs = services.registry.history.table.runs(scope)
    links = await compare_links(services.cache, services.reports, scope, runs, _LINKS_DRAWN)
    members, counts = services.cache.members(scope), services.cache.jobs.counts
    return Overview(
        permissions.visible(services.cache.scopes()),
        [services.reports.summary(members[alias]) for alias in sorted(members, key=natural_order)],
        links,
        {state: count for (where, state), count in counts.items() if where == scope},
    )


@ROUTES.add("POST", "/v1/dashboard", Need.READ)
async def dashboard(
    services: Services, permissions: Permissions, body: DashboardRequest
) -> Dashboard:
    """What the status page shows. Its form may change in any release."""
    await services.store.sync()
    return await services.dashboards.build(body, permissions.visible)


@ROUTES.add("POST", "/v1/events", Need.READ)
async def events(services: Services, body: EventsRequest) -> list[Event]:
    """The latest joins, leaves, losses and link failures, oldest first."""
    await services.store.sync()
    return await services.history.latest(body)


@ROUTES.add("GET", "/v1/agents", Need.READ)
async def agents(services: Services, scope: str) -> list[AgentSummary]:
    """The live agents, sorted by alias."""
    await services.store.sync()
    members = services.cache.members(scope)
    return [services.reports.summary(members[alias]) for alias in sorted(members)]


@ROUTES.add("POST", "/v1/search", Need.READ)
async def search(services: Services, body: wire.SearchRequest) -> list[str]:
    """The matching aliases, as soon as there are `at_least` or after `wait` seconds."""
    await services.store.sync()
    return await services.watchers.search(body.scope, body.select, body.at_least, body.wait)


@ROUTES.add("GET", "/v1/resource", Need.READ)
async def resource(services: Services, scope: str, alias: str) -> wire.FoundResource:
    """An agent with its regions, and without its contact."""
    await services.store.sync()
    regions = await services.registry.regions(AgentKey(scope, alias))
    if (member := services.cache.member(AgentKey(scope, alias))) is None:
        return wire.FoundResource(None)
    return wire.FoundResource(Resource.with_regions(services.reports.summary(member), regions))


# Agents call these routes for themselves.


@ROUTES.add("GET", "/v1/record", Need.WRITE)
async def public_record(services: Services, scope: str, alias: str) -> wire.FoundRecord:
    """An agent's record, including its address. The secret is empty."""
    await services.store.sync()
    member = services.cache.member(AgentKey(scope, alias))
    return wire.FoundRecord(None if member is None else member.record_with(secret=""))


@ROUTES.add("POST", "/v1/record", Need.WRITE)
async def record(services: Services, body: wire.RecordRequest) -> wire.FoundRecord:
    """An agent's record, with its address and the key with which the caller alone can dial it."""
    return wire.FoundRecord(await services.registry.record_for(body.caller, body.alias))


@ROUTES.add("POST", "/v1/join", Need.WRITE)
async def join(services: Services, body: wire.JoinRequest) -> Joined:
    """Claim an alias, and replace all that the agent had published."""
    async with keeping_lease(services.store, services.cache, body.caller, at_once=True):
        return await services.registry.join(body)


@ROUTES.add("POST", "/v1/heartbeat", Need.WRITE)
async def heartbeat(services: Services, body: wire.Beat) -> Joined:
    """Renew the lease, and report load, counters, status and links."""
    member = await services.registry.heartbeat(body.caller)
    if body.report is not None:
        async with keeping_lease(services.store, services.cache, body.caller):
            await services.reports.receive(member, body.report)
    return Joined(member.agent_key.alias, member.term)


@ROUTES.add("POST", "/v1/update", Need.WRITE)
async def update(services: Services, body: wire.UpdateRequest) -> wire.Done:
    """Add or remove regions, declared connections and announcements."""
    async with keeping_lease(services.store, services.cache, body.caller):
        await services.registry.update(body.caller, body.changes)
    return wire.Done()


@ROUTES.add("POST", "/v1/leave", Need.WRITE)
async def leave(services: Services, body: wire.Beat) -> wire.Done:
    """Withdraw all that the agent has published."""
    if (member := await services.registry.find(body.caller)) is not None:
        try:
            if body.report is not None:
                await services.reports.receive_last(member, body.report)
        finally:  # The report may be refused, or the agent may stop waiting while it is stored.
            await services.registry.leave(member)
    return wire.Done()


@ROUTES.add("POST", "/v1/watch", Need.WRITE, media_type=streaming.MEDIA_TYPE)
async def watch(
    services: Services, request: web.Request, body: wire.WatchRequest
) -> web.StreamResponse:
    """A WatchLine on each line: a snapshot, then changes. `{}` is a keep-alive."""
    everyone = body.everyone
    async with services.registry.watch(body.caller, everyone, body.follow) as (watcher, term):
        with services.dispatcher.dispatching_to(watcher.agent_key, watcher.identity, body.commands):
            return await streaming.stream(request, watcher, everyone=everyone, keep_alive=term / 2)


@ROUTES.add("POST", "/v1/announcements", Need.WRITE)
async def announcements(
    services: Services, body: wire.AnnouncementsRequest
) -> wire.FoundAnnouncements:
    """What live agents announce on a topic, once it differs from `since` or `wait` ends."""
    await services.store.sync()
    return await services.registry.announcements.find(body)


@ROUTES.add("GET", "/v1/topics", Need.WRITE)
async def topics(services: Services, scope: str, prefix: str) -> list[str]:
    """The rest of each announced topic that has the prefix, up to a thousand."""
    await services.store.sync()
    return services.registry.announcements.topics(scope, prefix)


@ROUTES.add("POST", "/v1/jobs/finish", Need.WRITE)
async def finish_job(services: Services, body: wire.FinishRequest) -> wire.Done:
    """Report how an attempt at a command has ended."""
    await services.jobs.finish(await services.registry.identify(body.caller), body)
    return wire.Done()


@ROUTES.add("POST", "/v1/part", Need.WRITE)
async def part(services: Services, permissions: Permissions, body: Part) -> wire.Done:
    """Keep one part of a body that is too large for a proxy, until its request comes."""
    await uploads.keep(services.store, permissions.scope, body)
    return wire.Done()


# Operators and programs call these routes to control agents.


@ROUTES.add("GET", "/v1/topology", Need.READ)
async def topology(services: Services, scope: str) -> Topology:
    """The declared topology."""
    await services.store.sync()
    return services.cache.topology_index(scope).topology


@ROUTES.add("POST", "/v1/topology", Need.WRITE)
async def apply_topology(services: Services, body: wire.TopologyRequest) -> wire.Done:
    """Replace the declared topology."""
    await services.apply_topology(body.scope, body.topology)
    return wire.Done()


@ROUTES.add("GET", "/v1/topology/status", Need.READ)
async def topology_status(services: Services, scope: str) -> TopologyStatus:
    """The wanted links compared with the actual ones, with the reason why any are down."""
    await services.store.sync()
    runs = services.registry.history.table.runs(scope)
    return await compare_links(services.cache, services.reports, scope, runs, _LINKS_LISTED)


@ROUTES.add("POST", "/v1/order", Need.WRITE)
async def order(services: Services, body: wire.OrderRequest) -> wire.Done:
    """Drain or stop the run that holds an alias."""
    await services.registry.order(AgentKey(body.scope, body.alias), body.order)
    return wire.Done()


@ROUTES.add("POST", "/v1/jobs/submit", Need.WRITE)
async def submit_job(services: Services, body: wire.SubmitRequest) -> wire.JobView:
    """Have one agent run a command. An id that is already known returns the existing job."""
    return await services.jobs.submit(body)


@ROUTES.add("POST", "/v1/jobs/broadcast", Need.WRITE)
async def broadcast_job(services: Services, body: wire.BroadcastRequest) -> dict[str, wire.JobView]:
    """Have every matching agent run a command. The response maps each alias to its job."""
    return await services.jobs.broadcast(body)


@ROUTES.add("POST", "/v1/jobs/get", Need.WRITE)
async def get_job(services: Services, body: wire.JobRequest) -> wire.FoundJob:
    """A job, once it has finished or `wait` seconds have passed."""
    await services.store.sync()
    job = await services.watchers.await_job(body.scope, body.id, body.wait)
    return wire.FoundJob(await services.jobs.view(job))


@ROUTES.add("POST", "/v1/jobs/cancel", Need.WRITE)
async def cancel_job(services: Services, body: wire.JobRequest) -> wire.FoundJob:
    """Cancel a job unless it has finished."""
    return wire.FoundJob(await services.jobs.cancel(body.scope, body.id))


@functools.cache
def _description() -> dict[str, Any]:
    return openapi.describe(ROUTES)
