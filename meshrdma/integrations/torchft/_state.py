"""Takes a state apart into a tree and buffers of bytes, and puts it together again.

A node of the tree is a value that MessagePack holds as it is, or a list that starts with a tag.
Only the types that are named here are ever made from a peer's tree.
"""

import io
from collections import Counter, OrderedDict
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import numpy
import torch
from torch.distributed.tensor import DTensor

from meshrdma.integrations.torchft import _dtensors

Node = Any

_MAPPINGS: dict[str, Any] = {it.__name__: it for it in (dict, OrderedDict, Counter)}
_COLLECTIONS = {it.__name__: it for it in (list, tuple, set, frozenset, torch.Size)}
_DTYPES = {str(it): it for it in vars(torch).values() if isinstance(it, torch.dtype)}
# These say how to turn a value into one that MessagePack holds, and back.
_CONVERSIONS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    int: (hex, lambda text: int(text, 16)),  # for those beyond 64 bits
    complex: (repr, complex),
    bytearray: (bytes, bytearray),
    io.BytesIO: (io.BytesIO.getvalue, io.BytesIO),
    timedelta: (lambda it: (it.days, it.seconds, it.microseconds), lambda it: timedelta(*it)),
    torch.dtype: (str, _DTYPES.__getitem__),
    torch.device: (str, torch.device),
}
_RESTORERS = {kind.__name__: restore for kind, (_, restore) in _CONVERSIONS.items()}


def take_apart(state: object) -> tuple[Node, list[torch.Tensor]]:
    """Return the tree and the buffers. Dense tensors in host memory are not copied."""
    visitor = _Visitor()
    return visitor.visit(state, "state"), visitor.buffers


def put_together(tree: Node, buffers: list[torch.Tensor]) -> object:
    """Return the state. Its tensors use the buffers' memory."""
    return _Builder(buffers).build(tree)


class _Visitor:
    def __init__(self) -> None:
        self.buffers: list[torch.Tensor] = []
        self.indices: dict[object, int] = {}  # Tied tensors have one buffer.
        self.finished_devices: set[torch.device] = set()

    def visit(self, value: Any, path: str) -> Node:
        kind = type(value)
        if value is None or kind in (bool, float, str, bytes):
            return value
        if kind is int and -(2**63) <= value < 2**64:
            return value
        if kind in _CONVERSIONS:
            return [kind.__name__, _CONVERSIONS[kind][0](value)]
        if kind in _COLLECTIONS.values():
            return [kind.__name__, [self.visit(it, f"{path}[{n}]") for n, it in enumerate(value)]]
        if kind in _MAPPINGS.values():
            items = [
                [self.visit(key, path), self.visit(it, f"{path}[{key!r}]")]
                for key, it in value.items()
            ]
            # A module's state_dict keeps the versions of its layers in this attribute.
            return [kind.__name__, items, self.visit(getattr(value, "_metadata", None), path)]
        if kind is DTensor:
            return [
                "dtensor",
                self.visit(value._local_tensor, path),
                _dtensors.describe(value, path),
            ]
        if kind in (torch.Tensor, torch.nn.Parameter) and _has_plain_bytes(value):
            return self.visit_tensor(value)
        if (kind is numpy.ndarray or isinstance(value, numpy.generic)) and (
            value.dtype.kind not in "OVT"
        ):
            tag = "ndarray" if kind is numpy.ndarray else "scalar"
            return [tag, value.dtype.str, value.shape, value.tobytes()]
        what = "sparse, nested, quantized or meta tensor" if kind is torch.Tensor else kind.__name__
        raise TypeError(
            f"{path} is a {what}, which MeshTransport cannot send because it pickles nothing. Turn "
            "it into dense tensors, plain values or bytes in the Manager's state_dict function, "
            "and back in its load_state_dict"
        )

    def visit_tensor(self, tensor: torch.Tensor) -> Node:
        if not tensor.is_cpu and tensor.device not in self.finished_devices:
            # torchft sends on a stream of its own, while the last optimizer step may still run.
            torch.accelerator.synchronize(tensor.device)
            self.finished_devices.add(tensor.device)
        # With its axes in the order of their strides, a dense tensor is contiguous.
        axes = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        ordered = tensor.detach().permute(axes)
        layout = (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
        index = self.indices.setdefault(
            (tensor.device, tensor.data_ptr(), layout), len(self.buffers)
        )
        if index == len(self.buffers):
            dense = ordered.cpu().resolve_conj().resolve_neg().contiguous()
            self.buffers.append(dense.as_strided([dense.numel()], [1]).view(torch.uint8))
        return ["tensor", index, str(tensor.dtype), list(ordered.shape), axes]


class _Builder:
    def __init__(self, buffers: list[torch.Tensor]) -> None:
        self.buffers = buffers
        self.meshes = _dtensors.Meshes()

    def build(self, node: Node) -> Any:
        match node:
            case None | bool() | int() | float() | str() | bytes():
                return node
            case ["tensor", index, dtype, shape, axes]:
                ordered = self.buffers[index].view(_DTYPES[dtype]).view(shape)
                return ordered.permute(sorted(range(len(axes)), key=axes.__getitem__)).detach()
            case ["dtensor", local, description]:
                return _dtensors.build(self.build(local), description, self.meshes)
            case ["ndarray" | "scalar" as tag, dtype, shape, data]:
                array = numpy.frombuffer(data, dtype).reshape(shape).copy()
                return array if tag == "ndarray" else array[()]
            case [str(tag), items, metadata] if tag in _MAPPINGS:
                mapping = _MAPPINGS[tag]({self.build(key): self.build(it) for key, it in items})
                if metadata is not None:
                    mapping._metadata = self.build(metadata)
                return mapping
            case [str(tag), items] if tag in _COLLECTIONS:
                return _COLLECTIONS[tag]([self.build(it) for it in items])
            case [str(tag), content] if tag in _RESTORERS:
                return _RESTORERS[tag](content)
        raise ValueError("the checkpoint is malformed; run one release of meshrdma on all replicas")


def _has_plain_bytes(tensor: torch.Tensor) -> bool:
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_meta
    return tensor.layout == torch.strided and not is_special
