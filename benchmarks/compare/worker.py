"""One process of a contender. It serves the driver's calls on the pipe whose number it is given.

It also runs in the other engines' environment, which lacks meshrdma, and on older versions of
meshrdma. So it imports only numpy and its contender, and has its own small loop for the protocol of
`meshrdma._cli.children.BaseChild`.
"""

import importlib
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

from . import memory, mesh, timing, workloads
from .cases import TRANSFERS, Case
from .contenders import Endpoint, Params, Setup

# Some peers call a write done once it is in the socket, so the target may see it a little later.
_WRITE_LANDING_SECONDS = 5.0


class Worker:
    """The driver calls these methods."""

    _endpoint: Endpoint

    def open(self, family: str, setup: Setup) -> Params:
        endpoint: Endpoint = _contender(family).open_endpoint(setup)
        self._endpoint = endpoint
        return endpoint.params()

    def connect(self, peer: Params) -> None:
        self._endpoint.connect(peer)

    def fill(self, name: str) -> None:
        memory.fill(*self._buffer_and_case(name))

    def clear(self, name: str) -> None:
        memory.clear(*self._buffer_and_case(name))

    def verify(self, name: str) -> None:
        buffer, case = self._buffer_and_case(name)
        deadline = time.monotonic() + (_WRITE_LANDING_SECONDS if case.direction == "write" else 0)
        while not memory.arrived(buffer, case):
            if time.monotonic() > deadline:
                raise AssertionError(f"{name}: the destination does not hold the source's bytes")
            time.sleep(0.01)

    def serve(self, name: str) -> None:
        workloads.serve(self._endpoint, TRANSFERS[name])

    def call_once(self, name: str) -> None:
        workloads.call_once(self._endpoint, TRANSFERS[name])

    def measure(self, name: str, seconds: float) -> dict[str, float]:
        return workloads.measure(self._endpoint, TRANSFERS[name], seconds)

    def idle(self, seconds: float) -> float:
        return timing.idle_cpu(seconds)

    def close(self) -> None:
        self._endpoint.close()

    def run_mesh(self, family: str, url: str) -> dict[str, float]:
        return mesh.run(_contender(family).MeshMember, url)

    def _buffer_and_case(self, name: str) -> tuple[memory.Bytes, Case]:
        case = TRANSFERS[name]
        return self._endpoint.buffers[case.region], case


def _contender(family: str) -> Any:
    return importlib.import_module(f"{__package__}.contenders.{family}")


def main() -> None:
    """An exception ends the process, and the driver reports the traceback from the log."""
    worker = Worker()
    with Connection(int(sys.argv[1])) as pipe:
        while True:
            try:
                function, arguments = pipe.recv()
            except EOFError:
                return
            pipe.send((function(worker, *arguments), None))


if __name__ == "__main__":
    main()
