"""One module for each contender. An engine's module has `open_endpoint(setup) -> Endpoint`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .. import memory
from ..cases import Case, Read
from ..timing import Call

Params = dict[str, Any]  # what the other process needs in order to reach this one


@dataclass(frozen=True)
class Setup:
    role: str  # "initiator" or "target"
    address: str  # of the entry's service
    sizes: dict[str, int]  # by region name
    options: dict[str, Any]

    def allocate(self) -> dict[str, memory.Bytes]:
        return {
            region: memory.allocate(size, huge_pages=region == "huge-pages")
            for region, size in self.sizes.items()
        }


class Endpoint(ABC):
    """One process's end of an engine, with its buffers registered."""

    buffers: dict[str, memory.Bytes]

    @abstractmethod
    def params(self) -> Params: ...

    @abstractmethod
    def connect(self, peer: Params) -> None:
        """Connect to the other process, which calls this at the same time."""

    @abstractmethod
    def prepare(self, case: Case) -> Call:
        """Resolve handles, and return one closure that does the transfer and waits for it.

        For a batch, the closure itself must build the descriptors from the integer arrays.
        """

    @abstractmethod
    def close(self) -> None: ...

    def serve(self, case: Case) -> None:
        """Do the target's part until the initiator calls `finish`. A one-sided engine has none."""
        return

    def finish(self, case: Case) -> None:
        """Tell the target that the initiator has made its last call."""
        return

    def addresses(self) -> dict[str, int]:
        return {region: buffer.ctypes.data for region, buffer in self.buffers.items()}


class FullEndpoint(Endpoint):
    """An endpoint that also registers, notifies and keeps several transfers in flight."""

    @abstractmethod
    def prepare_registration(self, array: memory.Bytes) -> Call:
        """Return a closure that registers the array and unregisters it."""

    @abstractmethod
    def read_into_new(self, case: Case, array: memory.Bytes) -> None:
        """Register the array as `prepare_registration` does, read into it, and unregister it."""

    @abstractmethod
    def prepare_notifications(self) -> tuple[Callable[[bytes], object], Callable[[], bytes]]:
        """Return a function that notifies the peer, and one that waits for the next payload."""

    @abstractmethod
    def prepare_reads(
        self, case: Case, reads: Sequence[Read]
    ) -> tuple[Callable[[], list[Any]], Callable[[Any], object]]:
        """Return a function that submits the reads in order, and one that waits for one of them."""
