"""NIXL over UCX. The environment decides between TCP and the same-host transports."""

import atexit
import os

import numpy as np
from nixl_cu12 import nixl_agent, nixl_agent_config, nixl_xfer_handle

from ..cases import Case
from ..timing import Call
from . import Endpoint, Params, Setup


class NixlEndpoint(Endpoint):
    def __init__(self, setup: Setup) -> None:
        # The initiator polls for itself, and a progress thread there would only compete with it.
        config = nixl_agent_config(enable_prog_thread=setup.role == "target", backends=["UCX"])
        self._agent = nixl_agent(setup.role, config)
        self.buffers = setup.allocate()
        regions = [(buffer.ctypes.data, buffer.nbytes, 0, "") for buffer in self.buffers.values()]
        self._registration = self._agent.register_memory(regions, "DRAM")

    def params(self) -> Params:
        return {"metadata": self._agent.get_agent_metadata().hex(), "addresses": self.addresses()}

    def connect(self, peer: Params) -> None:
        self._peer = self._agent.add_remote_agent(bytes.fromhex(peer["metadata"]))
        self._peer_addresses = peer["addresses"]

    def prepare(self, case: Case) -> Call:
        """Uses prepared descriptor lists, which are NIXL's form of a resolved handle."""
        agent, size, operation = self._agent, case.size, case.direction.upper()
        post, check = agent.transfer, agent.check_xfer_state

        def every_slot(owner: str, address: int) -> object:
            slots = np.zeros((case.span // size, 3), np.uint64)
            slots[:, 0] = np.arange(address, address + case.span, size)
            slots[:, 1] = size
            return agent.prep_xfer_dlist(owner, slots, "DRAM")

        local = every_slot("NIXL_INIT_AGENT", self.addresses()[case.region])
        remote = every_slot(self._peer, self._peer_addresses[case.region])
        local_slots, remote_slots = ((side // size).astype(np.int32) for side in case.offsets())

        def build() -> nixl_xfer_handle:
            return agent.make_prepped_xfer(operation, local, local_slots, remote, remote_slots)

        # Posting one request again and again is NIXL's fastest style, but batches must be built.
        reusable = build() if case.pieces == 1 else None

        def transfer() -> None:
            request = reusable or build()  # released when its last reference goes
            state = post(request)
            while state == "PROC":
                state = check(request)
            if state != "DONE":
                raise RuntimeError(f"NIXL ended a transfer in state {state}")

        return transfer

    def close(self) -> None:
        self._agent.remove_remote_agent(self._peer)
        self._agent.deregister_memory(self._registration)
        # The libnl in NIXL's wheel crashes in its destructor, in any process that made an agent.
        atexit.register(os._exit, 0)


open_endpoint = NixlEndpoint
