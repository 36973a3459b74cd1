"""The summaries of all jobs, indexed by id, by queue, by agent and by age."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from ctrlplane._schema.models import Task
from ctrlplane._schema.protocol import FINAL_STATES
from ctrlplane._server.state import keys
from ctrlplane._server.state.keys import AgentKey, StoredJob
from ctrlplane._server.state.tables import set_cell

_SUMMARY_ERROR_LENGTH = 240


def summary_of(stored: StoredJob) -> StoredJob:
    """Leave out the arguments and the result, and shorten the error.

    A job that an agent is working on stays whole, since every watch of that agent sends it.
    """
    if stored.claim is not None:
        return stored
    if (error := stored.error) is not None and len(error) > _SUMMARY_ERROR_LENGTH:
        error = error[: _SUMMARY_ERROR_LENGTH - 1] + "…"
    return replace(stored, args=None, result=None, error=error)


class CommandKey(NamedTuple):
    scope: str
    command: str


class Job(NamedTuple):
    """A job at one revision. In the cache, `stored` is only its summary."""

    scope: str
    id: str
    stored: StoredJob
    revision: int

    @property
    def key(self) -> str:
        return keys.key_of(keys.JOBS, self.scope, self.id)

    @property
    def command_key(self) -> CommandKey:
        return CommandKey(self.scope, self.stored.command)

    @property
    def is_finished(self) -> bool:
        return self.stored.state in FINAL_STATES

    @property
    def agent_key(self) -> AgentKey | None:
        """The agent whose run this job depends on, if there is one."""
        agent = self.stored.agent
        return None if agent is None or self.stored.run is None else AgentKey(self.scope, agent)

    @property
    def bytes_apart(self) -> int:
        return sum(self.stored.apart.values())


_Target = tuple[str | None, frozenset[tuple[str, str]]]  # a job's `to` and `select`


class JobTable:
    def __init__(self) -> None:
        self.counts: Counter[tuple[str, str]] = Counter()  # by scope and state
        self.open_bytes = self.finished_bytes = 0  # of the values that have keys of their own
        self._jobs: dict[str, dict[str, Job]] = {}
        self._queues: dict[CommandKey, dict[_Target, dict[str, Job]]] = {}
        self._dependent: dict[AgentKey, dict[str, Job]] = {}
        self._finished: dict[tuple[str, str], Job] = {}

    def open_count(self, scope: str) -> int:
        return self.counts[scope, "pending"] + self.counts[scope, "running"]

    @property
    def finished_count(self) -> int:
        return len(self._finished)

    def scopes(self) -> Collection[str]:
        return self._jobs

    def get(self, scope: str, id: str) -> Job | None:
        return self._jobs.get(scope, {}).get(id)

    def in_scope(self, scope: str) -> list[Job]:
        """Return the scope's jobs, in the order of their latest changes."""
        return list(self._jobs.get(scope, {}).values())

    def queues(self, command_key: CommandKey) -> list[Iterator[Job]]:
        """Return the pending jobs, oldest first, in one queue for each `to` and `select`."""
        return [iter(queue.values()) for queue in self._queues.get(command_key, {}).values()]

    def depending_on(self, agent: AgentKey) -> Collection[Job]:
        return self._dependent.get(agent, {}).values()

    def tasks_of(self, agent: AgentKey, run: str) -> list[Task]:
        return [
            Task(job.id, it.claim, it.command, it.args, it.attempts, it.state == "cancelled")
            for job in self.depending_on(agent)
            if (it := job.stored).claim is not None and it.run == run
        ]

    def finished(self) -> Iterator[Job]:
        """Return the finished jobs that no agent is still working on, oldest first."""
        return iter(self._finished.values())

    def replace(self, old: Job | None, new: Job | None) -> None:
        if old is not None:
            self._index(old, None)
        if new is not None:
            new = new._replace(stored=summary_of(new.stored))
            self._index(new, new)

    def _index(self, job: Job, value: Job | None) -> None:
        """Add the job to every index, or remove it from them if `value` is None."""
        stored = job.stored
        set_cell(self._jobs, job.scope, job.id, value)
        sign = -1 if value is None else 1
        if job.is_finished:
            self.finished_bytes += sign * job.bytes_apart
        else:
            self.open_bytes += sign * job.bytes_apart
        self.counts[job.scope, stored.state] += sign
        if not self.counts[job.scope, stored.state]:
            del self.counts[job.scope, stored.state]
        if stored.state == "pending":
            queues = self._queues.setdefault(job.command_key, {})
            set_cell(queues, (stored.to, frozenset(stored.select.items())), job.id, value)
            if not queues:
                del self._queues[job.command_key]
        if job.agent_key is not None:
            set_cell(self._dependent, job.agent_key, job.id, value)
        elif job.is_finished and value is not None:
            self._finished[job.scope, job.id] = job
        elif job.is_finished:
            del self._finished[job.scope, job.id]
