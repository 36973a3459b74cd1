"""The sender's side: keeps each object's tensors readable until Ray collects the object."""

import logging
import math
from typing import Any

import torch

import meshrdma
from meshrdma.integrations.ray import _packing
from meshrdma.integrations.ray._metadata import SLOTS, Metadata, Slot

_SLOT_COUNT = 128

_log = logging.getLogger("meshrdma")


class Offers:
    """The objects that one agent serves. Any thread may use it.

    A small group of tensors is copied to a free slot of one lasting region, which a receiver looks
    up only once. Reading it then runs no Python here, and there is no registration to revoke.
    """

    def __init__(self, agent: meshrdma.PeerAgent) -> None:
        self.agent = agent
        with torch.inference_mode(False):  # Later calls write to it, in any mode.
            size = _SLOT_COUNT, _packing.SMALL_BYTES
            self._slots = torch.empty(size, dtype=torch.uint8, device="cpu")
        agent.register_tensor(SLOTS, self._slots, access="r")
        self._free_rows = list(range(_SLOT_COUNT))
        self._objects: dict[str, tuple[Metadata, meshrdma.Lease | None]] = {}

    def add(self, obj_id: str, tensors: list[torch.Tensor]) -> Metadata:
        if obj_id in self._objects:  # Ray has retried the task, and kept its first result.
            return self._objects[obj_id][0]
        # The task may have filled its tensors on any stream, and a reader waits for none of them.
        gpus = _packing.gpus_of(tensors)
        for gpu in gpus:
            torch.cuda.synchronize(gpu)
        groups = _packing.group(tensors)
        packed = [_packing.pack([tensors[index] for index in group]) for group in groups]
        for gpu in gpus:
            torch.cuda.current_stream(gpu).synchronize()

        metadata = Metadata([], "cuda" if gpus else "cpu", self.agent.contact, groups)
        try:
            for number, tensor in enumerate(packed):
                if (slot := self._copy_to_slot(tensor)) is not None:
                    metadata.slots[number] = slot
            named = zip(metadata.names(obj_id), packed, strict=True)
            if own := {name: tensor for name, tensor in named if name != SLOTS}:
                self.agent.register_tensors(own, access="r", listed=False)
        except BaseException:
            self._free(metadata)
            raise
        # With a lease, a late reader gets an error and not the slot's next contents.
        lease = self.agent.lend(math.inf) if metadata.slots else None
        metadata.lease = None if lease is None else lease.id
        # Equal descriptions are one object, which pickle then writes only once.
        distinct: dict[Any, Any] = {}
        described = ((tuple(it.shape), it.dtype) for it in tensors)
        metadata.tensor_meta = [distinct.setdefault(it, it) for it in described]
        self._objects[obj_id] = metadata, lease
        return metadata

    def remove(self, obj_id: str, patience: float) -> None:
        """Release an object. After `patience` seconds, the rest happens in the background."""
        if (offer := self._objects.pop(obj_id, None)) is None:
            return
        metadata, lease = offer
        if lease is not None:
            lease.revoke()
        self._free(metadata)
        if own := [name for name in metadata.names(obj_id) if name != SLOTS]:
            ending = self.agent.unregister_when_released(own)
            # `wait_tensor_freed` returns after this, and its caller may then resize the tensor.
            if meshrdma.wait([ending], timeout=patience)[0]:
                ending.wait()
            else:
                ending.add_done_callback(_log_failure)

    def _copy_to_slot(self, tensor: torch.Tensor) -> Slot | None:
        if not (tensor.is_cpu and _packing.is_small(tensor) and tensor.nbytes):
            return None
        try:
            row = self._free_rows.pop()
        except IndexError:
            return None
        self._slots[row, : tensor.nbytes].view(tensor.dtype).copy_(tensor.flatten())
        return Slot(row, tuple(tensor.shape), tensor.dtype)

    def _free(self, metadata: Metadata) -> None:
        self._free_rows.extend([slot.row for slot in metadata.slots.values()])


def _log_failure(ending: meshrdma.Transfer) -> None:
    if (error := ending.exception()) is not None:
        _log.warning("the memory of a collected Ray object is still held: %s", error)
