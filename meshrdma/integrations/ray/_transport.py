"""The class that Ray calls.

Each process has one instance. Ray calls it on the threads that run tasks or `ray.get`. In an actor
it receives and collects on the thread `_ray_system`, and aborts on `_ray_system_error`. In the
driver it collects on one of its own threads.
"""

from typing import Any

import torch
from ray.experimental.rdt.tensor_transport_manager import (
    CommunicatorMetadata,
    FetchRequest,
    TensorTransportManager,
    TensorTransportMetadata,
)

from meshrdma import Transfer
from meshrdma.integrations.ray._agent import ProcessAgent
from meshrdma.integrations.ray._fetch import Fetch
from meshrdma.integrations.ray._metadata import Metadata

NAME = "MESHRDMA"

# This is the longest that a frozen peer holds up a call for which Ray gives no timeout.
_PATIENCE_SECONDS = 0.1


class MeshTransport(TensorTransportManager):
    """The sender offers an object's tensors until Ray collects it, and receivers read them."""

    def __init__(self) -> None:
        self._agent = ProcessAgent()
        self._receiving: dict[str, Fetch] = {}
        self._late_lookup: Transfer | None = None

    def tensor_transport_backend(self) -> str:
        return NAME

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True  # Otherwise Ray kills both actors when a transfer fails.

    def actor_has_tensor_transport(self, actor: Any) -> bool:
        return True

    def get_communicator_metadata(
        self, src_actor: Any, dst_actor: Any, backend: str | None = None
    ) -> CommunicatorMetadata:
        return CommunicatorMetadata()

    def extract_tensor_transport_metadata(
        self, obj_id: str, rdt_object: list[torch.Tensor]
    ) -> Metadata:
        return self._agent.start().add(obj_id, rdt_object) if rdt_object else Metadata([])

    def send_multiple_tensors(
        self,
        tensors: list[Any],
        tensor_transport_metadata: TensorTransportMetadata,
        communicator_metadata: CommunicatorMetadata,
    ) -> None:
        raise NotImplementedError("this transport is one-sided, so the receiver reads the tensors")

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: TensorTransportMetadata,
        communicator_metadata: CommunicatorMetadata,
        target_buffers: list[Any] | None = None,
    ) -> list[torch.Tensor]:
        if (fetch := self._look_up(obj_id, tensor_transport_metadata, target_buffers)) is None:
            return []
        self._receiving[obj_id] = fetch
        try:
            return fetch.finish(None)
        finally:
            del self._receiving[obj_id]

    def fetch_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: TensorTransportMetadata,
        communicator_metadata: CommunicatorMetadata,
        target_buffers: list[Any] | None = None,
    ) -> FetchRequest:
        if (fetch := self._look_up(obj_id, tensor_transport_metadata, target_buffers)) is None:
            return FetchRequest(obj_id, [])
        # Starting here makes the reads of one `ray.get` overlap. Only one lookup at a time is
        # waited for in vain, or else a call with many objects would outlast its timeout.
        is_held_up = self._late_lookup is not None and not self._late_lookup.done()
        fetch.start_reading(0 if is_held_up else _PATIENCE_SECONDS)
        if not (is_held_up or fetch.lookup.done()):
            self._late_lookup = fetch.lookup
        return fetch

    def wait_fetch_complete(self, fetch_request: FetchRequest, timeout: float = -1) -> list[Any]:
        if isinstance(fetch_request, Fetch):
            return fetch_request.finish(None if timeout < 0 else timeout)
        return fetch_request.tensors

    def abort_transport(self, obj_id: str, communicator_metadata: CommunicatorMetadata) -> None:
        if (fetch := self._receiving.get(obj_id)) is not None:
            fetch.cancel()

    def garbage_collect(
        self, obj_id: str, tensor_transport_meta: TensorTransportMetadata, tensors: list[Any]
    ) -> None:
        if (offers := self._agent.offers) is not None:
            offers.remove(obj_id, _PATIENCE_SECONDS)

    def _look_up(
        self, obj_id: str, metadata: TensorTransportMetadata, targets: list[Any] | None
    ) -> Fetch | None:
        """Return None for an object without tensors."""
        assert isinstance(metadata, Metadata)
        if not metadata.groups:
            return None
        return Fetch(self._agent.start().agent, obj_id, metadata, targets)
