"""Builds the services of one server and connects them to its store."""

import asyncio
import logging

import msgspec

from ctrlplane._schema.topology import Topology
from ctrlplane._server.services.dashboard import Dashboards
from ctrlplane._server.services.dispatcher import Dispatcher
from ctrlplane._server.services.jobs import Jobs
from ctrlplane._server.services.metrics import Metrics
from ctrlplane._server.services.registry import Registry
from ctrlplane._server.services.reports import Reports
from ctrlplane._server.services.restored_jobs import RestoredJobs
from ctrlplane._server.services.topology_rollout import TopologyRollout
from ctrlplane._server.settings import Settings
from ctrlplane._server.state import keys
from ctrlplane._server.store.interface import ABSENT, Delete, Put, Store

_log = logging.getLogger("ctrlplane")


class Services:
    """Everything that a route may use."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self.store = store
        self.registry = Registry(store, settings.lease)
        self.cache, self.watchers = self.registry.cache, self.registry.watchers
        self.history = self.registry.history
        self.reports = Reports(store, self.cache, self.history)
        self.dashboards = Dashboards(self.registry, self.reports)
        self.jobs = Jobs(store, self.cache, self.reports)
        self.dispatcher = Dispatcher(store, self.cache, self.jobs, settings.keep_finished)
        self._restored_jobs = RestoredJobs(store, self.cache)
        self._rollout = TopologyRollout(self.cache, self.watchers)

    async def start(self) -> None:
        await self.registry.start()
        self._tasks = [
            asyncio.create_task(self.dispatcher.run(), name="commands are no longer dispatched"),
            asyncio.create_task(self.history.run(), name="losses are no longer recorded"),
        ]
        for task in self._tasks:
            task.add_done_callback(_log_failure)

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._restored_jobs.stop()
        self._rollout.stop()
        self.registry.stop()

    def metrics(self, scope: str | None) -> Metrics:
        return Metrics(self.cache, self.reports, self.history.table, scope)

    async def apply_topology(self, scope: str, topology: Topology) -> None:
        await self.store.sync()
        key = keys.key_of(keys.TOPOLOGIES, scope)
        write = Put(key, msgspec.json.encode(topology)) if topology.links else Delete(key)
        # The write is conditional, so that one that a frozen etcd member delays cannot undo a later
        # one.
        while True:
            current = await self.store.get(key)
            if await self.store.commit({key: current.revision if current else ABSENT}, [write]):
                return


def _log_failure(task: asyncio.Task[None]) -> None:
    if not task.cancelled():
        _log.critical("%s", task.get_name(), exc_info=task.exception())
