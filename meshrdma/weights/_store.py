"""The chunks of one version that this process has, and how it serves them.

A holder serves three kinds of unlisted region under one random prefix:

- `PREFIX/manifests`, which readers retain for as long as they need the version;
- `PREFIX/index`, with one int64 for each chunk, which says whether and where the holder has it;
- `PREFIX/0`, `PREFIX/1` and so on, which hold the chunks.
"""

import secrets
import threading
from collections.abc import Sequence
from typing import Any

import numpy

from meshrdma._api.agent import PeerAgent
from meshrdma._core import Transfer
from meshrdma._memory.strided import Strided
from meshrdma.weights import _manifest
from meshrdma.weights._directory import Offer
from meshrdma.weights._manifest import Integers, Manifest

# An entry of the index has one of these in its lowest two bits, then an offset, then a region.
ABSENT, PROMISED, READY = range(3)
_STATE_BITS, _OFFSET_BITS = 2, 40


def state_of(entries: Integers) -> Integers:
    return entries & numpy.int64(2**_STATE_BITS - 1)


def offset_of(entries: Integers) -> Integers:
    return (entries >> _STATE_BITS) & numpy.int64(2**_OFFSET_BITS - 1)


def region_of(entries: Integers) -> Integers:
    return entries >> (_STATE_BITS + _OFFSET_BITS)


class Store:
    """A publisher's store numbers its chunks as its manifest does, and a reader's by their ids."""

    def __init__(self, chunks: int) -> None:
        self.prefix = f"weights/{secrets.token_hex(12)}"
        self.index = numpy.zeros(chunks, numpy.int64)
        self.addresses = numpy.zeros(chunks, numpy.int64)
        self.manifests: list[Manifest] = []
        self.regions: list[tuple[Any, Strided]] = []  # Each is a dense tensor and its description.
        self.record: Offer | None = None  # It is set once the store has been offered complete.
        self.is_in_place = False  # Some regions are a caller's tensors, which could change.
        self.is_withdrawn = False  # Those tensors are the caller's again.
        self.is_suspect = False  # A load hook has had views of it since it was last checked.
        self._agent: PeerAgent | None = None
        self._names: list[str] = []
        self._has_ended = False
        self._lock = threading.RLock()  # A snapshot's thread adds regions while another may end it.

    def add(self, tensors: Sequence[tuple[Any, Strided]]) -> int:
        """Add regions, and return the number of the first."""
        first = len(self.regions)
        self.regions += tensors
        with self._lock:
            if self._agent is not None and not self._has_ended:
                self._register({}, first)
        return first

    def place(self, chunks: Integers, regions: Integers | int, addresses: Integers) -> None:
        """Promise that the chunks will be at those addresses, within those regions."""
        origins = _manifest.integers([memory.origin for _, memory in self.regions])
        places = (regions << _OFFSET_BITS) | (addresses - origins[regions])
        self.addresses[chunks], self.index[chunks] = addresses, (places << _STATE_BITS) | PROMISED

    def set_ready(self, chunks: Integers | slice) -> None:
        self.index[chunks] = self.index[chunks] - state_of(self.index[chunks]) + READY

    def has(self, chunks: Integers) -> bool:
        return bool((state_of(self.index[chunks]) == READY).all())

    def twin(self) -> "Store":
        """Return a store of the same memory under another prefix, since one is served only once."""
        twin = Store(0)
        twin.index, twin.addresses, twin.manifests = self.index, self.addresses, self.manifests
        twin.regions = self.regions.copy()
        return twin

    def serve(self, agent: PeerAgent) -> None:
        self._agent = agent
        self._register({"manifests": _manifest.encode(self.manifests), "index": self.index}, 0)

    def end(self, timeout: float | None = None) -> Transfer | None:
        """Stop serving, once no reader retains the version or `timeout` has run out."""
        self.is_withdrawn = self.is_withdrawn or (self.is_in_place and timeout is not None)
        with self._lock:
            self._has_ended = True
        if self._agent is None:
            return None
        return self._agent.unregister_when_released(self._names, timeout=timeout)

    def _register(self, tensors: dict[str, Any], first: int) -> None:
        assert self._agent is not None
        tensors |= {str(number): it for number, (it, _) in enumerate(self.regions[first:], first)}
        named = {f"{self.prefix}/{name}": tensor for name, tensor in tensors.items()}
        self._agent.register_tensors(named, "r", listed=False)
        self._names += named
