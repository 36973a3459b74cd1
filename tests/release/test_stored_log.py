"""The files that a killed server of commit 1a2b2a3 left behind open whole. Never regenerate them.

Real agents of that commit wrote them, and all of the data is still in the write-ahead log.
"""

import contextlib
import tarfile
from pathlib import Path

import pytest

import ctrlplane
import meshrdma
from ctrlplane._server.embedded import ServerThread
from ctrlplane._server.settings import Settings
from meshrdma import weights
from tests.support.waiting import DEADLINE

_ARCHIVE = Path(__file__).with_name("frozen") / "store-1-killed.tar.xz"


@pytest.fixture
def serve(tmp_path):
    with tarfile.open(_ARCHIVE) as archive:
        for name in ("store.db", "store.db-wal"):
            (tmp_path / name).write_bytes(archive.extractfile(name).read())

    @contextlib.contextmanager
    def serve():
        settings = Settings(store=f"sqlite:///{tmp_path}/store.db", keep_finished=1e12)
        with ServerThread(settings) as server, ctrlplane.Client(server.url, "team/a") as client:
            yield client

    return serve


def test_agents_topologies_and_weights(serve):
    for _ in range(2):
        with serve() as client, meshrdma.start_peer_agent(client.url, "new", scope="team/a") as new:
            assert client.list_agents() == ["drained", "new", "trainer/0", "trainer/1", "worker"]
            assert client.get_resource("drained")["state"] == "draining"
            assert client.get_resource("trainer/0")["regions"]["kv 100%"]["shape"] == [2, 3]
            ring, star = client.get_topology()["links"]
            assert (ring["qp_num"], star["to"], star["transport"]) == (4, {"role": "worker"}, "tcp")
            assert client.topology_status()["wanted"] == 4  # One is declared by an agent.
            with ctrlplane.Client(client.url, "other") as other:
                assert other.get_topology() == {"links": [{"kind": "full-mesh"}]}
            # Only one of the two ranks had published version 8.
            assert weights.latest(new, "policy", timeout=DEADLINE) == 7


def test_finished_jobs_keep_their_whole_outcomes(serve):
    with serve() as client:
        assert client.job("small").result(0) == {"loss": 0.25}
        assert client.submit("echo", ["x" * 50_000], id="large").result(0) == ["x" * 50_000]
        assert client.job("cancelled").state == "cancelled"
        with pytest.raises(ctrlplane.CommandFailed, match=r"é{2000} the end"):
            client.job("failed").result(0)


def test_queued_jobs_run_in_order_and_a_running_one_is_retried(serve):
    ran = []
    with serve() as client:
        assert (client.job("running").state, client.job("running").agent) == ("running", "worker")
        with meshrdma.start_peer_agent(client.url, "worker", scope="team/a", replace=True) as agent:
            agent.on_command("later", lambda command: ran.append(command.args) or command.args)
            agent.on_command("hang", lambda command: [command.args, command.attempt])
            client.job("queued-b").result(DEADLINE)
            client.job("running").result(DEADLINE)
    assert ran == [1, "y" * 50_000, None]
    with serve() as client:
        assert client.job("queued-a").result(0) == "y" * 50_000
        assert client.job("running").result(0) == ["z" * 5000, 2]
