"""A passing shortage of threads, descriptors or memory does no lasting harm to an agent."""

import asyncio
import gc
import logging
import os
import queue
import re
import resource

import numpy as np
import psutil
import pytest

import ctrlplane
import meshrdma
from meshrdma import weights
from meshrdma._base import file_limit
from meshrdma._control.member import Member
from meshrdma._links import dialling
from meshrdma._testing import Hooks
from meshrdma._transports.shm import ShmTransport
from tests.support.needs import require
from tests.support.process import Process
from tests.support.waiting import DEADLINE, eventually

LIMITS = {
    "threads": resource.RLIMIT_NPROC,
    "descriptors": resource.RLIMIT_NOFILE,
    "memory": resource.RLIMIT_AS,
}
_UNUSED_USERS = 3_000_000


def limit(it, what, spare=0):
    """Leave this process only that many more threads, descriptors or MiB."""
    it.before = LIMITS[what], resource.getrlimit(LIMITS[what])
    if what == "threads":
        # The limit counts a user's threads, and does not bind root.
        user = _UNUSED_USERS + os.getpid()
        most = psutil.Process().num_threads() + spare if spare else 1
        os.setresuid(user, user, 0)
    elif what == "descriptors":
        free = [os.dup(0) for _ in range(spare + 1)]
        most = free[-1]
        for descriptor in free:
            os.close(descriptor)
    else:
        most = psutil.Process().memory_info().vms + spare * 2**20
    resource.setrlimit(LIMITS[what], (most, it.before[1][1]))


def lift(it):
    if it.before[0] == resource.RLIMIT_NPROC:
        os.setresuid(0, 0, 0)
    resource.setrlimit(*it.before)


def require_limit(what):
    require(what != "threads" or os.geteuid() == 0, "root", "run as root")


def keep_log(it):
    it.log = []
    handler = logging.Handler()
    handler.emit = lambda record: it.log.append(record.getMessage())
    logging.getLogger("meshrdma").addHandler(handler)
    logging.getLogger("meshrdma").setLevel(logging.DEBUG)


def has_logged(target, pattern):
    return target.run(lambda it: any(re.search(pattern, line) for line in it.log))


@pytest.fixture
def client(mesh):
    with ctrlplane.Client(mesh.url, mesh.scope) as client:
        yield client


@pytest.fixture(params=["threads", "memory"])
def no_threads(request):
    """A function that takes the room for more threads from the process that calls it."""
    require_limit(what := request.param)
    return lambda it: limit(it, what, 4 if what == "memory" else 0)


def test_jobs_and_a_drain_wait_for_their_threads(mesh, client, no_threads):
    target = mesh.target("worker", prepare=keep_log)
    target.run(lambda it: it.agent.on_command("echo", lambda job: job.args, concurrency=4))
    target.run(no_threads)
    jobs = [client.submit("echo", number, to="worker") for number in range(4)]
    eventually(lambda: has_logged(target, "cannot start the thread mesh-command"))
    eventually(lambda: all(job.state == "running" for job in jobs))
    client.drain("worker")
    eventually(lambda: has_logged(target, "now draining"))
    target.run(lift)

    assert [job.result(DEADLINE) for job in jobs] == [0, 1, 2, 3]
    assert target.run(lambda it: it.agent.wait_stopped(DEADLINE / 2))


@pytest.mark.parametrize("passes", [True, False])
def test_a_callback_waits_for_its_thread_or_for_the_shutdown(mesh, no_threads, passes):
    def cancel_with_callback(it):
        it.ended = queue.SimpleQueue()
        (transfer := it.agent.next_notification()).add_done_callback(it.ended.put)
        transfer.cancel()

    target = mesh.target(prepare=keep_log)
    target.run(no_threads)
    target.run(cancel_with_callback)
    eventually(lambda: has_logged(target, "cannot start the thread mesh-callbacks"))
    target.run(lift if passes else lambda it: it.agent.shutdown())
    assert target.run(lambda it: it.ended.get(timeout=DEADLINE / 2).done())


def test_weights_fail_one_call_and_close_later(mesh, no_threads):
    def read_without_threads(it):
        it.snapshot = weights.open(it.agent, "w")
        no_threads(it)
        for start in (
            lambda: it.snapshot["a"].read(),
            lambda: weights.publish(it.agent, "own", {"a": np.ones(5)}, version=1),
        ):
            with pytest.raises(meshrdma.MeshError, match=r"thread mesh-weights.*ulimit"):
                start().wait()
        it.snapshot.close()

    def use_again(it):
        lift(it)
        weights.publish(it.agent, "own", {"a": np.ones(5)}, version=1).wait()
        return weights.pull(it.agent, "w").version

    publisher, target = mesh.agent(), mesh.target()
    weights.publish(publisher, "w", {"a": np.ones(5)}, version=1).wait()
    target.run(read_without_threads)
    hooks = Hooks(publisher)
    assert hooks.is_retained_by(target.alias)
    assert target.run(use_again) == 1
    eventually(lambda: not hooks.is_retained_by(target.alias), "the snapshot's end")


def test_a_link_that_is_up_lists_and_resolves_without_threads(mesh, no_threads):
    agent, target = mesh.agent(), mesh.target("owner")
    agent.connect_to("owner").wait(DEADLINE)
    # The owner may start its end of the link, and that end's threads, later than this one.
    target.run(lambda it, alias: it.agent.query_connection(alias).wait(DEADLINE).state, agent.alias)
    target.run(no_threads)
    # Random bytes would import numpy.random, for which there may be no memory now.
    target.run(lambda it: it.agent.register_tensor("kv", np.arange(3)).name)
    assert "kv" in agent.list_mem_keys("owner")
    assert agent.remote("owner", "kv").read().wait().tolist() == [0, 1, 2]


@pytest.mark.parametrize("end", ["dialler", "acceptor"])
@pytest.mark.parametrize(
    ("what", "transports"),
    [("descriptors", ["local", "tcp"]), ("descriptors", ["tcp"]), ("memory", ["local", "tcp"])],
)
def test_a_link_waits_out_a_shortage_at_any_step(mesh, what, transports, end):
    """More is left to spare each time, until the link comes up despite the limit."""

    def start(it):
        it.log.clear()
        # The descriptors go after the link has claimed them, as when the program takes them.
        file_limit._reach = lambda count, leaving: True
        it.agent = meshrdma.start_peer_agent(url, scope=scope, transports=transports)
        it.agent.on_command("ping", lambda command: None)
        with ctrlplane.Client(url, scope) as client:  # After this, the agent has its watch.
            client.submit("ping", to=it.agent.alias).result(DEADLINE)
        return it.agent.alias

    def connect(it):
        it.connection = it.agent.connect_to(aliases["acceptor"])

    def outcome():
        state = ends["dialler"].run(lambda it: it.connection.state)
        assert state != "failed", ends["dialler"].run(lambda it: it.log)
        return (
            "linked"
            if state == "connected"
            else has_logged(ends[end], "cannot (link|accept).*(ulimit|Too many open)")
        )

    url, scope = mesh.url, mesh.scope
    ends = {"dialler": Process(), "acceptor": Process()}
    for process in ends.values():
        mesh.callback(process.kill)
        process.run(keep_log)
    for spare in range(40) if what == "descriptors" else range(2, 400, 6):
        aliases = {name: process.run(start) for name, process in ends.items()}
        ends[end].run(limit, what, spare)
        ends["dialler"].run(connect)
        is_enough = eventually(outcome, f"a link or a shortage with {spare} to spare") == "linked"
        ends[end].run(lift)
        used = ends["dialler"].run(lambda it: it.connection.wait(DEADLINE / 2).transport)
        assert used == transports[0], f"with {spare} to spare"
        for process in ends.values():
            process.run(lambda it: it.agent.shutdown())
        if is_enough:
            break
    assert is_enough
    assert spare > 2


def test_a_peer_that_stalls_during_the_set_up_gets_no_slower_link(mesh, monkeypatch):
    def stall_once(it):
        establish = ShmTransport.establish

        async def after_the_timeout(self, setup):
            ShmTransport.establish = establish
            await asyncio.sleep(1.5 * timeout)
            return await establish(self, setup)

        ShmTransport.establish = after_the_timeout

    timeout = 0.3
    mesh.target("busy", prepare=stall_once)
    agent = mesh.agent()
    monkeypatch.setattr(dialling, "_step_timeout", lambda context: timeout)
    assert agent.connect_to("busy").wait(DEADLINE).transport == "local"


@pytest.mark.parametrize("what", ["threads", "descriptors"])
def test_a_start_that_fails_at_any_step_leaks_nothing(mesh, client, what):
    def usage():
        gc.collect()
        return psutil.Process().num_threads(), psutil.Process().num_fds()

    def warm_up(it):
        # No step is tried again. A short timeout would also fail a join that is merely slow.
        own_address, join = Member.own_address, Member.join
        Member.own_address = lambda member, deadline: own_address(member, 0)
        Member.join = lambda *args, replace, deadline: join(*args, replace=replace, deadline=0)
        before = usage()
        meshrdma.start_peer_agent(url, scope=scope).shutdown()
        eventually(lambda: usage() == before)

    def try_to_start(it, spare):
        before = usage()
        limit(it, what, spare)
        try:
            it.agent = meshrdma.start_peer_agent(url, "a", scope=scope)
        except meshrdma.MeshError as error:
            failure = str(error)
        else:
            return None
        finally:
            lift(it)
        eventually(lambda: usage() == before, f"no leak with {spare} to spare", DEADLINE / 4)
        return failure

    require_limit(what)
    url, scope, process = mesh.url, mesh.scope, Process()
    mesh.callback(process.kill)
    process.run(warm_up)
    for spare in range(40):
        if (failure := process.run(try_to_start, spare)) is None:
            break
        assert "ulimit" in failure or "Too many open files" in failure
        assert not client.list_agents()
    assert spare >= 4
    assert "local" in client.get_resource("a")["transports"]


@pytest.mark.parametrize("part", ["publisher", "watcher", "event loop"])
def test_a_thread_that_runs_out_of_memory_goes_on(mesh, client, part):
    """No limit can aim at one thread's allocation, so one call asks for more than there is."""

    def starve_once(it):
        Hooks(it.agent).fail_once(part, lambda: bytes(2**62))
        it.agent.on_command("ping", lambda command: "pong")
        it.agent.announce("topic", 1)

    target = mesh.target("a", prepare=keep_log)
    target.run(starve_once)
    assert client.submit("ping", to="a").result(DEADLINE) == "pong"
    reader = mesh.agent()
    eventually(lambda: reader.announcements("topic").by_peer == {"a": 1}, "the announcement")
    eventually(lambda: has_logged(target, "will try again: the process is out of memory"))
