"""Carries out the control plane's `drain` and `stop` orders.

Both end by waking `wait_stopped`. Whether the agent then leaves is the program's decision.
"""

import logging
import threading
from collections.abc import Callable

from ctrlplane._schema.models import AgentState, Order
from meshrdma._base.event_loop import EventLoop
from meshrdma._base.threads import Wakeups, keep_running, own_work, start_thread
from meshrdma._errors import MeshError
from meshrdma._fleet.commands import Commands

_log = logging.getLogger("meshrdma")


class Lifecycle:
    """The agent's state: running, draining, drained or stopped. Any thread may use it.

    `finish_transfers` must wait for the transfers that are under way.
    """

    def __init__(
        self,
        commands: Commands,
        event_loop: EventLoop,
        finish_transfers: Callable[[], None],
        on_change: Callable[[], None],
    ) -> None:
        self.state: AgentState = "running"
        self._has_ended, self._wakeups = False, Wakeups()
        self._commands, self._finish_transfers, self._on_change = (
            commands,
            finish_transfers,
            on_change,
        )
        self._event_loop = event_loop
        self._lock = threading.Lock()

    def obey(self, order: Order | None) -> None:
        if order == "stop" and self._move(("running", "draining", "drained"), "stopped"):
            self._commands.withdraw()
            self.end()
        elif order == "drain" and self._move(("running",), "draining"):
            self._commands.withdraw()
            self._event_loop.insist(lambda: start_thread("mesh-drain", keep_running, self._drain))

    def end(self) -> None:
        self._has_ended = True
        self._wakeups.wake()

    def await_end(self, timeout: float) -> bool:
        return self._wakeups.wait_for(lambda: self._has_ended, timeout)

    def _drain(self) -> None:
        """Wait for the running commands and then for the transfers, on the mesh-drain thread."""
        with own_work():
            self._commands.await_idle()
        try:
            self._finish_transfers()
        except MeshError as error:
            _log.debug("the drain was cut short: %s", error)
        self._move(("draining",), "drained")
        self.end()

    @own_work()
    def _move(self, sources: tuple[AgentState, ...], target: AgentState) -> bool:
        with self._lock:
            if self.state not in sources:
                return False
            self.state = target
        _log.info("this agent is now %s", target)
        self._on_change()
        return True
