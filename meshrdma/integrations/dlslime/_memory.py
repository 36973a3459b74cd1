"""The memory that `allocate_memory_region` returns."""

import contextlib
from typing import Any, Self

import meshrdma


class PeerMemoryRegion:
    """Registered GPU memory, which stays at `ptr` until `close` or the agent's shutdown."""

    memory_kind = "cuda_fabric"

    def __init__(self, agent: meshrdma.PeerAgent, name: str, length: int, device: str) -> None:
        self.name, self.length, self.allocation_size, self.device = name, length, length, device
        self._agent = agent
        self._array: Any = agent.empty(name, length, "uint8", device=device)
        self._handle = agent.get_handle(name)
        self.ptr: int = self._array.__cuda_array_interface__["data"][0]

    def close(self) -> None:
        if self._is_registered():
            self._agent.unregister_memory_region(self.name)
        self._array = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _is_registered(self) -> bool:
        # A shutdown or an unregistration makes the lookup fail, and leaves nothing to end.
        with contextlib.suppress(meshrdma.MeshError):
            return self._agent.get_handle(self.name) is self._handle
        return False
