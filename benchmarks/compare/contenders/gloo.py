"""torch's gloo. It is two-sided, so the target answers requests and packs scattered pieces."""

from datetime import timedelta
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import distributed

from ..cases import Case
from ..timing import Call
from . import Endpoint, Params, Setup

_INITIATOR, _TARGET = 0, 1
_REQUEST, _DATA, _DONE = 0, 1, 2  # message tags
_STOP = -1  # in place of a request's first slot number


class GlooEndpoint(Endpoint):
    def __init__(self, setup: Setup) -> None:
        self.buffers = setup.allocate()
        rank = _TARGET if setup.role == "target" else _INITIATOR
        store = distributed.FileStore(setup.address, 2)  # type: ignore[attr-defined]
        # The group's own methods, because distributed.send and recv add a layer of Python.
        self._group: Any = distributed.ProcessGroupGloo(store, rank, 2, timedelta(seconds=60))

    def params(self) -> Params:
        return {}

    def connect(self, peer: Params) -> None:
        self._group.barrier().wait()

    def prepare(self, case: Case) -> Call:
        send, recv, size = self._group.send, self._group.recv, case.size
        slots, payload = self._slots_and_payload(case)
        data = [torch.from_numpy(payload.view(np.uint8))]
        wanted = np.zeros(case.pieces, np.int64)
        request, done = [torch.from_numpy(wanted)], [torch.zeros(1)]
        local_offsets, remote_offsets = case.offsets()

        def read() -> None:
            arriving = recv(data, _TARGET, _DATA)
            send(request, _TARGET, _REQUEST).wait()
            arriving.wait()

        def read_batch() -> None:
            arriving = recv(data, _TARGET, _DATA)
            np.floor_divide(remote_offsets, size, out=wanted)
            send(request, _TARGET, _REQUEST).wait()
            arriving.wait()
            slots[local_offsets // size] = payload

        def write() -> None:
            landed = recv(done, _TARGET, _DONE)
            send(request, _TARGET, _REQUEST).wait()
            send(data, _TARGET, _DATA).wait()
            landed.wait()

        if case.pieces > 1:
            return read_batch
        return read if case.direction == "read" else write

    def serve(self, case: Case) -> None:
        send, recv = self._group.send, self._group.recv
        slots, payload = self._slots_and_payload(case)
        data = [torch.from_numpy(payload.view(np.uint8))]
        wanted = np.zeros(case.pieces, np.int64)
        request, done = [torch.from_numpy(wanted)], [torch.zeros(1)]
        while True:
            recv(request, _INITIATOR, _REQUEST).wait()
            if wanted[0] == _STOP:
                return
            if case.direction == "write":
                recv(data, _INITIATOR, _DATA).wait()
                send(done, _INITIATOR, _DONE).wait()
                continue
            if case.pieces > 1:
                slots.take(wanted, out=payload, mode="clip")  # the default mode copies twice
            send(data, _INITIATOR, _DATA).wait()

    def finish(self, case: Case) -> None:
        stop = torch.full((case.pieces,), _STOP, dtype=torch.int64)
        self._group.send([stop], _TARGET, _REQUEST).wait()

    def close(self) -> None:
        self._group.barrier().wait()

    def _slots_and_payload(self, case: Case) -> tuple[NDArray[np.void], NDArray[np.void]]:
        """Return the buffer viewed as one element for each piece, and the array that is sent.

        numpy moves such elements with memcpy.
        """
        slots = self.buffers[case.region][: case.span].view(f"V{case.size}")
        return slots, slots if case.pieces == 1 else np.empty(case.pieces, slots.dtype)


open_endpoint = GlooEndpoint
