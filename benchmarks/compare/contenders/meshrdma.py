"""meshrdma, with default settings apart from the choice of transport."""

from typing import Any

import numpy as np

import meshrdma

from .. import paged
from ..cases import PAGED_KV, Case
from ..timing import Call
from . import Endpoint, Params, Setup


class MeshrdmaEndpoint(Endpoint):
    def __init__(self, setup: Setup) -> None:
        self._transport = setup.options["transport"]
        self._agent = meshrdma.start_peer_agent(
            setup.address,
            alias=setup.role,
            device=setup.options.get("devices", {}).get(setup.role),
            transports=[self._transport],
        )
        if setup.options.get("agent_memory"):
            self.buffers = {
                region: np.asarray(self._agent.empty(region, (size,), np.uint8))
                for region, size in setup.sizes.items()
            }
        else:
            self.buffers = setup.allocate()
            self._agent.register_tensors(self.buffers)
        if setup.role == "target" and setup.sizes.get(PAGED_KV.region) == PAGED_KV.span:
            paged.register(self._agent, self.buffers[PAGED_KV.region])

    def params(self) -> Params:
        return {"alias": self._agent.alias}

    def connect(self, peer: Params) -> None:
        self._peer = peer["alias"]
        connection = self._agent.connect_to(self._peer).wait()
        if connection.transport != self._transport:
            raise AssertionError(f"asked for {self._transport} and got {connection.transport}")

    def prepare(self, case: Case) -> Call:
        agent, peer, size = self._agent, self._peer, case.size
        if case is PAGED_KV:
            submit = paged.submitter(agent, peer, self.buffers[case.region])
            return lambda: submit().wait()
        local, remote = agent.get_handle(case.region), agent.get_handle(case.region, peer)
        if case.pieces == 1:
            move = agent.read if case.direction == "read" else agent.write
            assignments = [(local, remote, 0, 0, size)]
            return lambda: move(peer, assignments).wait()
        read_many = agent.read_many
        local_offsets, remote_offsets = case.offsets()
        return lambda: read_many(
            local, remote, local_offsets=local_offsets, remote_offsets=remote_offsets, lengths=size
        ).wait()

    def close(self) -> None:
        self._agent.shutdown()


class MeshMember:
    def __init__(self, url: str) -> None:
        self.agent = meshrdma.start_peer_agent(url)

    def connect(self, peer: str) -> Any:
        return self.agent.connect_to(peer)

    def read(self, connection: Any, local: str, remote: str, length: int) -> None:
        agent, peer = self.agent, connection.peer_alias
        handles = agent.get_handle(local), agent.get_handle(remote, peer)
        agent.read(peer, [(*handles, 0, 0, length)]).wait()


open_endpoint = MeshrdmaEndpoint
