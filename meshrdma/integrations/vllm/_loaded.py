"""Which weights a worker's model has, however they got there. A decoder compares that.

The tensors that pass through the model's `load_weights` are whole, so their samples are equal at
any parallelism. Samples of the worker's own parameters reveal the writes that went another way.
"""

import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import msgspec
import torch
from vllm.config import VllmConfig

from meshrdma.integrations.vllm import _samples

_ATTRIBUTE = "meshrdma_loaded"
_VERSION_CHARACTERS = 256

Pairs = Iterable[tuple[str, torch.Tensor]]


class Fingerprint(msgspec.Struct, frozen=True):
    """The origin of the weights is a published version, or else the server's checkpoint."""

    version: str  # It is empty if meshrdma has loaded none.
    is_original: bool  # The model still has the origin's weights.
    needs_origin: bool  # Some parameters have not been through `load_weights` since the origin.
    loaded: str | None  # It hashes what `load_weights` took, unless a write has gone past that.
    resident: str | None  # It hashes this worker's parameters, unless a kernel hides some.


class Loaded:
    """Only the thread that runs the model may call it."""

    def __init__(self, model: Any, config: VllmConfig) -> None:
        self._model, self._dtype = model, config.model_config.dtype
        # Some trainers send a tied head and some do not, and the model ignores it.
        is_tied = getattr(config.model_config.hf_text_config, "tie_word_embeddings", False)
        self._ignored = {"lm_head.weight"} if is_tied else set()
        self._moves_experts = config.parallel_config.enable_eplb
        self._version, self._is_original = "", True
        self._tensors: dict[str, bytes] = {}  # by their names in a checkpoint
        # The rest goes by the names of parameters.
        self._resident: dict[str, bytes | None] | None = None  # None until the server has started
        self._reported: set[str] = set()  # `load_weights` has written these since the last look.
        self._derived: set[str] = set()  # vLLM computes these from others.
        self._inherited: set[str] = set()  # Only the origin says what these hold.
        self._unexplained: set[str] = set()  # These have changed outside `load_weights`.
        if hasattr(model, "load_weights"):
            model.load_weights = self._watch(model.load_weights)

    @classmethod
    def of(cls, model: Any, config: VllmConfig) -> "Loaded":
        if not hasattr(model, _ATTRIBUTE):
            setattr(model, _ATTRIBUTE, cls(model, config))
        loaded: Loaded = getattr(model, _ATTRIBUTE)
        return loaded

    @classmethod
    def note_version(cls, model: Any, version: str) -> None:
        """A published version has replaced all the weights. Only a watched model keeps track."""
        if (self := getattr(model, _ATTRIBUTE, None)) is None:
            return
        self._version, self._is_original = version[-_VERSION_CHARACTERS:], True
        self._tensors, self._reported, self._unexplained = {}, set(), set()
        if self._resident is not None:
            self._resident = self._sample_parameters()
            self._inherited = self._resident.keys() - self._derived

    def look(self) -> Fingerprint:
        """Take account of all that has happened since the last call. The model must be awake."""
        now, reported, self._reported = self._sample_parameters(), self._reported, set()
        if self._resident is None and reported:
            self._derived = now.keys() - reported
        elif self._resident is None:
            self._inherited = set(now)
        else:
            changed = {name for name, it in now.items() if it != self._resident.get(name)}
            self._is_original &= not changed
            self._unexplained = (self._unexplained | changed) - reported - self._derived
            self._inherited -= reported
        self._resident = now
        return Fingerprint(
            self._version,
            self._is_original,
            bool(self._inherited),
            None if self._unexplained else _digest(self._tensors),
            None if None in now.values() else _digest(now),
        )

    def end_warm_up(self) -> None:
        """A kernel may repack its weights when it first runs, which is no change of them."""
        self._resident = self._sample_parameters()

    def end_update(self) -> None:
        """vLLM has repacked what it loaded, so any later write is not part of this update."""
        if self._reported:
            self.look()

    def _watch(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def load_weights(weights: Pairs, *args: Any, **kwargs: Any) -> Any:
            has_read_all = True

            def pairs() -> Iterator[tuple[str, torch.Tensor]]:
                nonlocal has_read_all
                for name, tensor in weights:
                    if not _samples.is_readable(tensor):
                        has_read_all = False
                    elif name not in self._ignored:
                        self._note_tensor(name, tensor)
                    yield name, tensor

            names = original(pairs(), *args, **kwargs)
            if has_read_all:
                everything = (name for name, _ in self._model.named_parameters())
                self._reported.update(map(_unwrapped, everything if names is None else names))
            return names

        return load_weights

    def _note_tensor(self, name: str, tensor: torch.Tensor) -> None:
        earlier = self._tensors.get(name, b"")
        self._tensors[name] = sample = _samples.of_loaded(tensor, self._dtype, earlier)
        # A rank may have skipped the experts of other ranks when it started.
        if self._resident is not None and sample != earlier and (earlier or self._inherited):
            self._is_original = False

    def _sample_parameters(self) -> dict[str, bytes | None]:
        samples = {}
        for name, it in self._model.named_parameters():
            if self._moves_experts and ".experts." in name:
                continue
            # A kernel that keeps its own copy of a weight leaves an empty one in the layer.
            is_hidden = not _samples.is_readable(it) or (
                name.endswith(".weight") and not it.numel()
            )
            samples[_unwrapped(name)] = None if is_hidden else _samples.of_parameter(it)
        return samples


def _unwrapped(name: str) -> str:
    """LoRA wraps layers after the first load, which changes the names of their parameters."""
    return name.replace(".base_layer.", ".")


def _digest(samples: Mapping[str, bytes | None]) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(samples, order="sorted")).hexdigest()
