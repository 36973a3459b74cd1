"""The parts of one server, on one store."""

import asyncio
import logging

import msgspec

from ctrlplane._schema.topology import Topology
from ctrlplane._server.services.dispatcher import Dispatcher
from ctrlplane._server.services.jobs import Jobs
from ctrlplane._server.services.metrics import Metrics
from ctrlplane._server.services.registry import Registry
from ctrlplane._server.services.reports import Reports
from ctrlplane._server.services.validation import check_topology
from ctrlplane._server.settings import Settings
from ctrlplane._server.state import keys
from ctrlplane._server.store.interface import Delete, Put, Store

_log = logging.getLogger("ctrlplane")


class Plane:
    def __init__(self, store: Store, settings: Settings) -> None:
        self.store = store
        self.registry = Registry(store, settings.lease)
        self.fleet, self.audience = self.registry.fleet, self.registry.audience
        self.reports = Reports(store, self.fleet)
        self.metrics = Metrics(self.fleet, self.reports)
        self.jobs = Jobs(store, self.fleet, self.reports)
        self.dispatcher = Dispatcher(store, self.fleet, self.jobs, settings.keep_finished)

    async def start(self) -> None:
        await self.registry.start()
        self._dispatching = asyncio.create_task(self.dispatcher.run())
        self._dispatching.add_done_callback(_log_failure)

    def stop(self) -> None:
        self._dispatching.cancel()
        self.registry.stop()

    async def apply_topology(self, scope: str, topology: Topology) -> None:
        check_topology(topology)
        key = keys.key_of(keys.TOPOLOGIES, scope)
        write = Put(key, msgspec.json.encode(topology)) if topology.links else Delete(key)
        # Conditional, so that a request that a frozen etcd member delays cannot undo a later one.
        while True:
            current = await self.store.get(key)
            if await self.store.commit({key: current.revision if current else 0}, [write]):
                return


def _log_failure(task: asyncio.Task[None]) -> None:
    if not task.cancelled():
        _log.critical("commands are no longer dispatched", exc_info=task.exception())
