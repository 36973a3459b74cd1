"""meshrdma, with default settings apart from the transport and, in one entry, encryption."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import meshrdma

from .. import paged
from ..cases import PAGED_KV, Case, Read
from ..memory import Bytes
from ..timing import Call
from . import FullEndpoint, Params, Setup

_NEW_REGION = "new"


class MeshrdmaEndpoint(FullEndpoint):
    def __init__(self, setup: Setup) -> None:
        self._transport = setup.options["transport"]
        self._encryption = setup.options.get("encryption")
        # It is passed only if it is set, since `against` also runs commits that lack the argument.
        encrypt = {"encrypt": setup.options["encrypt"]} if "encrypt" in setup.options else {}
        self._agent = meshrdma.start_peer_agent(
            setup.address,
            alias=setup.role,
            device=setup.options.get("devices", {}).get(setup.role),
            transports=[self._transport],
            **encrypt,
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
        if self._encryption is not None and connection.encryption != self._encryption:
            raise AssertionError(f"encryption is {connection.encryption}, not {self._encryption}")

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

    def prepare_registration(self, array: Bytes) -> Call:
        register, unregister = self._agent.register_tensor, self._agent.unregister_memory_region

        def cycle() -> None:
            register(_NEW_REGION, array)
            unregister(_NEW_REGION)

        return cycle

    def read_into_new(self, case: Case, array: Bytes) -> None:
        agent, peer = self._agent, self._peer
        handles = agent.register_tensor(_NEW_REGION, array), agent.get_handle(case.region, peer)
        agent.read(peer, [(*handles, 0, 0, case.size)]).wait()
        agent.unregister_memory_region(_NEW_REGION)

    def prepare_notifications(self) -> tuple[Callable[[bytes], object], Callable[[], bytes]]:
        next_notification = self._agent.next_notification
        send = functools.partial(self._agent.notify, self._peer)
        return send, lambda: next_notification().wait().payload

    def prepare_reads(
        self, case: Case, reads: Sequence[Read]
    ) -> tuple[Callable[[], list[Any]], Callable[[Any], object]]:
        agent, peer, read = self._agent, self._peer, self._agent.read
        local, remote = agent.get_handle(case.region), agent.get_handle(case.region, peer)
        batches = [
            [(local, remote, there, here, length) for here, there, length in pieces]
            for pieces in reads
        ]
        return lambda: [read(peer, batch) for batch in batches], meshrdma.Transfer.wait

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
