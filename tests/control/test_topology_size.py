"""A topology may have any number of links, and does not stall the server."""

import asyncio
import contextlib
import itertools

import httpx
import pytest

from ctrlplane._schema.protocol import Caller, JoinRequest
from ctrlplane._schema.topology import Rule, Topology
from ctrlplane._server.services.services import Services
from ctrlplane._server.settings import Settings
from ctrlplane._server.store import open_store

from .support import TIMEOUT, owner_of, record

_MESH, _RING, _NONE = Topology([Rule("full-mesh")]), Topology([Rule("ring")]), Topology([])


class Fleet:
    """A server without HTTP, and what each of its watches has said about the topology."""

    def __init__(self, services):
        self.services, self.known, self.tasks = services, {}, []
        self.views = self.most_views = 0  # in one turn of the event loop

    async def join(self, alias, *, watch=True):
        agent = record(alias)
        caller = Caller("s", alias, agent.run, owner_of(alias))
        await self.services.registry.join(JoinRequest(caller, agent))
        if watch:
            self.tasks.append(asyncio.create_task(self._watch(caller)))

    async def settle(self):
        index = self.services.cache.topology_index("s")
        wanted = {alias: index.neighbours(alias) for alias in self.known}
        async with asyncio.timeout(TIMEOUT):
            while self.known != wanted:
                await asyncio.sleep(0.005)

    def _end_turn(self):
        self.views, self.most_views = 0, max(self.views, self.most_views)

    async def _watch(self, caller):
        async with self.services.registry.watch(caller, everyone=False) as (watcher, _):
            known = self.known[caller.alias] = set()
            batch = watcher.snapshot(everyone=False)
            while True:
                for view in batch.views if batch else ():
                    (known.add if view.from_topology else known.discard)(view.alias)
                    self.views += 1
                asyncio.get_running_loop().call_soon(self._end_turn)
                batch = await watcher.next_batch(TIMEOUT)


@contextlib.asynccontextmanager
async def fleet_of(size, *, watch=True):
    settings = Settings(lease=600)
    fleet = Fleet(Services(store := await open_store(settings.store), settings))
    await fleet.services.start()
    try:
        for number in range(size):
            await fleet.join(f"a{number}", watch=watch)
        await asyncio.sleep(0)
        yield fleet
    finally:
        fleet.services.stop()
        await asyncio.gather(*fleet.tasks, return_exceptions=True)
        await store.close()


def test_a_full_mesh_of_many_agents_is_accepted():
    async def main():
        async with fleet_of(800, watch=False) as fleet:
            await fleet.services.apply_topology("s", _MESH)
            assert len(fleet.services.cache.topology_index("s").neighbours("a0")) == 799

    asyncio.run(main())


def test_a_topology_reaches_a_few_watches_in_each_turn_of_the_loop():
    async def main():
        async with fleet_of(120) as fleet:
            for topology in (_MESH, _NONE):
                await fleet.services.apply_topology("s", topology)
                await fleet.settle()
            assert 0 < fleet.most_views < 120 * 119 / 10

    asyncio.run(main())


def test_watches_end_up_right_when_topologies_and_joins_follow_each_other_closely():
    async def main():
        async with fleet_of(80) as fleet:
            for number, order in enumerate(itertools.permutations([_MESH, _RING, _NONE])):
                for step, topology in enumerate(order):
                    await fleet.services.apply_topology("s", topology)
                    await fleet.join(f"a{number}-{step}")
                await asyncio.sleep(0)
                await fleet.settle()

    asyncio.run(main())


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_huge_body_is_refused_before_it_is_parsed(server, is_chunked):
    body = b'{"topology": {"links": [%s]}}' % b",".join([b'{"kind":"ring"}'] * 140_000)
    content = iter([body]) if is_chunked else body
    response = httpx.post(f"{server.url}/v1/topology", content=content, trust_env=False)
    assert response.status_code == 413
    assert "limit of 2097152 bytes" in response.json()["message"]
