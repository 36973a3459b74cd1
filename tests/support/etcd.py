"""A real etcd cluster on loopback."""

import base64
import contextlib
import json
import secrets
import shutil
import signal
import socket
import ssl
import subprocess
import tempfile
import urllib.request

from tests.support.needs import require
from tests.support.waiting import DEADLINE, eventually

KEPT = object()
# A lone member starts sooner with these, and grants leases as short as 1 s.
QUICK = ("--heartbeat-interval=10", "--election-timeout=50")


def encode(data):
    return base64.b64encode(data.encode() if isinstance(data, str) else data).decode()


class Etcd(contextlib.ExitStack):
    """With `tls`, which is a client's SSLContext, the flags must name the server's certificate."""

    def __init__(self, size=1, *flags, tls: ssl.SSLContext | None = None):
        super().__init__()
        require(shutil.which("etcd"), "etcd", "apt-get install etcd-server")
        self.flags = list(flags)
        self.token = None  # `post` sends it.
        self._scheme = "http" if tls is None else "https"
        self._direct = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
        )
        self._folder = self.enter_context(tempfile.TemporaryDirectory(prefix="meshrdma-etcd-"))
        self.clients = [self.reserve() for _ in range(size)]
        self._peers = [self.reserve() for _ in range(size)]
        self._processes = {}
        self.callback(lambda: [self.kill(index) for index in list(self._processes)])

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            for index in range(len(self.clients)):
                self.start(index)
            eventually(self.leader, "an etcd leader")
            undo.pop_all()
        return self

    def url(self):
        """Return a store URL with a new key prefix."""
        scheme = self._scheme.replace("http", "etcd")
        return f"{scheme}://{','.join(self.clients)}/test-{secrets.token_hex(4)}"

    def start(self, index):
        cluster = ",".join(f"m{i}=http://{peer}" for i, peer in enumerate(self._peers))
        client, peer = f"{self._scheme}://{self.clients[index]}", f"http://{self._peers[index]}"
        options = {
            "name": f"m{index}",
            "data-dir": f"{self._folder}/m{index}",
            "listen-client-urls": client,
            "advertise-client-urls": client,
            "listen-peer-urls": peer,
            "initial-advertise-peer-urls": peer,
            "initial-cluster": cluster,
        }
        self._processes[index] = subprocess.Popen(
            ["etcd", *(f"--{name}={value}" for name, value in options.items()), *self.flags],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": "/usr/bin:/usr/local/bin", "ETCD_UNSUPPORTED_ARCH": "arm64"},
            executable=shutil.which("etcd"),
        )

    def kill(self, index):
        with self._processes.pop(index) as process:
            process.kill()

    def freeze(self, index):
        self._processes[index].send_signal(signal.SIGSTOP)

    def back_up(self):
        """Return a copy of the only member's data, as it would be after a power cut."""
        self.freeze(0)
        try:
            return shutil.copytree(f"{self._folder}/m0", f"{self._folder}/{secrets.token_hex(4)}")
        finally:
            self._processes[0].send_signal(signal.SIGCONT)

    def restart(self, *, data=KEPT, meanwhile=None):
        """Kill the only member, and start it with the data of a backup, or with none.

        `meanwhile()` runs first with etcd on another port, where no client finds it.
        """
        self.kill(0)
        if data is not KEPT:
            shutil.rmtree(f"{self._folder}/m0")
            if data is not None:
                shutil.copytree(data, f"{self._folder}/m0")
        self.token = None
        if meanwhile is not None:
            usual, self.clients = self.clients, [self.reserve()]
            self.start(0)
            eventually(self.leader, "an etcd leader")
            meanwhile()
            self.kill(0)
            self.clients = usual
        self.start(0)
        eventually(self.leader, "an etcd leader")

    def put(self, key, value=b"", lease=0):
        """Write a key, and return the revision."""
        body = {"key": encode(key), "value": encode(value), "lease": str(lease)}
        return int(self.post(0, "/v3/kv/put", body)["header"]["revision"])

    def leader(self):
        """Return a list that holds the leader's index, or an empty list if there is no leader."""
        with contextlib.suppress(OSError):
            statuses = {i: self.post(i, "/v3/maintenance/status", {}) for i in self._processes}
            if all(status.get("leader") for status in statuses.values()):
                return [
                    i for i, it in statuses.items() if it["leader"] == it["header"]["member_id"]
                ]
        return []

    def post(self, index, path, body):
        url = f"{self._scheme}://{self.clients[index]}{path}"
        headers = {"Authorization": self.token} if self.token else {}
        request = urllib.request.Request(url, json.dumps(body).encode(), headers)
        with self._direct.open(request, timeout=DEADLINE) as response:
            return json.load(response)

    def reserve(self):
        """Reserve a port by binding it without listening, so that no other program is given it."""
        reservation = self.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{reservation.getsockname()[1]}"
