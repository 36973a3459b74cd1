"""The SQLite file under strace, which counts its syncs, delays them and makes them fail."""

import contextlib
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import ctrlplane
from ctrlplane._client.membership import Membership
from ctrlplane._schema.errors import Unreachable
from ctrlplane._schema.models import Changes
from tests.control.support import Follower, record, regions
from tests.faults.control_plane import ControlPlane
from tests.support.needs import require
from tests.support.waiting import DEADLINE, eventually

_RING = {"links": [{"kind": "ring"}]}
_HOLD = "fsync,fdatasync:delay_enter=60s"  # The sync goes ahead when strace detaches.


@pytest.fixture(scope="module")
def server():
    with ControlPlane(lease=60) as server:
        yield server


@pytest.fixture
def client(server, request):
    with ctrlplane.Client(server.url, request.node.name) as client:
        yield client


@pytest.fixture
def threads():
    with ThreadPoolExecutor(20) as pool:
        yield pool


@pytest.fixture
def trace(tmp_path):
    """Attaches strace to a server, and yields a function that lists the syncs begun so far."""
    require(shutil.which("strace"), "strace", "apt-get install strace")

    @contextlib.contextmanager
    def trace(server, inject=None):
        pid, log = server._process.pid, tmp_path / "syncs"
        command = ["strace", "-f", "-p", str(pid), "-o", log, "--trace=fsync,fdatasync,pwrite64"]
        command += [f"--inject={inject}"] if inject else []
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as strace:
            try:
                require("attached" in strace.stderr.readline(), "ptrace", "run as root")
                yield lambda: [line for line in log.read_text().splitlines() if "sync(" in line]
            finally:
                strace.terminate()

    return trace


def join(client, alias, changes=None):
    member = Membership(client, timeout=DEADLINE)
    member.join(record(alias), changes or Changes())
    return member


def test_each_write_is_synced_before_its_answer_and_a_heartbeat_is_not(server, client, trace):
    member = join(client, "a")
    writes = [
        lambda: join(client, "b"),
        lambda: member.update(regions("r")),
        lambda: client.submit("work", id="j"),
        lambda: client.job("j").cancel(),
        lambda: client.apply_topology(_RING),
        lambda: client.drain("a"),
        lambda: member.leave(DEADLINE),
    ]
    with trace(server) as syncs:
        member.heartbeat()
        assert not syncs()
        for write in writes:
            before = len(syncs())
            write()
            assert len(syncs()) > before


def test_reads_are_answered_during_a_sync_and_do_not_show_its_write(server, client, trace, threads):
    member = join(client, "a", regions("r"))
    with contextlib.closing(Follower(member.watch(everyone=False, commands={"work": 1}))) as watch:
        watch.step()
        job = client.submit("work", "x" * 5000)
        (task,) = watch.step().directives.tasks
        with trace(server, _HOLD) as syncs:
            finishing = threads.submit(member.finish, task, "y" * 5000, None)
            eventually(syncs, "the sync")
            member.heartbeat()
            assert member.lookup("a").alias == "a"
            assert client.get_resource("a")["memory_keys"] == ["r"]
            assert job.state == client.submit("work", "x" * 5000, id=job.id).state == "running"
            assert not finishing.done()
        assert job.result(DEADLINE) == "y" * 5000


def test_an_agent_is_not_given_a_job_before_its_claim_is_synced(server, client, trace):
    member = join(client, "a")
    job = client.submit("work")
    with contextlib.ExitStack() as stack:
        with trace(server, _HOLD) as syncs:
            watch = Follower(member.watch(everyone=False, commands={"work": 1}))
            stack.callback(watch.close)
            assert not watch.step().directives.tasks
            eventually(syncs, "the sync")
            assert job.state == "pending"
            assert watch._steps.empty()
        assert [task.id for task in watch.step().directives.tasks] == [job.id]


def test_concurrent_writes_share_syncs(server, client, trace, threads):
    with trace(server, "fdatasync:delay_enter=300ms") as syncs:
        assert len(list(threads.map(lambda _: client.submit("work"), range(20)))) == 20
        assert len(syncs()) <= 6


def test_checkpoints_do_not_run_on_the_event_loop(server, client, trace):
    with trace(server) as syncs:
        for _ in range(10):  # SQLite makes a checkpoint after 4 MB.
            client.submit("work", "x" * 500_000)
        assert len(syncs()) > 10
        assert str(server._process.pid) not in {line.split()[0] for line in syncs()}


@pytest.mark.parametrize("fault", ["fsync,fdatasync:error=EIO", "pwrite64:error=ENOSPC"])
def test_a_write_that_fails_is_an_error_and_the_server_goes_on(server, client, trace, fault):
    member = join(client, "a")
    client.submit("work", id="before")
    with trace(server, fault):
        for write in (
            lambda: client.submit("work", id="during"),
            lambda: client.apply_topology(_RING),
            lambda: join(client, "b"),
            lambda: member.leave(DEADLINE),
        ):
            with pytest.raises(Unreachable, match="check its disk"):
                write()
        assert (client.job("during"), client.list_agents()) == (None, ["a"])
    eventually(lambda: not client.list_agents(), "the end of the lease")
    client.submit("work", id="after")
    server.kill()
    server.start()
    assert [id for id in ("before", "during", "after") if client.job(id)] == ["before", "after"]
    assert client.get_topology() == {"links": []}


def test_a_sync_that_outlasts_the_lease_does_not_end_it(trace):
    with (
        ControlPlane(lease=0.5) as server,
        ctrlplane.Client(server.url) as client,
        trace(server, "fdatasync:delay_enter=800ms:when=1"),
    ):
        began = time.monotonic()
        member = join(client, "a")
        assert time.monotonic() - began > 0.5
        member.update(regions("r"))
