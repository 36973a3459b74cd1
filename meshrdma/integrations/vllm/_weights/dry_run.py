"""Runs a model's own loader without data, to see what it would read and write."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import SKIP_TENSORS, to_meta_tensor
from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs
from vllm.model_executor.model_loader.reload.utils import get_tensor_load_numel
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from meshrdma import weights

_aten = torch.ops.aten
_FILLS = (_aten.fill_.Scalar, _aten.fill_.Tensor, _aten.zero_.default)


@dataclass
class Target:
    """A parameter or buffer of the model, and what the loader does to it."""

    name: str
    is_parameter: bool
    numel: int  # A checkpoint must give so many elements, which leaves out any padding.
    identity: int  # Tied parameters have the same.
    keys: set[str] = field(default_factory=set)  # It is copied from these tensors of the version.
    boxes: set[tuple[int, torch.Size, tuple[int, ...]]] = field(default_factory=set)
    bypasses_weight_loader: bool = False

    @property
    def written(self) -> int:
        return sum(shape.numel() for _, shape, _ in self.boxes)


def dry_run(
    model: Any, snapshot: weights.Snapshot
) -> tuple[list[weights.ShardedTensor], list[Target]]:
    """Return the parts of the version that this rank reads, and the model's tensors.

    The model is unchanged afterwards, but it must not run meanwhile.
    """
    recorder, current = _Recorder(), "the weights"

    def pairs() -> Iterator[tuple[str, torch.Tensor]]:
        nonlocal current
        for name, tensor in snapshot.lazy(record=recorder.parts.append):
            current = f"{name!r} of shape {tuple(tensor.shape)}"
            yield name, tensor
        current = "the weights"

    with contextlib.ExitStack() as stack:
        for prefix, layer in model.named_modules():
            stack.enter_context(_on_meta(prefix, layer, recorder))
        try:
            with torch.no_grad(), recorder:
                model.load_weights(pairs())
        except Exception as error:
            raise ValueError(f"the model cannot load {current}: {error!r}") from error
    return recorder.parts, list(recorder.targets.values())


class _Recorder(TorchDispatchMode):
    """It notes the loader's writes, and lets none of them reach real memory."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.parts: list[weights.ShardedTensor] = []
        self.targets: dict[torch.UntypedStorage, Target] = {}
        self._loaders_entered = 0
        self._parts_copied = 0

    def watch(self, meta: Any, target: Target) -> None:
        self.targets[meta.untyped_storage()] = target
        # A layerwise reload leaves its wrapper behind, which would skip the tensor.
        loader = inspect.unwrap(
            getattr(meta, "weight_loader", default_weight_loader),
            stop=lambda it: it.__name__ != "online_process_loader",
        )

        @functools.wraps(loader)
        def counted(*args: Any, **kwargs: Any) -> object:
            self._loaders_entered += 1
            try:
                return loader(*args, **kwargs)
            finally:
                self._loaders_entered -= 1

        meta.weight_loader = counted

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is _aten.copy_.default:
            if args[0].numel() != args[1].numel():
                raise ValueError(f"{tuple(args[1].shape)} does not fill {tuple(args[0].shape)}")
            op(torch.empty_like(args[0], device="meta"), args[1])
        elif op not in _FILLS:
            return op(*args, **(kwargs or {}))
        self._note(args[0])
        return args[0]

    def _note(self, view: torch.Tensor) -> None:
        if view.is_meta and (target := self.targets.get(view.untyped_storage())) is not None:
            target.keys.update(part.key for part in self.parts[self._parts_copied :])
            target.boxes.add((int(view.storage_offset()), view.shape, view.stride()))
            target.bypasses_weight_loader |= not self._loaders_entered
        self._parts_copied = len(self.parts)


@contextlib.contextmanager
def _on_meta(prefix: str, layer: Any, recorder: _Recorder) -> Iterator[None]:
    """Give a layer the tensors that it had before any repacking, as the layerwise reload does."""
    saved = dict(vars(layer))
    try:
        originals = get_layerwise_info(layer).restore_metadata
        for kind, original in zip(("_parameters", "_buffers"), originals, strict=True):
            live, metas = saved[kind], {}
            tensors = {name: it for name, it in live.items() if name in SKIP_TENSORS} | original
            for name, tensor in tensors.items():
                if tensor is None or name in layer._non_persistent_buffers_set:
                    continue
                metas[name] = meta = restore_layer_refs(_fresh_meta(tensor), layer)
                path = f"{prefix}.{name}".lstrip(".")
                identity = id(meta if live.get(name) is None else live[name])
                target = Target(path, kind == "_parameters", get_tensor_load_numel(meta), identity)
                recorder.watch(meta, target)
            vars(layer)[kind] = live | metas
        yield
    finally:
        vars(layer).clear()
        vars(layer).update(saved)


def _fresh_meta(tensor: torch.Tensor) -> Any:
    """Return a meta tensor with the same class and attributes, and a storage of its own."""
    meta = to_meta_tensor(tensor)
    meta.data = torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device="meta")
    return meta
