"""Sets up the keeper, which keeps the agent's lease while its program holds the GIL.

csrc/engine/keeper.h is its thread, and `keeper_process.py` the process that the thread may start.
"""

import json
import logging
import os
import sys
import time

import ctrlplane
from ctrlplane._client.http.endpoint import Endpoint
from ctrlplane._client.membership import Membership
from ctrlplane._schema.protocol import Beat, Caller, WatchRequest
from meshrdma._base.event_loop import EventLoop
from meshrdma._core import Keeper

_log = logging.getLogger("meshrdma")

# A heartbeat is overdue after this share of a term. The agent sends one after each third.
OVERDUE = 0.4

_SCRIPT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "keeper_process.py")


def start_keeper(membership: Membership, lease: float, event_loop: EventLoop) -> Keeper:
    """The keeper must be closed after the event loop, which answers its probes, has stopped."""
    python, caller = _interpreter(), membership._caller()
    replicas = [_describe(endpoint, caller) for endpoint in membership._pool.endpoints]
    package = os.path.dirname(os.path.abspath(ctrlplane.__file__))
    line = json.dumps({"lease": lease, "replicas": replicas, "package": package}).encode() + b"\n"
    due_at = time.monotonic() + lease * OVERDUE
    keeper = Keeper(os.fsencode(python), os.fsencode(_SCRIPT), line, due_at)

    def answer() -> None:
        if code := keeper.answer():
            _log.warning(
                "the lease may have run out while the GIL was held, since %s did not run: %s",
                *(python, os.strerror(code)),
            )

    event_loop.post(event_loop.loop.add_reader, keeper.fileno(), answer)
    return keeper


def _describe(endpoint: Endpoint, caller: Caller) -> dict[str, object]:
    """Describe a replica and the two requests to it. Latin-1 carries any bytes through JSON."""

    def request(path: str, body: object) -> object:
        made = endpoint.request(path, body, 0)
        headers = {name: value.decode("latin-1") for name, value in made.headers.items()}
        return made.target, (made.body or b"").decode("latin-1"), headers

    return {
        "target": endpoint.target,
        "authority": endpoint.authority(),
        "heartbeat": request("/v1/heartbeat", Beat(caller)),
        "watch": request("/v1/watch", WatchRequest(caller)),
    }


def _interpreter() -> str:
    """In a program that embeds Python, `sys.executable` may be that program, or be missing."""
    if os.path.basename(sys.executable or "").startswith("python"):
        return sys.executable
    return os.path.join(sys.base_exec_prefix, "bin", f"python3.{sys.version_info.minor}")
