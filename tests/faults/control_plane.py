"""A real `ctrlplane serve` that can be killed, frozen and started again at the same URL."""

import select
import signal
import socket
import subprocess
import sys
import tempfile

from tests.support.waiting import DEADLINE


class ControlPlane:
    def __init__(self, lease, store=None):
        self._store = store
        self._lease = lease
        self._folder = tempfile.TemporaryDirectory(prefix="meshrdma-faults-")
        self._stores = 0
        self._process = None
        # The port is bound but not listening, so that no other program takes it during a restart.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self._port = self._reservation.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.kill()
        self._reservation.close()
        self._folder.cleanup()

    def start(self, *, keep_store=True):
        self._stores += not keep_store
        store = self._store or f"sqlite:///{self._folder.name}/{self._stores}.db"
        flags = [f"--port={self._port}", f"--store={store}", f"--lease={self._lease}"]
        self._process = subprocess.Popen(
            [sys.executable, "-m", "ctrlplane", "serve", *flags], stdout=subprocess.PIPE, text=True
        )
        output = self._process.stdout
        if not (select.select([output], [], [], DEADLINE)[0] and self.url in output.readline()):
            self.kill()
            raise AssertionError(
                f"no control plane within {DEADLINE} s: exit code {self.exit_code}"
            )

    def kill(self):
        with self._process:
            self._process.kill()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    @property
    def exit_code(self):
        """The server's exit code, or None while it runs."""
        return self._process.poll()
