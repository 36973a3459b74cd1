"""The receiver's side: one lookup and one read for all the tensors of an object."""

import math
import threading
import time
from typing import Any

import torch
from ray.experimental.rdt.tensor_transport_manager import FetchRequest

import meshrdma
from meshrdma.integrations.ray import _packing
from meshrdma.integrations.ray._metadata import Metadata, Slot


class Fetch(FetchRequest):
    """An object on its way here. One thread drives it, and any thread may cancel it."""

    def __init__(
        self,
        agent: meshrdma.PeerAgent,
        obj_id: str,
        metadata: Metadata,
        targets: list[torch.Tensor] | None,
    ) -> None:
        super().__init__(obj_id, [])
        self._metadata, self._targets = metadata, targets
        self._outs: list[torch.Tensor] = []  # With targets, these are where the groups land.
        try:
            peer = agent.connect_to(metadata.contact).peer_alias
        except meshrdma.AuthError as error:
            raise meshrdma.AuthError(
                "the sender of this Ray object has another token; give every process of the "
                "cluster the same MESHRDMA_TOKEN, or give none of them one"
            ) from error
        self._lock = threading.Lock()
        self._is_cancelled = False
        self.lookup = self._step = agent.remote_async(peer, metadata.names(obj_id))

    def start_reading(self, timeout: float | None) -> None:
        """Start the read, if it has not started and the lookup ends within `timeout`."""
        if self._step is not self.lookup or not _ends(self.lookup, timeout):
            return
        remote, slots = self.lookup.wait(), self._metadata.slots
        if slots:
            views = [_in_slot(it, slots[at]) if at in slots else it for at, it in enumerate(remote)]
            remote = meshrdma.RemoteTensors.of(views)
        outs = None
        if self._targets is not None:
            self._outs = self._destinations(remote, self._targets)
            remote, outs = _once_each(remote, self._outs)
        with self._lock:
            if self._is_cancelled:
                raise meshrdma.TransferCancelled("Ray has aborted the transfer")
            self._step = remote.read(outs, lease=self._metadata.lease)

    def finish(self, timeout: float | None) -> list[torch.Tensor]:
        """Return the tensors. However this ends, no byte reaches a target buffer afterwards."""
        began = time.monotonic()
        try:
            self.start_reading(timeout)
            left = None if timeout is None else max(began + timeout - time.monotonic(), 0)
            if self._step is self.lookup or not _ends(self._step, left):
                raise TimeoutError(f"Ray object {self.obj_id} did not arrive within {timeout} s")
        except BaseException:
            self.cancel()
            _ends(self._step, None)
            raise
        regions = self._step.wait()
        return self._unpack(self._outs or regions)

    def cancel(self) -> None:
        with self._lock:
            self._is_cancelled = True
            self._step.cancel()

    def __del__(self) -> None:
        """Ray drops the other fetches of a `ray.get` when one of them fails."""
        if hasattr(self, "_step"):
            self._step.cancel()

    def _destinations(
        self, remote: meshrdma.RemoteTensors, targets: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        return [
            targets[group[0]] if len(group) == 1 else targets[group[0]].new_empty(region.shape)
            for group, region in zip(self._metadata.groups, remote, strict=True)
        ]

    def _unpack(self, regions: list[torch.Tensor]) -> list[torch.Tensor]:
        described = self._metadata.tensor_meta
        tensors: list[Any] = self._targets or [None] * len(described)
        for group, region in zip(self._metadata.groups, regions, strict=True):
            if len(group) == 1:
                tensors[group[0]] = region
            elif self._targets:
                _packing.unpack_into(region, [tensors[index] for index in group])
            else:
                parts = _packing.unpack(region, [described[index][0] for index in group])
                for index, part in zip(group, parts, strict=True):
                    tensors[index] = part
        # The task that uses the tensors runs on another thread, and perhaps on another stream.
        for gpu in _packing.gpus_of(self._targets or regions):
            torch.cuda.current_stream(gpu).synchronize()
        return tensors


def _in_slot(slots: meshrdma.RemoteTensor, slot: Slot) -> meshrdma.RemoteTensor:
    nbytes = math.prod(slot.shape) * slot.dtype.itemsize
    return slots[slot.row, :nbytes].view(slot.dtype).view(slot.shape)


def _once_each(
    remote: meshrdma.RemoteTensors, outs: list[torch.Tensor]
) -> tuple[meshrdma.RemoteTensors, list[torch.Tensor]]:
    """Keep only the last source of tied destinations, which is what `load_state_dict` leaves."""
    last = {(it.device, it.data_ptr(), it.nbytes): at for at, it in enumerate(outs)}.values()
    if len(last) == len(outs):
        return remote, outs
    sources = list(remote)
    return meshrdma.RemoteTensors.of(sources[at] for at in last), [outs[at] for at in last]


def _ends(transfer: meshrdma.Transfer, timeout: float | None) -> bool:
    """Wait for a transfer, and return whether it has ended, well or badly."""
    try:
        transfer.exception(timeout)  # Unlike `meshrdma.wait`, this lends its thread to the copy.
    except TimeoutError:
        return False
    return True
