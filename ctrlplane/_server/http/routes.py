"""The HTTP routes. Their types and docstrings are also /openapi.json.

A read first syncs the store, so that it sees what another server has acknowledged.
"""

import functools
from importlib import resources
from typing import Any

from aiohttp import web
from msgspec import Struct

from ctrlplane._schema import protocol as wire
from ctrlplane._schema.models import AgentSummary, Joined, Resource
from ctrlplane._schema.topology import Topology, TopologyStatus
from ctrlplane._server.http import openapi, streaming
from ctrlplane._server.http.routing import Routes
from ctrlplane._server.services.services import Plane
from ctrlplane._server.services.topology_status import survey
from ctrlplane._server.services.validation import valid_caller, valid_labels, valid_name
from ctrlplane._server.state.keys import Seat
from ctrlplane._server.state.topology_index import natural_order

ROUTES = Routes()

_LINKS_LISTED = 10_000
_LINKS_DRAWN = 1500
_PAGE_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; frame-ancestors 'none'"
)


class Health(Struct):
    status: str


class Overview(Struct):
    scopes: list[str]
    agents: list[AgentSummary]
    topology: TopologyStatus
    jobs: dict[str, int]  # by state


# Seeing


@ROUTES.add("GET", "/healthz", is_open=True)
async def health() -> Health:
    """Whether this server is running."""
    return Health("ok")


@ROUTES.add("GET", "/", media_type="text/html", is_open=True)
async def page() -> web.Response:
    """The status page."""
    return _file("index.html", "text/html")


@ROUTES.add("GET", "/page.js", media_type="text/javascript", is_open=True)
async def page_script() -> web.Response:
    """Part of the status page."""
    return _file("page.js", "text/javascript")


@ROUTES.add("GET", "/graph.js", media_type="text/javascript", is_open=True)
async def graph_script() -> web.Response:
    """Part of the status page."""
    return _file("graph.js", "text/javascript")


@ROUTES.add("GET", "/page.css", media_type="text/css", is_open=True)
async def page_style() -> web.Response:
    """Part of the status page."""
    return _file("page.css", "text/css")


@ROUTES.add("GET", "/openapi.json", is_open=True)
async def description() -> dict[str, Any]:
    """This document."""
    return _description()


@ROUTES.add("GET", "/metrics", media_type="text/plain")
async def metrics(plane: Plane) -> web.Response:
    """The whole fleet's figures, for Prometheus."""
    headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
    return web.Response(body=plane.metrics.render(), headers=headers)


@ROUTES.add("GET", "/v1/overview")
async def overview(plane: Plane, scope: str) -> Overview:
    """What the status page shows."""
    await plane.store.sync()
    members, counts = plane.fleet.members(scope), plane.fleet.jobs.counts
    return Overview(
        plane.fleet.scopes(),
        [plane.reports.summary(members[alias]) for alias in sorted(members, key=natural_order)],
        survey(plane.fleet, plane.reports, scope, _LINKS_DRAWN),
        {state: count for (where, state), count in counts.items() if where == scope},
    )


@ROUTES.add("GET", "/v1/agents")
async def agents(plane: Plane, scope: str) -> list[AgentSummary]:
    """The live agents, sorted by alias."""
    await plane.store.sync()
    members = plane.fleet.members(scope)
    return [plane.reports.summary(members[alias]) for alias in sorted(members)]


@ROUTES.add("POST", "/v1/search")
async def search(plane: Plane, body: wire.SearchRequest) -> list[str]:
    """The aliases that match, once there are `at_least` or `wait` seconds have passed."""
    scope, select = valid_name("scope", body.scope), valid_labels(body.select)
    await plane.store.sync()
    return await plane.audience.search(scope, select, body.at_least, body.wait)


@ROUTES.add("GET", "/v1/resource")
async def resource(plane: Plane, scope: str, alias: str) -> wire.FoundResource:
    """An agent with its regions, and without its contact."""
    await plane.store.sync()
    regions = await plane.registry.regions(Seat(scope, alias))
    if (member := plane.fleet.holder(Seat(scope, alias))) is None:
        return wire.FoundResource(None)
    return wire.FoundResource(Resource.with_regions(plane.reports.summary(member), regions))


# Agents' own


@ROUTES.add("GET", "/v1/record")
async def record(plane: Plane, scope: str, alias: str) -> wire.FoundRecord:
    """An agent with its contact, to dial it by."""
    await plane.store.sync()
    member = plane.fleet.holder(Seat(scope, alias))
    return wire.FoundRecord(None if member is None else member.record)


@ROUTES.add("POST", "/v1/join")
async def join(plane: Plane, body: wire.JoinRequest) -> Joined:
    """Claim an alias, and replace all that the agent had published."""
    return await plane.registry.join(body)


@ROUTES.add("POST", "/v1/heartbeat")
async def heartbeat(plane: Plane, body: wire.Beat) -> Joined:
    """Give the lease a full term, and report load, counters, status and links."""
    member = await plane.registry.heartbeat(valid_caller(body.caller))
    if body.report is not None:
        await plane.reports.receive(member, body.report)
    return Joined(member.seat.alias, member.term)


@ROUTES.add("POST", "/v1/update")
async def update(plane: Plane, body: wire.UpdateRequest) -> wire.Done:
    """Add or remove regions and declared connections."""
    await plane.registry.update(valid_caller(body.caller), body.changes)
    return wire.Done()


@ROUTES.add("POST", "/v1/leave")
async def leave(plane: Plane, body: wire.Beat) -> wire.Done:
    """Withdraw all that the agent has published."""
    if (member := await plane.registry.find(valid_caller(body.caller))) is not None:
        if body.report is not None:
            await plane.reports.receive_last(member, body.report)
        await plane.registry.leave(member)
    return wire.Done()


@ROUTES.add("POST", "/v1/watch", media_type=streaming.MEDIA_TYPE)
async def watch(plane: Plane, request: web.Request, body: wire.WatchRequest) -> web.StreamResponse:
    """A WatchLine on each line: a snapshot, then changes. `{}` is a keep-alive."""
    caller, everyone = valid_caller(body.caller), body.everyone
    async with plane.registry.watch(caller, everyone) as (watcher, term):
        with plane.dispatcher.employing(watcher.seat, watcher.identity, body.commands):
            return await streaming.stream(request, watcher, everyone=everyone, keep_alive=term / 2)


@ROUTES.add("POST", "/v1/version")
async def version(plane: Plane, body: wire.VersionRequest) -> wire.FoundVersion:
    """A version of some weights and who serves it, once there is one or `wait` has passed."""
    await plane.store.sync()
    return await plane.registry.served_versions.find(valid_name("scope", body.scope), body)


@ROUTES.add("POST", "/v1/jobs/finish")
async def finish_job(plane: Plane, body: wire.FinishRequest) -> wire.Done:
    """Report how an attempt at a command has ended."""
    await plane.jobs.finish(await plane.registry.identify(valid_caller(body.caller)), body)
    return wire.Done()


# Steering


@ROUTES.add("GET", "/v1/topology")
async def topology(plane: Plane, scope: str) -> Topology:
    """The declared topology."""
    await plane.store.sync()
    return plane.fleet.plan(scope).topology


@ROUTES.add("POST", "/v1/topology")
async def apply_topology(plane: Plane, body: wire.TopologyRequest) -> wire.Done:
    """Replace the declared topology."""
    await plane.apply_topology(valid_name("scope", body.scope), body.topology)
    return wire.Done()


@ROUTES.add("GET", "/v1/topology/status")
async def topology_status(plane: Plane, scope: str) -> TopologyStatus:
    """Wanted against actual links, with the reason for each gap."""
    await plane.store.sync()
    return survey(plane.fleet, plane.reports, scope, _LINKS_LISTED)


@ROUTES.add("POST", "/v1/order")
async def order(plane: Plane, body: wire.OrderRequest) -> wire.Done:
    """Drain or stop the run that holds an alias."""
    seat = Seat(valid_name("scope", body.scope), valid_name("alias", body.alias))
    await plane.registry.order(seat, body.order)
    return wire.Done()


@ROUTES.add("POST", "/v1/jobs/submit")
async def submit_job(plane: Plane, body: wire.SubmitRequest) -> wire.JobView:
    """Have one agent run a command. An id that is known gives its job."""
    return (await plane.jobs.submit(body)).view()


@ROUTES.add("POST", "/v1/jobs/broadcast")
async def broadcast_job(plane: Plane, body: wire.BroadcastRequest) -> dict[str, wire.JobView]:
    """Have every matching agent run a command. The jobs are by alias."""
    return {alias: job.view() for alias, job in (await plane.jobs.broadcast(body)).items()}


@ROUTES.add("POST", "/v1/jobs/get")
async def get_job(plane: Plane, body: wire.JobRequest) -> wire.FoundJob:
    """A job, once it has finished or `wait` seconds have passed."""
    await plane.store.sync()
    job = await plane.audience.await_job(valid_name("scope", body.scope), body.id, body.wait)
    return wire.FoundJob(None if job is None else job.view())


@ROUTES.add("POST", "/v1/jobs/cancel")
async def cancel_job(plane: Plane, body: wire.JobRequest) -> wire.FoundJob:
    """Cancel a job unless it has finished."""
    job = await plane.jobs.cancel(valid_name("scope", body.scope), body.id)
    return wire.FoundJob(None if job is None else job.view())


@functools.cache
def _description() -> dict[str, Any]:
    return openapi.describe(ROUTES)


def _file(name: str, media_type: str) -> web.Response:
    text = resources.files(__package__).joinpath("page", name).read_text("utf-8")
    headers = {"Content-Security-Policy": _PAGE_POLICY, "Cache-Control": "no-cache"}
    return web.Response(text=text, content_type=media_type, headers=headers)
