"""NIXL over UCX. The environment decides between TCP and the same-host transports."""

import atexit
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from nixl_cu12 import nixl_agent, nixl_agent_config, nixl_thread_sync_t, nixl_xfer_handle

from ..cases import Case, Read
from ..memory import Bytes
from ..timing import Call
from . import FullEndpoint, Params, Setup


class NixlEndpoint(FullEndpoint):
    def __init__(self, setup: Setup) -> None:
        # The initiator polls for itself, and a progress thread there would only compete with it.
        progress_threads = setup.options.get("progress_threads", ["target"])
        config = nixl_agent_config(
            enable_prog_thread=setup.role in progress_threads,
            backends=["UCX"],
            sync_mode=nixl_thread_sync_t[f"NIXL_THREAD_SYNC_{setup.options.get('sync', 'NONE')}"],
        )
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

    def prepare_registration(self, array: Bytes) -> Call:
        """The descriptor list is built beforehand, which is NIXL's fastest form."""
        register, deregister = self._agent.register_memory, self._agent.deregister_memory
        descriptors = self._describe(array)
        return lambda: deregister(register(descriptors))

    def read_into_new(self, case: Case, array: Bytes) -> None:
        registration = self._agent.register_memory(self._describe(array))
        request = self._request(case, array, [(0, 0, case.size)])
        self._wait((request, self._agent.transfer(request)))
        request.release()
        self._agent.deregister_memory(registration)

    def prepare_notifications(self) -> tuple[Callable[[bytes], object], Callable[[], bytes]]:
        poll = self._agent.get_new_notifs

        def receive() -> bytes:
            while not (by_peer := poll()):
                pass
            payload: bytes
            [[payload]] = by_peer.values()  # Only one is ever on its way.
            return payload

        return functools.partial(self._agent.send_notif, self._peer), receive

    def prepare_reads(
        self, case: Case, reads: Sequence[Read]
    ) -> tuple[Callable[[], list[Any]], Callable[[Any], object]]:
        """The requests are built once, and posted again and again."""
        post = self._agent.transfer
        requests = [self._request(case, self.buffers[case.region], pieces) for pieces in reads]
        return lambda: [(request, post(request)) for request in requests], self._wait

    def _describe(self, array: Bytes) -> object:
        return self._agent.get_reg_descs([(array.ctypes.data, array.nbytes, 0, "")], "DRAM")

    def _request(self, case: Case, destination: Bytes, pieces: Read) -> nixl_xfer_handle:
        agent, ours, theirs = (
            self._agent,
            destination.ctypes.data,
            self._peer_addresses[case.region],
        )
        local = agent.get_xfer_descs([(ours + at, size, 0) for at, _, size in pieces], "DRAM")
        remote = agent.get_xfer_descs([(theirs + at, size, 0) for _, at, size in pieces], "DRAM")
        return agent.initialize_xfer("READ", local, remote, self._peer)

    def _wait(self, posted: tuple[nixl_xfer_handle, str]) -> None:
        request, state = posted
        check = self._agent.check_xfer_state
        while state == "PROC":
            state = check(request)
        if state != "DONE":
            raise RuntimeError(f"NIXL ended a transfer in state {state}")

    def close(self) -> None:
        self._agent.remove_remote_agent(self._peer)
        self._agent.deregister_memory(self._registration)
        # The libnl in NIXL's wheel crashes in its destructor, in any process that made an agent.
        atexit.register(os._exit, 0)


open_endpoint = NixlEndpoint
