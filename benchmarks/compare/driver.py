"""Starts a contender's worker processes and takes them through the cases."""

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from meshrdma._cli.children import BaseChild, call_all, gather
from meshrdma._cli.errors import CommandFailed

from .cases import NOTIFY, Case
from .contenders import Setup
from .hosts import HERE, LOOPBACK, Host, Hosts
from .lineup import Entry
from .programs import Program, spawn
from .worker import Worker

SECONDS_PER_CASE = 0.4


class WorkerProcess(BaseChild):
    """A child that holds a `Worker`, and runs under its contender's Python interpreter."""

    def __init__(self, program: Program, pipe: Connection) -> None:
        super().__init__(program.name, pipe)
        self._program = program

    def _death(self) -> CommandFailed:
        self._program.wait_success()  # This lets it finish its traceback, and then raises that.
        return self._program.error("exited without answering")


@dataclass(frozen=True)
class Pair:
    initiator: WorkerProcess
    target: WorkerProcess

    @property
    def both(self) -> tuple[WorkerProcess, WorkerProcess]:
        return self.initiator, self.target

    def measure(self, case: Case, seconds: float = SECONDS_PER_CASE) -> dict[str, float]:
        source = self.target if case.direction == "read" else self.initiator
        source.call(Worker.fill, case.name)
        # A single call is checked first: repeats would hide one that returns before its data.
        self._verified(case, Worker.call_once)
        figures: dict[str, float] = self._verified(case, Worker.measure, seconds)
        return figures

    def idle_cpu(self) -> float:
        """Return the number of cores that the two processes use together while idle."""
        return float(sum(call_all(self.both, Worker.idle, SECONDS_PER_CASE)))

    def _verified(self, case: Case, method: Callable[..., Any], *arguments: object) -> Any:
        destination = self.initiator if case.direction == "read" else self.target
        destination.call(Worker.clear, case.name)
        self.target.begin(Worker.serve, case.name)
        self.initiator.begin(method, case.name, *arguments)
        result, _ = gather(self.both)
        if case is not NOTIFY:  # It moves no memory, and checks each payload as it returns.
            destination.call(Worker.verify, case.name)
        return result


@contextlib.contextmanager
def connected_pair(entry: Entry, cases: Sequence[Case], hosts: Hosts = LOOPBACK) -> Iterator[Pair]:
    """Start and connect the entry's two processes, with memory for `cases` registered."""
    sizes: dict[str, int] = {}
    for case in cases:
        sizes[case.region] = max(case.span, sizes.get(case.region, 0))
    with (
        entry.service(entry.site(hosts.target)) as address,
        start_worker(entry, "target", hosts.target) as target,
        start_worker(entry, "initiator", hosts.initiator) as initiator,
    ):
        pair = Pair(initiator, target)
        for role, worker in (("target", target), ("initiator", initiator)):
            worker.begin(
                Worker.open, entry.family, Setup(role, address, sizes, dict(entry.options))
            )
        initiator_params, target_params = gather(pair.both)
        target.begin(Worker.connect, initiator_params)
        initiator.begin(Worker.connect, target_params)
        gather(pair.both)
        yield pair
        call_all(pair.both, Worker.close)


def measure_mesh(entry: Entry) -> dict[str, float]:
    with entry.service(entry.site()) as url, start_worker(entry, "agents") as worker:
        figures: dict[str, float] = worker.call(Worker.run_mesh, entry.family, url)
    return figures


@contextlib.contextmanager
def start_worker(entry: Entry, role: str, host: Host = HERE) -> Iterator[WorkerProcess]:
    ours, theirs = multiprocessing.Pipe()
    name = f"{entry.contender}-{entry.setting}-{role}"
    command = host.command(entry.python, "-m", f"{__package__}.worker", str(theirs.fileno()))
    with ours, theirs, spawn(name, command, env=entry.env, pass_fds=[theirs.fileno()]) as program:
        theirs.close()  # Otherwise the worker's death would not close the pipe.
        try:
            yield WorkerProcess(program, ours)
        except CommandFailed as error:
            error.add_note(f"The output of {name} is in {program.log}")
            raise
        ours.close()
        program.wait_success()
