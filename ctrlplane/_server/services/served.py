"""Adds up the bytes that peers have read from each agent and written to it.

Over rdma and shared memory the target's CPU sees no transfer, so the counts come from the
initiators' reports. They stay when an initiator leaves.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ctrlplane._schema.limits import MAX_SPECS
from ctrlplane._schema.models import Traffic
from ctrlplane._server.state.cache import Observer, StateCache
from ctrlplane._server.state.keys import AgentKey
from ctrlplane._server.state.member import Member


@dataclass(slots=True)
class Tally:
    bytes_read: int = 0
    bytes_written: int = 0
    counted: dict[str, tuple[int, int]] = field(default_factory=dict)  # by the initiator's run


class Served(Observer):
    def __init__(self, cache: StateCache) -> None:
        # The key is a live agent's scope and run id. An agent chooses its own run id, and those
        # that it reports, so an id means something only within its scope.
        self._by_run: dict[tuple[str, str], Tally] = {}
        cache.observers.append(self)

    def of(self, member: Member) -> Tally:
        return self._by_run.get((member.agent_key.scope, member.record.run)) or Tally()

    def count(self, initiator: Member, traffic: Iterable[Traffic]) -> None:
        scope, run = initiator.agent_key.scope, initiator.record.run
        for now in traffic:
            if (tally := self._by_run.get((scope, now.run))) is None:
                continue
            read, written = tally.counted.pop(run, (0, 0))
            if now.bytes_read < read or now.bytes_written < written:
                read = written = 0  # The initiator had forgotten this peer, and counts anew.
            tally.bytes_read += now.bytes_read - read
            tally.bytes_written += now.bytes_written - written
            tally.counted[run] = now.bytes_read, now.bytes_written
            if len(tally.counted) > MAX_SPECS:
                del tally.counted[next(iter(tally.counted))]

    def agent_changed(self, agent: AgentKey, old: Member | None, new: Member | None) -> None:
        if old is not None and (new is None or new.record.run != old.record.run):
            self._by_run.pop((agent.scope, old.record.run), None)
        if new is not None:
            self._by_run.setdefault((agent.scope, new.record.run), Tally())
