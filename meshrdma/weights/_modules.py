"""What the weights need to know about torch's modules and their wrappers."""

import collections
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from meshrdma._memory.libraries import is_from
from meshrdma.weights._manifest import BUFFER_PREFIX

# torch.compile, DataParallel and DDP, FSDP and activation checkpointing put these into the keys.
_WRAPPERS = {"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_HOOKS = ("_state_dict_pre_hooks", "_state_dict_hooks", "_load_state_dict_pre_hooks")
_METHODS = {"state_dict", "_save_to_state_dict", "load_state_dict", "_load_from_state_dict"}


def is_module(value: object) -> bool:
    return is_from("torch.nn", "Module", value)


def loads_plainly(module: Any) -> bool:
    """Tell whether loading the module would do no more to its tensors than copy into them."""
    base = sys.modules["torch"].nn.Module
    return not any(
        any(getattr(child, hooks) for hooks in _HOOKS)
        or any(getattr(type(child), it) is not getattr(base, it) for it in _METHODS)
        or not _METHODS.isdisjoint(vars(child))
        for child in module.modules()
    )


def state_dict_of(state: Any) -> Any:
    """Return the state dict of a module or an optimizer, or else `state` itself."""
    if is_module(state):
        return state.state_dict(keep_vars=True)  # `keep_vars` saves a `detach` for each tensor.
    if isinstance(state, Mapping) or not hasattr(state, "state_dict"):
        return state
    return state.state_dict()


def transient_buffers(module: Any, *, on_meta: bool = False) -> dict[str, Any]:
    """Return the non-persistent buffers. A reader on the meta device cannot compute them itself."""
    torch = sys.modules["torch"]
    return {
        f"{BUFFER_PREFIX}{prefix}{'.' * bool(prefix)}{name}": buffer
        for prefix, child in module.named_modules()
        for name in sorted(child._non_persistent_buffers_set)
        if type(buffer := child._buffers.get(name)) is torch.Tensor
        and buffer.layout is torch.strided
        and buffer.is_meta == on_meta
    }


def meta_tensors(module: Any) -> dict[str, Any]:
    pairs = (*module.named_parameters(), *module.named_buffers())
    return {name: tensor for name, tensor in pairs if tensor.is_meta}


def give_memory(module: Any) -> None:
    """Replace the tensors that are on the meta device by empty ones, keeping their ties."""
    torch, made = sys.modules["torch"], {}
    for child in module.modules():
        for table in (child._parameters, child._buffers):
            for name, old in table.items():
                if old is not None and old.is_meta:
                    if id(old) not in made:
                        mesh = getattr(old, "device_mesh", None)
                        new = torch.empty_like(old, device=mesh.device_type if mesh else "cpu")
                        if isinstance(old, torch.nn.Parameter):
                            new = torch.nn.Parameter(new, old.requires_grad)
                        made[id(old)] = old, new
                    table[name] = made[id(old)][1]


def match_names(names: Iterable[str], published: Mapping[str, Any]) -> dict[str, str]:
    """Find the published key for each name that differs from it only by wrappers' prefixes."""
    by_bare = collections.defaultdict(list)
    for key in published:
        by_bare[_bare(key)].append(key)
    return {name: keys[0] for name in names if len(keys := by_bare.get(_bare(name), [])) == 1}


def unwrapped(keys: list[str]) -> list[str]:
    """Return the names that the keys have in the model itself."""
    certain = _WRAPPERS - {"module"}  # A model may have a part of its own with that name.
    names = [".".join(it for it in key.split(".") if it not in certain) for key in keys]
    while names and all(name.startswith("module.") for name in names):
        names = [name.removeprefix("module.") for name in names]
    return names


def _bare(key: str) -> tuple[object, ...]:
    *path, last = key.removeprefix(BUFFER_PREFIX).split(".")
    return key.startswith(BUFFER_PREFIX), *(it for it in path if it not in _WRAPPERS), last
