"""What Ray carries from the sender of an object to each receiver."""

import dataclasses
from typing import NamedTuple

import torch
from ray.experimental.rdt.tensor_transport_manager import TensorTransportMetadata

SLOTS = "slots"  # This region has a row for each slot.


class Slot(NamedTuple):
    row: int
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclasses.dataclass
class Metadata(TensorTransportMetadata):
    """Each group of tensors lies in a slot, under `lease`, or else in a region of its own."""

    contact: str = ""
    groups: list[list[int]] = dataclasses.field(default_factory=list)  # indexes of tensors
    slots: dict[int, Slot] = dataclasses.field(default_factory=dict)  # by the group's number
    lease: str | None = None

    def names(self, obj_id: str) -> list[str]:
        """Return the name of the region that holds each group."""
        return [SLOTS if it in self.slots else f"{obj_id}.{it}" for it in range(len(self.groups))]
