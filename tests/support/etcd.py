"""A real etcd cluster on loopback."""

import contextlib
import json
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import urllib.request

from tests.support.needs import require
from tests.support.waiting import eventually

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Etcd(contextlib.ExitStack):
    def __init__(self, size=1, *flags):
        super().__init__()
        require(shutil.which("etcd"), "etcd", "apt-get install etcd-server")
        self._flags = flags
        self._folder = self.enter_context(tempfile.TemporaryDirectory(prefix="meshrdma-etcd-"))
        self.clients = [self._reserve() for _ in range(size)]
        self._peers = [self._reserve() for _ in range(size)]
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
        return f"etcd://{','.join(self.clients)}/test-{secrets.token_hex(4)}"

    def start(self, index):
        cluster = ",".join(f"m{i}=http://{peer}" for i, peer in enumerate(self._peers))
        client, peer = f"http://{self.clients[index]}", f"http://{self._peers[index]}"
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
            ["etcd", *(f"--{name}={value}" for name, value in options.items()), *self._flags],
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
        url = f"http://{self.clients[index]}{path}"
        with _direct.open(url, json.dumps(body).encode(), timeout=5) as response:
            return json.load(response)

    def _reserve(self):
        """Reserve a port by binding it without listening, so that no other program is given it."""
        reservation = self.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{reservation.getsockname()[1]}"
