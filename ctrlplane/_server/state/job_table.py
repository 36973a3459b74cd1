"""The mirror's jobs, indexed for each question that is asked of them."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ctrlplane._schema.models import Task
from ctrlplane._schema.protocol import FINAL_STATES, JobView
from ctrlplane._server.state import keys
from ctrlplane._server.state.keys import Seat, StoredJob
from ctrlplane._server.state.tables import set_cell


class Kind(NamedTuple):
    scope: str
    command: str


class Job(NamedTuple):
    scope: str
    id: str
    stored: StoredJob
    revision: int

    @property
    def key(self) -> str:
        return keys.key_of(keys.JOBS, self.scope, self.id)

    @property
    def kind(self) -> Kind:
        return Kind(self.scope, self.stored.command)

    @property
    def is_finished(self) -> bool:
        return self.stored.state in FINAL_STATES

    @property
    def seat(self) -> Seat | None:
        """Of the agent whose run it depends on."""
        agent = self.stored.agent
        return None if agent is None or self.stored.run is None else Seat(self.scope, agent)

    def view(self) -> JobView:
        it = self.stored
        return JobView(self.id, it.command, it.state, it.attempts, it.agent, it.result, it.error)


_Target = tuple[str | None, frozenset[tuple[str, str]]]


class JobTable:
    def __init__(self) -> None:
        self.counts: Counter[tuple[str, str]] = Counter()  # by scope and state
        self._jobs: dict[str, dict[str, Job]] = {}
        self._queues: dict[Kind, dict[_Target, dict[str, Job]]] = {}
        self._dependent: dict[Seat, dict[str, Job]] = {}
        self._finished: dict[tuple[str, str], Job] = {}

    @property
    def open_count(self) -> int:
        return sum(map(len, self._jobs.values())) - self.finished_count

    @property
    def finished_count(self) -> int:
        return len(self._finished)

    def scopes(self) -> Collection[str]:
        return self._jobs

    def get(self, scope: str, id: str) -> Job | None:
        return self._jobs.get(scope, {}).get(id)

    def queues(self, kind: Kind) -> list[Iterator[Job]]:
        """The pending jobs, oldest first, in a queue for each set of agents that may take them."""
        return [iter(queue.values()) for queue in self._queues.get(kind, {}).values()]

    def depending_on(self, seat: Seat) -> Collection[Job]:
        return self._dependent.get(seat, {}).values()

    def tasks_of(self, seat: Seat, run: str) -> list[Task]:
        return [
            Task(job.id, it.claim, it.command, it.args, it.attempts, it.state == "cancelled")
            for job in self.depending_on(seat)
            if (it := job.stored).claim is not None and it.run == run
        ]

    def finished(self) -> Iterator[Job]:
        """Those that no agent is still working on, oldest first."""
        return iter(self._finished.values())

    def replace(self, old: Job | None, new: Job | None) -> None:
        if old is not None:
            self._index(old, None)
        if new is not None:
            self._index(new, new)

    def _index(self, job: Job, value: Job | None) -> None:
        stored = job.stored
        set_cell(self._jobs, job.scope, job.id, value)
        self.counts[job.scope, stored.state] += -1 if value is None else 1
        if not self.counts[job.scope, stored.state]:
            del self.counts[job.scope, stored.state]
        if stored.state == "pending":
            queues = self._queues.setdefault(job.kind, {})
            set_cell(queues, (stored.to, frozenset(stored.select.items())), job.id, value)
            if not queues:
                del self._queues[job.kind]
        if job.seat is not None:
            set_cell(self._dependent, job.seat, job.id, value)
        elif job.is_finished and value is not None:
            self._finished[job.scope, job.id] = job
        elif job.is_finished:
            del self._finished[job.scope, job.id]
