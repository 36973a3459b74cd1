"""The process that renews an agent's lease while the agent's own Python cannot run.

csrc/engine/keeper.c runs this file as a script, without site-packages. It imports only the standard
library and the client's dialler, which needs no more. Its input is one line of JSON from
`keeper.py`, and then a byte on every tick. Each request waits for a new tick, so a stopped agent
loses its lease. The input ends when the agent's process does.

It keeps a watch open too, because the control plane removes an agent whose last watch drops. It
speaks to all the replicas at once, so that a frozen one delays nothing.
"""

import contextlib
import http.client
import json
import os
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

_RETRY_SECONDS = 0.1
_READ_BYTES = 64 * 1024


class _Replica:
    def __init__(self, settings: dict[str, Any], lease: float, ticked: threading.Condition) -> None:
        from ctrlplane._client.http.dialler import Dialler, Target
        from ctrlplane._client.http.sockets import Sockets

        self._settings, self._lease, self._ticked = settings, lease, ticked
        self._sockets = Sockets()
        self._dialler = Dialler(Target(*settings["target"]), lambda: settings["authority"])

    def send_heartbeat(self) -> None:
        with self._post("heartbeat") as response:
            self._lease = json.load(response)["lease"]
        time.sleep(self._lease / 3)

    def follow_watch(self) -> None:
        with self._post("watch") as response:
            while response.read1(_READ_BYTES):
                pass  # The agent's own watch is told the same.

    @contextlib.contextmanager
    def _post(self, name: str) -> Iterator[http.client.HTTPResponse]:
        with self._ticked:
            self._ticked.wait()
        target, body, headers = self._settings[name]
        # A healthy watch has a line every half term. A lost heartbeat must leave time for another.
        timeout = max(self._lease / (1 if name == "watch" else 3), 1.0)
        connection = http.client.HTTPConnection(
            self._dialler.target.host, self._dialler.target.port
        )
        sock = connection.sock = self._dialler.dial(self._sockets, timeout)
        try:
            connection.request("POST", target, body.encode("latin-1"), headers)
            with connection.getresponse() as response:
                if response.status != http.HTTPStatus.OK:
                    raise http.client.HTTPException(response.status)
                yield response
        finally:
            self._sockets.release(sock)


def _repeat(request: Callable[[], None]) -> None:
    while True:
        try:
            request()
        except (OSError, http.client.HTTPException):
            # The agent meets the same failure when it runs again, and reports it then.
            time.sleep(_RETRY_SECONDS)


def _exit_with(failure: threading.ExceptHookArgs) -> None:
    """End the whole process if one thread fails, so that the keeper thread starts another."""
    try:
        threading.__excepthook__(failure)
    finally:
        os._exit(1)


def _main() -> None:
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # The program's inheritable files are not ours.
    threading.excepthook = _exit_with
    if not (line := sys.stdin.buffer.readline()):
        return
    settings, ticked = json.loads(line), threading.Condition()
    # An empty package stands in for ctrlplane, whose own __init__ needs site-packages.
    package = sys.modules["ctrlplane"] = types.ModuleType("ctrlplane")
    package.__path__ = [settings["package"]]
    for each in settings["replicas"]:
        replica = _Replica(each, settings["lease"], ticked)
        for request in (replica.follow_watch, replica.send_heartbeat):
            threading.Thread(target=_repeat, args=[request], daemon=True).start()
    while os.read(sys.stdin.fileno(), _READ_BYTES):
        with ticked:
            ticked.notify_all()
    os._exit(0)  # The other threads may be in the middle of OpenSSL.


if __name__ == "__main__":
    _main()
