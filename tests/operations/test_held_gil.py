"""A program that holds the GIL keeps its lease, and one that is stopped or killed does not."""

import contextlib
import ctypes
import fcntl
import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import ctrlplane
from ctrlplane._server.embedded import ServerThread
from ctrlplane._server.settings import Settings
from meshrdma import weights
from meshrdma._testing import Hooks
from tests.faults.control_plane import ControlPlane
from tests.faults.network import TOKEN, Network
from tests.support.mesh import Mesh
from tests.support.needs import require
from tests.support.waiting import DEADLINE, eventually

LEASE = 2
LONG_LEASE = 60  # No test lasts until a heartbeat of this term is overdue.
GRACE = 1  # the seconds that an agent has after its last watch has dropped


class Gate:
    """A locked file. A thread that waits for it in `hold_gil` keeps the GIL until `open`."""

    def __init__(self, path):
        self.path = str(path)
        self._file = open(path, "w")  # noqa: SIM115
        fcntl.flock(self._file, fcntl.LOCK_EX)

    def await_holder(self, target):
        def is_waiting():
            locks = Path("/proc/locks").read_text().splitlines()
            return any("->" in line and f" {target.pid} " in line for line in locks)

        eventually(is_waiting, "the hold on the GIL")

    def hold(self, target, first=lambda it: None):
        path = self.path
        target.begin(lambda it: first(it) or hold_gil(path))
        self.await_holder(target)

    def open(self):
        self._file.close()


def hold_gil(path):
    with open(path) as file:
        while ctypes.PyDLL(None).flock(file.fileno(), fcntl.LOCK_SH):
            pass  # A signal has interrupted it.


@pytest.fixture
def gate(tmp_path):
    yield (gate := Gate(tmp_path / "gate"))
    gate.open()


@contextlib.contextmanager
def mesh_at(url, token=None):
    with Mesh(url) as mesh, ctrlplane.Client(url, mesh.scope, token) as client:
        yield mesh, client


def keepers(target):
    """List the target's children that are keepers, or zombies of any kind."""
    found = []
    for child in psutil.Process(target.pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if child.status() == psutil.STATUS_ZOMBIE or "keeper" in " ".join(child.cmdline()):
                found.append(child)
    return found


def keeper_of(target):
    return eventually(lambda: keepers(target), "the keeper's process")[0]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_stays(condition, seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        assert condition()
        time.sleep(0.05)


def close_watch(it):
    Hooks(it.agent).close_watch_for_good()  # The next must not open before the GIL is held.


def test_a_handler_that_holds_the_gil_keeps_its_job_and_weights(gate):
    with ControlPlane(LEASE) as server, mesh_at(server.url) as (mesh, client):
        target, reader, path = mesh.target("busy"), mesh.agent(), gate.path
        target.run(lambda it: weights.publish(it.agent, "w", {"a": np.ones(5)}, version=1).wait())
        target.run(lambda it: it.agent.on_command("load", lambda _: hold_gil(path) or "loaded"))
        contents = target.register("kv", 100)
        remote = reader.remote("busy", "kv")
        job = client.submit("load", to="busy")
        gate.await_holder(target)

        assert_stays(lambda: job.state == "running", 1.5 * LEASE)
        assert weights.latest(reader, "w", timeout=1) == 1
        gate.open()

        assert job.result(DEADLINE) == "loaded"
        assert (remote.read().wait() == contents).all()
        assert weights.pull(reader, "w").version == 1
        target.await_watch(client)
        eventually(lambda: not keepers(target), "the end of the keeper's process")


def test_a_stopped_program_loses_its_lease_and_joins_again(gate):
    with ControlPlane(LEASE) as server, mesh_at(server.url) as (mesh, client):
        gate.hold(target := mesh.target("busy"))
        keeper = keeper_of(target)
        eventually(lambda: keeper.net_connections(), "the keeper's watch")
        target.freeze()
        eventually(lambda: not client.list_agents(), "the loss", timeout=2 * LEASE)
        target.thaw()
        gate.open()
        eventually(client.list_agents, "the new join")


def test_a_watch_that_the_agent_has_closed_costs_no_lease_but_a_kill_does(gate):
    def prepare(it):
        os.set_inheritable(os.pipe()[1], True)
        close_watch(it)

    with ControlPlane(LONG_LEASE) as server, mesh_at(server.url) as (mesh, client):
        (target := mesh.target("busy")).await_watch(client)
        gate.hold(target, prepare)
        keeper = keeper_of(target)
        assert_stays(client.list_agents, 1.5 * GRACE)
        files = [it for it in Path(f"/proc/{keeper.pid}/fd").iterdir() if int(it.name) > 2]
        assert [os.readlink(it).partition(":")[0] for it in files] == ["socket"]

        os.kill(target.pid, signal.SIGKILL)
        eventually(lambda: not client.list_agents(), "the loss")
        assert has_ended(keeper)


@pytest.mark.thorough
def test_the_lease_outlasts_a_restart_of_one_replica_and_a_freeze_of_the_other(
    gate, etcd, monkeypatch
):
    monkeypatch.setenv("MESHRDMA_TOKEN", TOKEN)
    store = etcd.url()
    with (
        ControlPlane(LEASE, store) as first,
        ControlPlane(LEASE, store) as second,
        Mesh(f"{first.url},{second.url}".replace("http:", "https:")) as mesh,
        ctrlplane.Client(second.url, mesh.scope) as client,
    ):
        gate.hold(target := mesh.target("busy", token=ctrlplane.scoped_token(mesh.scope)))
        keeper_of(target)
        second.kill()
        second.start()
        first.freeze()
        assert_stays(client.list_agents, 1.5 * LEASE)


_NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
http {{
  access_log off; client_body_temp_path body; proxy_temp_path proxy;
  server {{
    listen 127.0.0.1:{port} ssl; ssl_certificate cert.pem; ssl_certificate_key key.pem;
    location /mesh/ {{ proxy_pass {url}/; proxy_buffering off; }}
  }}
}}
"""


@contextlib.contextmanager
def nginx(folder, port):
    def is_listening():
        with socket.socket() as sock:
            return not sock.connect_ex(("127.0.0.1", port))

    with subprocess.Popen(["nginx", "-e", "stderr", "-p", folder, "-c", "nginx.conf"]) as process:
        try:
            eventually(is_listening, "nginx")
            yield
        finally:
            process.kill()


def test_a_proxy_with_tls_may_drop_the_unread_watch(gate, tmp_path, monkeypatch):
    require(shutil.which("nginx") and shutil.which("openssl"), "nginx", "install nginx-light")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1 -out cert.pem -keyout key.pem"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
    token = "a-secret-token"
    with (
        ServerThread(Settings(port=0, token=token, lease=LONG_LEASE)) as server,
        socket.socket() as reservation,
    ):
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        port = reservation.getsockname()[1]
        (tmp_path / "nginx.conf").write_text(_NGINX.format(port=port, url=server.url))
        with mesh_at(f"https://127.0.0.1:{port}/mesh", token) as (mesh, client):
            with nginx(tmp_path, port):
                (target := mesh.target("busy", token=token)).await_watch(client)
                gate.hold(target)
            with nginx(tmp_path, port):
                assert_stays(client.list_agents, 1.5 * GRACE)
                keeper = keeper_of(target)
                assert token not in str([keeper.cmdline(), keeper.environ()])
                gate.open()
                target.finish()
                assert client.submit("ping", to="busy").result(DEADLINE) == "pong"


@pytest.mark.thorough
def test_the_keeper_finds_the_zone_of_a_link_local_address(gate):
    with Network(ipv6="fe80::") as network:
        host, url, switch = network.host("busy"), network.url, network.switch
        switch.run(lambda it: setattr(it, "client", ctrlplane.Client(url, token=TOKEN)))
        host.run(lambda it: it.agent.on_command("ping", lambda command: "pong"))
        switch.run(lambda it: it.client.submit("ping", to="busy").result(DEADLINE))
        gate.hold(host, close_watch)
        assert_stays(lambda: switch.run(lambda it: it.client.list_agents()), 1.5 * GRACE)


@pytest.mark.parametrize("ending", ["shutdown", "eviction", "fork and kill"])
def test_the_keeper_ends_with_its_agent(gate, ending):
    def fork(it):
        if (pid := os.fork()) == 0:
            time.sleep(DEADLINE)
            os._exit(0)
        return pid

    with ControlPlane(0.5) as server, Mesh(server.url) as mesh:
        target = mesh.target("busy")
        target.run(lambda it: signal.signal(signal.SIGCHLD, signal.SIG_IGN) and None)
        if ending != "eviction":
            server.kill()  # The lease stays at risk, so nothing else ends the keeper's process.
        gate.hold(target)
        keeper = keeper_of(target)
        if ending == "shutdown":
            keeper.kill()
            keeper = eventually(lambda: set(keepers(target)) - {keeper}, "another keeper").pop()
        if ending == "eviction":
            mesh.agent("busy", replace=True)
        gate.open()
        target.finish()
        if ending == "shutdown":
            target.run(lambda it: it.agent.shutdown())
        elif ending == "fork and kill":
            mesh.callback(os.kill, target.run(fork), signal.SIGKILL)
            os.kill(target.pid, signal.SIGKILL)
        eventually(lambda: has_ended(keeper), "the end of the keeper's process", DEADLINE / 2)


def test_an_outage_alone_starts_no_process():
    with ControlPlane(0.5) as server, Mesh(server.url) as mesh:
        target = mesh.target()
        server.freeze()
        assert_stays(lambda: not keepers(target), 1)
