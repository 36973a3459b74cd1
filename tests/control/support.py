"""Builders of models, a watch reader and a server process for the control plane's tests."""

import queue
import re
import select
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import msgspec

from ctrlplane import ControlPlaneError
from ctrlplane._schema.models import (
    AgentRecord,
    Changes,
    ConnectionSpec,
    Contact,
    Host,
    Nic,
    Port,
    Region,
)
from ctrlplane._schema.pair_keys import run_of

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "ctrlplane"]
TIMEOUT = 15.0
CONTACT_SECRET = "the-contact-secret"


def owner_of(alias):
    """The owner secret for `record(alias)`. A Membership has its own secret and run."""
    return f"the owner secret of {alias}"


def record(alias, **labels):
    return AgentRecord(
        alias=alias,
        run=run_of(owner_of(alias)),
        labels=labels,
        host=Host("127.0.0.1", "testhost"),
        nics=[Nic("lo", "tcp", "AVAILABLE", [Port(1, "Loopback", "ACTIVE")])],
        transports=["tcp"],
        contact=Contact("127.0.0.1", 9, CONTACT_SECRET),
    )


def regions(*names):
    return Changes(regions={name: Region(name, 64, "rw") for name in names})


def specs(*peers):
    return Changes(specs={peer: ConnectionSpec() for peer in peers})


def post(server, path, body):
    """Send a body to a server as it is, without the client's checks."""
    return httpx.post(server.url + path, content=msgspec.json.encode(body), trust_env=False)


class Follower:
    """Iterates a watch on a thread, so that a test can wait for its next step with a deadline."""

    def __init__(self, watch):
        self.watch = watch
        self._steps = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def step(self):
        """Return the next batch, the error that ended the watch, or None if it ended normally."""
        return self._steps.get(timeout=TIMEOUT)

    def views(self):
        return {view.alias: view for view in self.step().views}

    def close(self):
        self.watch.close()
        self._thread.join(TIMEOUT)
        assert not self._thread.is_alive()

    def _run(self):
        try:
            for batch in self.watch:
                self._steps.put(batch)
        except ControlPlaneError as error:
            self._steps.put(error)
        else:
            self._steps.put(None)


class ServerProcess:
    def __init__(self, *flags):
        self.process = subprocess.Popen(
            [*COMMAND, "serve", *map(str, flags)],
            cwd=ROOT,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    def wait_ready(self):
        assert select.select([self.process.stdout], [], [], TIMEOUT)[0], "no line was printed"
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        self.url = re.search(r"https?://\S+", line).group()
        self.port = int(self.url.rpartition(":")[2])

    def stop(self, signal):
        """Send the signal, and return what the server wrote after its first line."""
        self.process.send_signal(signal)
        return "".join(self.process.communicate(timeout=TIMEOUT))
