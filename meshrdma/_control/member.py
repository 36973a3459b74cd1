"""The presence of an agent that is a member of a control plane."""

import logging
import threading
import time
from collections.abc import Callable, Collection

from ctrlplane import Client
from ctrlplane._schema import errors as control
from ctrlplane._schema.models import AgentRecord, Report, Task, WatchBatch
from meshrdma._base import network
from meshrdma._base.event_loop import EventLoop
from meshrdma._base.threads import keep_running, own_work, start_thread
from meshrdma._control.errors import as_mesh_errors
from meshrdma._control.keeper import start_keeper
from meshrdma._control.publisher import Publisher, retry_delays
from meshrdma._control.watcher import Watcher
from meshrdma._errors import ControlPlaneError, MeshError

_log = logging.getLogger("meshrdma")

_LEAVE_TIMEOUT = 1.0
_REJOIN_TIMEOUT = 3.0
_ROUTE_RETRY = 0.25


class Member(Publisher):
    """Implements `Presence` with a publisher, its watcher, and requests on the caller's thread."""

    has_control_plane = True

    def __init__(self, client: Client, timeout: float) -> None:
        super().__init__(client, timeout)
        self.run = self.membership.run
        self._watcher = Watcher(self)
        self._threads: list[threading.Thread] = []

    def own_address(self, deadline: float) -> str:
        """Return our address towards the control plane, whose name may resolve once it is up."""
        while True:
            try:
                return network.address_towards(self.client.url)
            except ControlPlaneError:
                if time.monotonic() + _ROUTE_RETRY > deadline:
                    raise
                time.sleep(_ROUTE_RETRY)

    def start(
        self,
        event_loop: EventLoop,
        on_views: Callable[[WatchBatch], object],
        on_evicted: Callable[[MeshError], object],
        make_report: Callable[[], Report],
    ) -> None:
        """Start the threads. The callbacks run on them, and must not block."""
        self.keeper = start_keeper(self.membership, self.lease, event_loop)
        self._threads.append(self.start_publishing(on_evicted, make_report))
        run = own_work()(keep_running)
        self._threads.append(start_thread("mesh-watcher", run, self._watcher.run, on_views))

    def fetch_record(self, alias: str) -> AgentRecord | None:
        rejoins = self.rejoins
        with as_mesh_errors():
            try:
                return self.membership.lookup(alias)
            except control.LeaseLost:
                # Only members get records. The watcher hears the same, and asks for a new join.
                self._published.wait_for(
                    lambda: self.rejoins > rejoins or self.is_stopped, _REJOIN_TIMEOUT
                )
                return self.membership.lookup(alias)

    def follow_everyone(self) -> None:
        self._watcher.follow_everyone()

    def follow(self, aliases: Collection[str]) -> None:
        self._watcher.follow(aliases)

    def set_commands(self, commands: dict[str, int]) -> None:
        self._watcher.set_commands(commands)

    def report_result(self, task: Task, result: object, error: str | None) -> None:
        """Report how a command ended. This retries until it succeeds or the agent leaves."""
        for delay in retry_delays():
            try:
                self.membership.finish(task, result, error)
                return
            except control.ControlPlaneError as failure:
                _log.debug("the end of job %r is not reported yet: %s", task.id, failure)
            self.pause(delay)
            if self.is_stopped:
                return

    def leave(self) -> None:
        """Withdraw the agent's record, close the client, and end the threads."""
        self.stop()
        try:
            self.membership.leave(_LEAVE_TIMEOUT, self._make_report() if self._threads else None)
        except control.ControlPlaneError as error:
            _log.info("could not say goodbye, so the lease will run out instead: %s", error)
        self._watcher.close_watch()
        self.client.close()
        for thread in self._threads:
            thread.join(_LEAVE_TIMEOUT)  # Only a DNS lookup can keep a thread that long.

    def close(self) -> None:
        if self.keeper is not None:
            self.keeper.close()
