"""Describes how a DTensor is distributed, and makes one like it on the receiver's own mesh."""

import gc
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard

# These are the arguments of each placement's constructor.
_ARGUMENTS: dict[type, tuple[str, ...]] = {
    Replicate: (),
    Shard: ("dim",),
    _StridedShard: ("dim", "split_factor"),
    Partial: ("reduce_op",),
}
_PLACEMENTS = {kind.__name__: kind for kind in _ARGUMENTS}


class Meshes(dict[str, DeviceMesh]):
    """This process's meshes by their keys, found on first use.

    Making a mesh is a collective call, so a receiver must use the one that its model has. torchft
    does not pass it on, and torch keeps no list of meshes, so only the garbage collector knows it.
    """

    def __missing__(self, key: str) -> DeviceMesh:
        self._search()
        if key not in self and gc.get_freeze_count():  # The search cannot see frozen objects.
            gc.unfreeze()
            try:
                self._search()
            finally:
                gc.freeze()
        if key not in self:
            raise ValueError(
                f"the checkpoint has a DTensor on a mesh that this replica lacks, {key}; give "
                "every replica the same device meshes"
            )
        return self[key]

    def _search(self) -> None:
        for it in gc.get_referrers(DeviceMesh, *DeviceMesh.__subclasses__()):
            # Another thread may be in the middle of making a mesh. It sets `_hash` last.
            if issubclass(type(it), DeviceMesh) and hasattr(it, "_hash"):
                self[_key(it)] = it


def describe(tensor: DTensor, path: str) -> list[Any]:
    spec = tensor._spec
    placements = []
    for placement in spec.placements:
        if (kind := type(placement)) not in _ARGUMENTS:
            raise TypeError(
                f"{path} has the placement {placement!r}, which MeshTransport cannot send; "
                "redistribute it in the Manager's state_dict function"
            )
        placements.append([kind.__name__, {it: getattr(placement, it) for it in _ARGUMENTS[kind]}])
    return [_key(spec.mesh), placements, list(tensor.shape), tensor.stride(), spec.shard_order]


def build(local: torch.Tensor, description: list[Any], meshes: Meshes) -> DTensor:
    key, placements, shape, stride, order = description
    if order is not None:
        order = tuple(ShardOrderEntry(dim, tuple(mesh_dims)) for dim, mesh_dims in order)
    spec = DTensorSpec(
        meshes[key],
        tuple(_PLACEMENTS[kind](**arguments) for kind, arguments in placements),
        TensorMeta(torch.Size(shape), tuple(stride), local.dtype),
        order,
        use_strided_shard_as_shard_order=order is None,
    )
    # `from_local` would move the shard to the GPU, which may have no room for a second state.
    return DTensor(local, spec, requires_grad=False)


def _key(mesh: DeviceMesh) -> str:
    """Return a text that is the same in every process for meshes that compare equal."""
    return f"{mesh.device_type} {mesh.mesh_dim_names} {mesh._layout} {mesh._flatten_rank_map}"
