"""A server keeps neither queued nor finished jobs in its memory, on any store."""

import base64

import pytest

import ctrlplane
import meshrdma
from ctrlplane._server.embedded import ServerThread
from ctrlplane._server.services import dispatcher
from ctrlplane._server.services import jobs as job_service
from ctrlplane._server.settings import Settings
from ctrlplane._server.store import MEMORY_URL
from tests.faults.control_plane import ControlPlane
from tests.support.waiting import DEADLINE, eventually

_MB = 10**6
_TEXT = "x" * 500_000


def peak_bytes(server):
    with open(f"/proc/{server._process.pid}/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


def run_all(client, jobs):
    with meshrdma.start_peer_agent(client.url) as agent:
        agent.on_command("echo", lambda command: command.args)
        jobs[-1].result(3 * DEADLINE)


def test_a_server_with_a_file_holds_neither_arguments_nor_results():
    with ControlPlane(10) as server, ctrlplane.Client(server.url) as client:
        empty = peak_bytes(server)
        jobs = [client.submit("echo", _TEXT) for _ in range(40)]
        assert peak_bytes(server) - empty < 10 * _MB  # The arguments are 20 MB.
        run_all(client, jobs)
        assert peak_bytes(server) - empty < 20 * _MB
        server.kill()
        server.start()
        assert peak_bytes(server) - empty < 10 * _MB
        assert jobs[0].result(0) == _TEXT


def test_a_server_without_a_file_holds_only_its_cache():
    with ControlPlane(10, MEMORY_URL) as server, ctrlplane.Client(server.url) as client:
        empty = peak_bytes(server)
        for number in range(140):
            client.submit("echo", _TEXT, id=str(number)).cancel()
        assert peak_bytes(server) - empty < 50 * _MB  # The arguments are 70 MB.
        assert client.submit("echo", _TEXT, id="0").state == "cancelled"


def test_a_replica_on_etcd_loads_neither_arguments_nor_results(etcd):
    with ControlPlane(10, etcd.url()) as server, ctrlplane.Client(server.url) as client:
        empty = peak_bytes(server)
        jobs = [client.submit("echo", _TEXT) for _ in range(6)]
        run_all(client, jobs)
        server.kill()
        server.start()
        assert peak_bytes(server) - empty < 4 * _MB  # They are 6 MB, and more in transit.
        assert jobs[0].result(0) == _TEXT


@pytest.mark.parametrize("size", [600, 5000])  # Only the larger has a key of its own.
def test_a_job_is_whole_at_every_step(size):
    text = "é" * (size // 2)

    def fail(command):
        raise RuntimeError(f"{command.args[:1500]} in attempt {command.attempt}")

    with ControlPlane(10, MEMORY_URL) as server, ctrlplane.Client(server.url) as client:
        job, cancelled = client.submit("work", text, id="j", retries=1), client.submit("no", text)
        assert cancelled.cancel()
        with meshrdma.start_peer_agent(server.url) as leaver:
            leaver.on_command("work", lambda command: eventually(lambda: command.cancelled))
            eventually(lambda: job.state == "running")
        with meshrdma.start_peer_agent(server.url) as agent:
            agent.on_command("work", fail)
            agent.on_command("echo", lambda command: command.args)
            with pytest.raises(ctrlplane.CommandFailed, match=f"{text[:1500]} in attempt 2"):
                job.result(DEADLINE)
            assert client.submit("echo", text, id="e").result(DEADLINE) == text
        assert client.submit("echo", text, id="e").result(0) == text
        assert client.submit("no", text, id=cancelled.id).state == "cancelled"
        with pytest.raises(ctrlplane.ControlPlaneError, match="differs"):
            client.submit("echo", text + "!", id="e")


def test_jobs_cannot_fill_the_quota_of_etcd(etcd, monkeypatch):
    for module in (dispatcher, job_service):
        monkeypatch.setattr(module, "MAX_SHARED_JOB_BYTES", 25_000)
    url = etcd.url()
    with ServerThread(Settings(store=url)) as server, ctrlplane.Client(server.url) as client:
        for first, second in ("01", "23"):
            queued = [client.submit("work", "x" * 10_000, id=id) for id in (first, second)]
            with pytest.raises(ctrlplane.ControlPlaneError, match="may take 25000 bytes"):
                client.submit("work", "x" * 10_000)
            for job in queued:
                job.cancel()
        eventually(lambda: [id for id in "0123" if client.job(id)] == ["2", "3"])
    root = url.rpartition("/")[2]
    ends = [base64.b64encode(f"{root}/jobs{end}".encode()).decode() for end in "/0"]
    assert etcd.post(0, "/v3/kv/range", {"key": ends[0], "range_end": ends[1]})["count"] == "2"
