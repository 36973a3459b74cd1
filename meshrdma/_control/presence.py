"""The agent's one object for dealing with the control plane."""

import logging
from collections.abc import Callable

from ctrlplane import Client
from ctrlplane._schema import errors as control
from ctrlplane._schema.models import AgentRecord, Report, Task, WatchBatch
from meshrdma._base.threads import start_thread
from meshrdma._control.errors import as_mesh_errors
from meshrdma._control.publisher import Publisher, retry_delays
from meshrdma._control.watcher import Watcher
from meshrdma._errors import MeshError

_log = logging.getLogger("meshrdma")

_LEAVE_TIMEOUT = 1.0


class Presence(Publisher):
    """A publisher together with its watcher, and the requests that run on their caller's thread.

    The program's threads may call `fetch_record`. The other methods here take a lock, so only the
    agent's own threads may call them.
    """

    def __init__(self, client: Client, timeout: float) -> None:
        super().__init__(client, timeout)
        self.watcher = Watcher(self)

    def start(
        self,
        on_views: Callable[[WatchBatch], object],
        on_evicted: Callable[[MeshError], object],
        make_report: Callable[[], Report],
    ) -> None:
        """Start both threads. The callbacks run on them, and must not block."""
        self._threads = [
            self.start_publishing(on_evicted, make_report),
            start_thread("mesh-watcher", self.watcher.run, on_views),
        ]

    def fetch_record(self, alias: str) -> AgentRecord | None:
        with as_mesh_errors():
            return self.membership.lookup(alias)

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
        """Withdraw the agent's record, close the client, and end both threads."""
        self.stop()
        try:
            self.membership.leave(_LEAVE_TIMEOUT, self._make_report())
        except control.ControlPlaneError as error:
            _log.info("could not say goodbye, so the lease will run out instead: %s", error)
        self.watcher.close_watch()
        self.client.close()
        for thread in self._threads:
            thread.join(_LEAVE_TIMEOUT)  # Only a DNS lookup can keep a thread that long.
