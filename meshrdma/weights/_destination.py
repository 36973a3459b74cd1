"""The `into` of a pull: what it needs of a version, and how it is filled from a reader's copy."""

import collections
import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from meshrdma._memory import dtypes
from meshrdma._memory.describe import allocate, describe
from meshrdma._memory.libraries import is_from
from meshrdma._memory.strided import Strided, copy_ranges, dense
from meshrdma.weights import _convert, _matching, _modules, _state, _tree
from meshrdma.weights._boxes import Ranges
from meshrdma.weights._catalogue import Version
from meshrdma.weights._manifest import BUFFER_PREFIX, integers
from meshrdma.weights._matching import Target, shown
from meshrdma.weights._slabs import check_room
from meshrdma.weights._staging import REMEDY, Probes, Staged, Wants

_PROBLEMS_LISTED = 40


def check_type(into: Any) -> None:
    if not (into is None or isinstance(into, Mapping) or hasattr(into, "state_dict")):
        raise TypeError(f"into must be a module or a mapping, not a {type(into).__name__}")


def share_of(like: Any) -> Callable[[Version], Wants]:
    """Note the boxes of a model now, on its owner's thread. The result says what it needs later."""
    if like is None or not (isinstance(like, Mapping) or _modules.is_module(like)):
        return lambda version: dict.fromkeys(version.catalogue.keys).items()
    state = _modules.state_dict_of(like)
    buffers = _modules.transient_buffers(like, on_meta=True) if _modules.is_module(like) else {}
    tensors, tree = _tree.flatten(state)
    boxes = {
        name: _state.box_of(name, it) if _state.is_dtensor(it) else None
        for name, it in {**tensors, **buffers}.items()
    }

    def wants_of(version: Version) -> Wants:
        published = version.catalogue.shards
        unknown = [name for name in boxes if name not in published]
        keys = _modules.match_names(unknown, published) if unknown else {}
        wants = {keys.get(name, name): box for name, box in boxes.items()}
        # What is nested may have another form here, and is small or else wanted anyway.
        nested = version.catalogue.keys if tree and not _modules.is_module(like) else ()
        extra = (key for key in _tree.tensors_in(version.tree) if "_extra_state" in key)
        wants = dict.fromkeys([*nested, *extra]) | wants
        return [
            (key, box if box and len(box) == len(published[key][0].kind.shape) else None)
            for key, box in wants.items()
            if key in published
        ]

    return wants_of


def destination_of(into: Any, version: Version, *, strict: bool, cast: bool) -> "Destination":
    """Check `into` against the version. One ValueError lists all that does not fit."""
    kind: type[Destination] = _Mapping
    if _modules.is_module(into):
        kind = _Module
    elif into is None or (not isinstance(into, Mapping) and hasattr(into, "load_state_dict")):
        kind = _NewState
    destination = kind(into, version)
    problems: list[str] = []
    try:
        destination.match(problems, strict=strict, cast=cast)
        if problems:
            if len(problems) > _PROBLEMS_LISTED:
                problems[_PROBLEMS_LISTED:] = [f"and {len(problems) - _PROBLEMS_LISTED} more"]
            heading = f"{version} does not fit `into`; nothing was changed:"
            raise ValueError("\n  ".join([heading, *problems]))
    except BaseException:
        destination.release()
        raise
    return destination


class Destination:
    """It has tensors to fill, which are its targets, and keys that it needs as new tensors."""

    def __init__(self, into: Any, version: Version) -> None:
        self.into, self.version = into, version
        self.targets: list[Target] = []
        self.new_keys: list[str] = []

    def match(self, problems: list[str], *, strict: bool, cast: bool) -> None:
        raise NotImplementedError

    def apply(self, staged: Staged) -> Any:
        """Change `into`, and return its state."""
        new = self._new_tensors(staged)
        self.prepare_in_place()
        _fill(self.targets, staged)
        return self.finish_in_place(new)

    def prepare_in_place(self) -> None:
        """Make the targets ready to be written to."""
        _state.wait_for_kernels(it.local.memory.gpu for it in self.targets)

    def finish_in_place(self, new: Mapping[str, Any]) -> Any:
        """The targets have been filled. Do the rest, given a tensor for each of `new_keys`."""
        raise NotImplementedError

    def release(self) -> None:
        _state.release(it.local for it in self.targets)

    def wants(self) -> Wants:
        targets = [it for it in self.targets if it.twin is None]
        wants: dict[str, Ranges | None] = {it.key: None for it in targets if it.key and it.plain}
        for target in (it for it in targets if not it.plain):
            assert target.key is not None
            is_all = target.local.memory.shape == target.local.shape
            box = None if is_all else target.box
            wants[target.key] = box if wants.get(target.key, box) == box else None
        return (wants | dict.fromkeys(self.new_keys)).items()

    def probes(self) -> Probes:
        return [
            (it.plain, it.local.memory.origin)
            for it in self.targets
            if it.plain and it.local.memory.hold
        ]

    def allocate_new(self) -> tuple[dict[str, Any], list[Target]]:
        """Return an empty tensor for each of `new_keys`, and their targets. Tied keys share one."""
        published, made = self.version.catalogue.shards, {}
        kinds = {
            key: (tuple(it.first for it in published[key]), published[key][0].kind)
            for key in self.new_keys
        }
        check_room(sum(kind.nbytes for _, kind in set(kinds.values())), "pull into a model")
        tensors = {}
        for key, (firsts, kind) in kinds.items():
            if (firsts, kind) not in made or not kind.nbytes:
                made[firsts, kind] = allocate(
                    kind.shape, dtypes.from_name(kind.dtype, kind.library)
                )
            tensors[key] = made[firsts, kind]
        return tensors, _matching.match(self.version, tensors, [], cast=False, meta=False)

    def _new_tensors(self, staged: Staged) -> dict[str, Any]:
        if not self.new_keys:
            return {}
        tensors, targets = self.allocate_new()
        try:
            _fill(targets, staged)
        finally:
            _state.release(it.local for it in targets)
        return tensors

    def _match(
        self, tensors: Mapping[str, Any], problems: list[str], strict: bool, cast: bool
    ) -> None:
        is_module = isinstance(self, _Module)
        self.targets = _matching.match(self.version, tensors, problems, cast=cast, meta=is_module)
        missing = [it for it in self.targets if it.key is None]
        for target in missing:
            # A tensor on the meta device has no value of its own to keep.
            if strict or getattr(target.local.tensor, "is_meta", False):
                problems.append(f"{shown(target.name)} is not in it")
        if missing:
            _state.release(it.local for it in missing)
            self.targets = [it for it in self.targets if it.key is not None]


class _NewState(Destination):
    """There is no `into`, or it is an object such as an optimizer, which takes a whole state."""

    def match(self, problems: list[str], *, strict: bool, cast: bool) -> None:
        self.new_keys = self.version.catalogue.keys
        self._own: Mapping[str, Any] = {}
        if self.into is not None:
            self._own = self._new_dtensors()
            self._match(self._own, problems, strict, cast)
            self.new_keys = [key for key in self.new_keys if key not in self._own]

    def _new_dtensors(self) -> dict[str, Any]:
        """Return an empty DTensor for each tensor of which this rank has only a part."""
        likes, published = (
            dict(_tree.flatten(self.into.state_dict())[0]),
            self.version.catalogue.shards,
        )
        if is_from("torch.optim", "Optimizer", self.into):
            # Until its first step it has no state. That state is sharded as the parameters are.
            parameters = (it for group in self.into.param_groups for it in group["params"])
            by_prefix = {f"state.{index}": it for index, it in enumerate(parameters)}
            for key, shards in published.items():
                parameter = by_prefix.get(key.rpartition(".")[0])
                if parameter is not None and shards[0].kind.shape == parameter.shape != ():
                    likes.setdefault(key, parameter)
        return {
            key: sys.modules["torch"].empty_like(like, requires_grad=False)
            for key, like in likes.items()
            if _state.is_dtensor(like)
        }

    def finish_in_place(self, new: Mapping[str, Any]) -> Any:
        self.release()
        tensors, version = {**self._own, **new}, self.version
        state = tensors
        if version.tree is not None:
            nodes = _tree.top_level(version.tree, version.catalogue.keys)
            state = {key: _tree.build(node, tensors.__getitem__) for key, node in nodes.items()}
        if self.into is not None:
            self.into.load_state_dict(state)
        return state


class _Mapping(Destination):
    """A mapping has its tensors filled. Any part of it that has no tensors is replaced."""

    def match(self, problems: list[str], *, strict: bool, cast: bool) -> None:
        self._state = _modules.state_dict_of(self.into)
        tensors, tree = _tree.flatten(self._state)
        self._replaced: list[tuple[Any, Any, _tree.Node]] = []
        self._match(tensors, problems, strict, cast)
        if tree is not None:
            nodes = _tree.top_level(self.version.tree, self.version.catalogue.keys)
            problems += self._find_values(self._state, tree, nodes, "into", strict)
            self.new_keys = [key for *_, node in self._replaced for key in _tree.tensors_in(node)]

    def _find_values(
        self,
        container: Any,
        own: _tree.Node,
        published: Mapping[Any, Any],
        place: str,
        strict: bool,
    ) -> Iterator[str]:
        for key, node in _children(own).items():
            where = f"{place}[{key!r}]"
            if next(_tree.tensors_in(node), None) is not None:
                if node[0] != "tensor":
                    inner = _children(published.get(key, ["value", None]))
                    yield from self._find_values(container[key], node, inner, where, strict)
            elif key not in published:
                yield from [f"{where} is not in it"] if strict else []
            elif isinstance(container, MutableMapping | list):
                self._replaced.append((container, key, published[key]))
            elif node != published[key]:
                yield f"{where} would change, but is in a {type(container).__name__}"

    def finish_in_place(self, new: Mapping[str, Any]) -> Any:
        for container, key, node in self._replaced:
            container[key] = _tree.build(node, new.__getitem__)
        if changed := [
            it.local.tensor for it in self.targets if it.local.memory.library == "torch"
        ]:
            # Autograd must notice that a tensor which it has saved is another by now.
            sys.modules["torch"].autograd.graph.increment_version(changed)
        return self._state


def _children(node: _tree.Node) -> dict[Any, _tree.Node]:
    if node[0] == "map":
        return dict(map(tuple, node[1]))
    return dict(enumerate(node[1])) if node[0] in ("list", "tuple") else {}


class _Module(Destination):
    """A module's own `load_state_dict` loads it, after checks that leave it little to refuse."""

    def match(self, problems: list[str], *, strict: bool, cast: bool) -> None:
        self._strict, self._cast = strict, cast
        self._template = _modules.state_dict_of(self.into)
        tensors = {
            name: value
            for name, value in self._template.items()
            if is_from("torch", "Tensor", value) and not name.endswith("_extra_state")
        }
        self._buffers = _modules.transient_buffers(self.into, on_meta=True)
        self._match(tensors := tensors | self._buffers, problems, strict, cast)
        if any(it.local.tensor.is_meta for it in self.targets):
            filled = set(map(id, tensors.values()))
            problems += [
                f"{name!r} is on the meta device, and is not in the module's state dict"
                for name, tensor in _modules.meta_tensors(self.into).items()
                if id(tensor) not in filled
            ]

        # Extra state is the module's own business, and may have any form.
        version, others = self.version, [name for name in self._template if name not in tensors]
        nodes = _tree.top_level(version.tree, version.catalogue.keys)
        found = _modules.match_names(others, nodes) if others else {}
        keys = {name: name if name in nodes else found.get(name) for name in others}
        self._extra = {name: nodes[key] for name, key in keys.items() if key is not None}
        self.new_keys = [key for node in self._extra.values() for key in _tree.tensors_in(node)]
        if strict:
            used = {*keys.values(), *(it.key for it in self.targets)}
            problems += [f"{name!r} is not in it" for name, key in keys.items() if key is None]
            problems += [
                f"{key!r} is not in the module; pass strict=False to leave it out"
                for key in nodes
                if key not in used
            ]

    def apply(self, staged: Staged) -> Any:
        loads_plainly = _modules.loads_plainly(self.into)
        if loads_plainly and all(it.local.memory.hold for it in self.targets):
            return super().apply(staged)  # Its copy bypasses the caches, unlike torch's.
        new, values = self._new_tensors(staged), {}
        for target in self.targets:
            source = target.twin or target
            assert source.key is not None
            view = _tensor_of(staged, source.key, target.box, "torch")
            if _state.is_dtensor(like := self._template.get(target.name)):
                view = type(like)(view.to(like.dtype), like._spec, requires_grad=False)
            values[target.name] = view
        self.release()  # A hook may resize a storage, as FSDP's do.
        staged.store.is_suspect = staged.store.is_suspect or not loads_plainly
        if any(it.local.tensor.is_meta for it in self.targets):
            _modules.give_memory(self.into)
        return self._load(values, new)

    def prepare_in_place(self) -> None:
        if any(it.local.tensor.is_meta for it in self.targets):
            self.release()
            _modules.give_memory(self.into)
            names, self._template = (
                [it.name for it in self.targets],
                _modules.state_dict_of(self.into),
            )
            tensors = {**self._template, **_modules.transient_buffers(self.into)}
            self._match({name: tensors[name] for name in names}, [], self._strict, self._cast)
        super().prepare_in_place()

    def finish_in_place(self, new: Mapping[str, Any]) -> Any:
        """Loading a tensor into itself copies nothing, but runs the hooks and fills any copies."""
        self.release()
        names = (it.name for it in self.targets if it.name in self._template)
        return self._load({name: self._template[name].detach() for name in names}, new)

    def _load(self, values: dict[str, Any], new: Mapping[str, Any]) -> Any:
        for name in self._buffers.keys() & values.keys():
            self.into.get_buffer(name.removeprefix(BUFFER_PREFIX)).copy_(values.pop(name))
        values |= {name: _tree.build(node, new.__getitem__) for name, node in self._extra.items()}
        state: Any = collections.OrderedDict(values)
        state._metadata = getattr(self._template, "_metadata", None)
        # A tensor that was made in inference mode can be written to only in that mode.
        is_inference = any(it.local.tensor.is_inference() for it in self.targets)
        with sys.modules["torch"].inference_mode() if is_inference else contextlib.nullcontext():
            self.into.load_state_dict(state, strict=self._strict)
        return _ModuleState(self.into)


class _ModuleState(Mapping[str, Any]):
    """A module's state dict, made only if it is asked for, since for FSDP that is a collective."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._state: Mapping[str, Any] | None = None

    def _made(self) -> Mapping[str, Any]:
        if self._state is None:
            self._state = _modules.state_dict_of(self._module)
        return self._state

    def __getitem__(self, key: str) -> Any:
        return self._made()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._made())

    def __len__(self) -> int:
        return len(self._made())


def _fill(targets: list[Target], staged: Staged) -> None:
    """Copy from the reader's copy. Whatever can fail is found before the first byte is written."""
    targets = [it for it in targets if it.twin is None]
    plain = [it.plain for it in targets if it.plain]
    origins = integers([it.local.memory.origin for it in targets if it.plain])
    firsts, nbytes = integers([it.first for it in plain]), integers([it.nbytes for it in plain])
    if not staged.has_shards(firsts, nbytes):
        plain = []
    others = [
        (target, staged.sources_of(target.key, target.box))
        for target in targets
        if target.key and not (plain and target.plain)
    ]
    if plain:
        copy_ranges(origins, staged.store.addresses[firsts], nbytes)
    for target, parts in others:
        assert target.key is not None
        memory = target.local.memory
        if staged.version.catalogue.shards[target.key][0].kind.dtype == memory.dtype:
            for positions, source in parts:
                memory.part(positions).copy_from(source)
        else:
            source_tensor = _tensor_of(staged, target.key, target.box, memory.library)
            memory.copy_from(describe(_convert.converted(source_tensor, memory.dtype)))


def _tensor_of(staged: Staged, key: str, box: Ranges, library: str | None) -> Any:
    """Return a box of a tensor: as a view of the copy if it lies there in one piece."""
    shards, shape = staged.version.catalogue.shards[key], tuple(map(len, box))
    kind, dtype = shards[0].kind, dtypes.from_name(shards[0].kind.dtype, library)
    parts = staged.sources_of(key, box)
    if len(parts) == 1:
        return _convert.as_tensor(parts[0][1], dtype, staged.array)
    if parts:
        whole = dense(parts[0][1].origin, shape, kind.itemsize)
        if all(_is_same(whole.part(positions), memory) for positions, memory in parts):
            return _convert.as_tensor(whole, dtype, staged.array)
    check_room(dense(0, shape, kind.itemsize).nbytes, REMEDY)
    memory = describe(tensor := allocate(shape, dtype))
    for positions, source in parts:
        memory.part(positions).copy_from(source)
    memory.release()
    return tensor


def _is_same(one: Strided, other: Strided) -> bool:
    return (one.origin, one.strides) == (other.origin, other.strides)
