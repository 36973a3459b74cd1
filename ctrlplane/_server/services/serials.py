"""Finds out when the store has lost an agent's edits, as it has after a restore from a backup.

Each edit stores a serial number, and the agent sends its latest one with every request. An agent
that is ahead of the store must join again. Only the agents know this if the server restarted too.

A run's serials start at the time of its first join, in microseconds. So a live run is also ahead of
an earlier run of its alias that a restore has brought back, and takes the alias from it.
"""

import time

from ctrlplane._schema.protocol import Caller
from ctrlplane._server.services.watchers import WatcherRegistry
from ctrlplane._server.state import keys
from ctrlplane._server.state.cache import StateCache
from ctrlplane._server.state.keys import AgentKey
from ctrlplane._server.store.interface import Entry, Put

# A new run starts at least this far above the run that it replaces, whose last edits may be under
# way. That matters only if the clock has gone back.
_HEAD_START = 1000


class Serials:
    def __init__(self, cache: StateCache, watchers: WatcherRegistry) -> None:
        self._watchers = watchers
        self._stored = cache.serials
        cache.handlers[keys.SERIALS] = self._on_key

    def is_ahead(self, agent: AgentKey, caller: Caller) -> bool:
        return caller.serial > self._stored.get(agent, 0)

    def next_for(self, agent: AgentKey, caller: Caller) -> int:
        stored, now = self._stored.get(agent, 0), time.time_ns() // 1000
        if caller.serial:
            # A serial from the future would make the alias's later runs look like earlier ones.
            return max(min(caller.serial, now), stored) + 1
        return max(now, stored + _HEAD_START)

    def _on_key(self, names: list[str], entry: Entry | None) -> None:
        agent = AgentKey(*names)
        before = self._stored.pop(agent, 0)
        if entry is not None:
            self._stored[agent] = serial = int(entry.value)
            if serial < before:
                self._watchers.agent_rewound(agent)


def serial_write(agent: AgentKey, serial: int, lease: int) -> Put:
    """Return the write that ends an edit. It goes last, since a large edit is stored in parts."""
    return Put(keys.key_of(keys.SERIALS, *agent), b"%d" % serial, lease)
