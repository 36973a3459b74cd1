"""DLSlime over TCP, called on the connection's endpoint, which skips the agent's Python layer."""

from typing import Any

import dlslime

from ..cases import Case
from ..timing import Call
from . import Endpoint, Params, Setup

# Completion is a 32-bit mask: with more pieces in a call, wait() returns before the data is there.
_PIECES_PER_CALL = 32


class DlslimeEndpoint(Endpoint):
    def __init__(self, setup: Setup) -> None:
        self._agent = dlslime.start_peer_agent(setup.address, alias=setup.role)
        self.buffers = setup.allocate()
        for region, buffer in self.buffers.items():
            self._agent.register_memory_region(region, buffer.ctypes.data, 0, buffer.nbytes)

    def params(self) -> Params:
        return {"alias": self._agent.alias}

    def connect(self, peer: Params) -> None:
        connection = _connect(self._agent, peer["alias"]).wait()
        self._endpoint = connection.endpoint
        self._handles = {region: _handles(connection, region, region) for region in self.buffers}

    def prepare(self, case: Case) -> Call:
        endpoint, size = self._endpoint, case.size
        local, remote = self._handles[case.region]
        move = endpoint.read if case.direction == "read" else endpoint.write
        whole = [(local, remote, 0, 0, size)]
        local_offsets, remote_offsets = case.offsets()

        def transfer() -> None:
            if status := move(whole).wait():
                raise _failure(status)

        def read_batch() -> None:
            offsets = zip(remote_offsets.tolist(), local_offsets.tolist(), strict=True)
            pieces = [(local, remote, origin, to, size) for origin, to in offsets]
            for first in range(0, len(pieces), _PIECES_PER_CALL):
                if status := move(pieces[first : first + _PIECES_PER_CALL]).wait():
                    raise _failure(status)

        return transfer if case.pieces == 1 else read_batch

    def close(self) -> None:
        self._agent.shutdown()


class MeshMember:
    def __init__(self, url: str) -> None:
        self.agent = dlslime.start_peer_agent(url)

    def connect(self, peer: str) -> Any:
        return _connect(self.agent, peer)

    def read(self, connection: Any, local: str, remote: str, length: int) -> None:
        handles = _handles(connection, local, remote)
        if status := connection.endpoint.read([(*handles, 0, 0, length)]).wait():
            raise _failure(status)


def _failure(status: int) -> RuntimeError:
    return RuntimeError(f"DLSlime ended a transfer with status {status}")


def _connect(agent: Any, peer: str) -> Any:
    return agent.connect_to(peer, transport="tcp", local_host="127.0.0.1")


def _handles(connection: Any, local: str, remote: str) -> tuple[int, int]:
    """The agent's own get_handle does not work on TCP connections."""
    endpoint = connection.endpoint
    ours = endpoint.mr_info()[local]
    theirs = connection.peer_endpoint_info["mr_info"][remote]
    return (
        # A second name for a known address gives back its handle; the same name is refused.
        endpoint.register_memory_region(f"{local}-again", ours["addr"], 0, ours["length"]),
        endpoint.register_remote_memory_region(remote, theirs),
    )


open_endpoint = DlslimeEndpoint
