"""Servers and etcd members are killed and frozen while a fleet is at work."""

import collections
import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ctrlplane
from meshrdma._testing import Hooks
from tests.faults.control_plane import ControlPlane
from tests.fleet.support import converged
from tests.support.etcd import Etcd
from tests.support.mesh import Mesh, random_bytes
from tests.support.waiting import DEADLINE, eventually


class Load(contextlib.ExitStack):
    """Repeats reads, registrations, commands and topology changes on threads. None may fail."""

    def __init__(self, url):
        super().__init__()
        self.mesh = self.enter_context(Mesh(url))
        self.client = self.enter_context(ctrlplane.Client(url, self.mesh.scope))
        self.reader, self.owner = self.mesh.agent("reader"), self.mesh.agent("owner")
        self.ran, self.done, self.jobs = collections.Counter(), collections.Counter(), []
        for agent in (self.reader, self.owner):
            agent.on_command("work", lambda it: self.ran.update([it.args]) or it.args, 2)
        self.owner.register_tensor("data", random_bytes(2**16, 0))
        self._stop = threading.Event()
        pool = self.enter_context(ThreadPoolExecutor(4))
        self.callback(self._stop.set)
        self._steps = (self._read, self._register, self._submit, self._apply)
        self._loops = [pool.submit(self._repeat, step) for step in self._steps]

    def advance(self):
        goals = {step: self.done[step] + 10 for step in self._steps}

        def has_advanced():
            for loop in self._loops:
                assert not loop.done(), loop.result()
            return all(self.done[step] >= goal for step, goal in goals.items())

        eventually(has_advanced, "progress of every kind", 3 * DEADLINE)

    def verify(self):
        self._stop.set()
        for loop in self._loops:
            loop.result(DEADLINE)
        numbers = list(range(len(self.jobs)))
        assert [self.client.job(job.id).result(DEADLINE) for job in self.jobs] == numbers
        assert self.ran == dict.fromkeys(numbers, 1)
        names = {"data", *(f"region-{n}" for n in range(self.done[self._register]))}
        eventually(lambda: set(self.reader.list_mem_keys("owner")) == names, "every region")
        assert self.client.get_topology() == _topology(self.done[self._apply] - 1)
        converged(self.client, 1)

    def _repeat(self, step):
        for number in itertools.count():
            if self._stop.wait(0.01):
                return
            step(number)
            self.done[step] += 1

    def _read(self, number):
        copy = self.reader.remote("owner", "data").read().wait(DEADLINE)
        assert np.array_equal(copy, random_bytes(2**16, 0))

    def _register(self, number):
        self.owner.register_tensor(f"region-{number}", np.zeros(1))

    def _submit(self, number):
        self.jobs.append(self.client.submit("work", number))

    def _apply(self, number):
        self.client.apply_topology(_topology(number))
        assert self.client.get_topology() == _topology(number)


def _topology(number):
    return {"links": [{"kind": "ring"}, {"kind": "ring", "select": {"serial": str(number)}}]}


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_replica_and_an_etcd_member_fail_and_nothing_is_lost(fault, monkeypatch):
    monkeypatch.setenv("MESHRDMA_TOKEN", "the-replicas-token")
    with contextlib.ExitStack() as stack:
        etcd = stack.enter_context(Etcd(3))
        (leader,) = etcd.leader()
        # The replicas connect to etcd's leader first, so one fault takes both their member and the
        # leader.
        members = etcd.clients[leader:] + etcd.clients[:leader]
        store = f"etcd://{','.join(members)}"
        first, second = (stack.enter_context(ControlPlane(10, store)) for _ in range(2))
        load = stack.enter_context(Load(f"{first.url},{second.url}".replace("http:", "https:")))
        load.advance()
        getattr(first, fault)()
        load.advance()
        getattr(etcd, fault)(leader)
        load.advance()
        load.verify()


def test_an_agent_that_moves_to_another_replica_is_not_taken_for_dead(etcd):
    store = etcd.url()
    with (
        ControlPlane(60, store) as first,
        ControlPlane(60, store) as second,
        Mesh(f"{first.url},{second.url}") as mesh,
        ctrlplane.Client(first.url, mesh.scope) as client,
    ):
        mover, doomed = mesh.agent("mover"), mesh.target("doomed")
        doomed.await_watch(client)
        Hooks(mover).switch_replica()
        mover.on_command("ping", lambda command: "pong")  # This makes the agent watch again.
        assert client.submit("ping", to="mover").result(DEADLINE) == "pong"
        doomed.kill()
        eventually(lambda: client.list_agents() == ["mover"], "the removal of the killed agent")
        assert Hooks(mover).rejoins() == 0


def test_a_killed_sqlite_server_keeps_what_it_acknowledged():
    with (
        ControlPlane(10) as server,
        Mesh(server.url) as mesh,
        ctrlplane.Client(server.url, mesh.scope) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        acknowledged, release, ran = [], threading.Event(), []
        worker = mesh.agent("worker")
        worker.on_command("slow", lambda command: ran.append("slow") or release.wait(DEADLINE))
        slow = client.submit("slow")
        eventually(lambda: ran)

        def write():
            for number in itertools.count(len(acknowledged)):
                client.submit("work", number, id=str(number))
                client.apply_topology(_topology(number))
                acknowledged.append(number)

        for _ in range(3):
            writing, goal = pool.submit(write), len(acknowledged) + 20
            eventually(lambda goal=goal: len(acknowledged) >= goal)
            server.kill()
            assert isinstance(writing.exception(DEADLINE), ctrlplane.ControlPlaneError)
            server.start()
            last = acknowledged[-1]
            assert client.get_topology() in (_topology(last), _topology(last + 1))

        waiting = pool.submit(slow.result, DEADLINE)
        server.kill()
        release.set()
        server.start()
        assert waiting.result(DEADLINE) is True
        worker.on_command("work", lambda command: ran.append(command.args))
        client.job(str(last)).result(DEADLINE)
        assert ran[: len(acknowledged) + 1] == ["slow", *acknowledged]
