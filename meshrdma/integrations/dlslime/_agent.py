"""DLSlime's agent: the calls of `_calls`, with their results in DLSlime's shapes."""

import os
import time
from typing import Any, NoReturn, Self

import meshrdma
from meshrdma.integrations.dlslime import _calls
from meshrdma.integrations.dlslime._connection import PeerConnection
from meshrdma.integrations.dlslime._future import Future
from meshrdma.integrations.dlslime._handles import Handles
from meshrdma.integrations.dlslime._memory import PeerMemoryRegion

DEFAULT_URL = "http://127.0.0.1:4479"


class PeerAgent:
    """DLSlime's `PeerAgent`. `native` is the `meshrdma.PeerAgent` that does its work.

    `ctrl_url` defaults to MESHRDMA_CTRL_URL, or else to DLSlime's http://127.0.0.1:4479. `options`
    go to `meshrdma.start_peer_agent`.
    """

    def __init__(
        self,
        ctrl_url: str | None = None,
        alias: str | None = None,
        device: str | None = None,
        scope: str | None = None,
        **options: Any,
    ) -> None:
        if ctrl_url is None and options.get("nanoctrl_url") is None:
            ctrl_url = os.environ.get("MESHRDMA_CTRL_URL") or DEFAULT_URL
        self.native = meshrdma.start_peer_agent(
            ctrl_url, alias or None, device or None, scope or None, **options
        )
        self.alias, self.ctrl_url = self.native.alias, self.native.ctrl_url
        self._handles = Handles()

    def shutdown(self) -> None:
        self.native.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.native.__exit__(kind, error, traceback)

    def __repr__(self) -> str:
        return repr(self.native)

    # Discovery

    def list_agents(self) -> list[str]:
        return self.native.list_agents()

    def list_mem_keys(self, peer_alias: str | None = None) -> list[str]:
        return self.native.list_mem_keys(peer_alias)

    def get_resource(self, peer_alias: str | None = None) -> dict[str, Any] | None:
        if (resource := self.native.get_resource(peer_alias)) is None:
            return None
        gpus = resource["capabilities"]["gpus"]
        return {
            "schema_version": 1,
            "host": {"hostname": resource["host"]["name"], "address": resource["host"]["address"]},
            "nics": [_nic(nic) for nic in resource["nics"] if nic["kind"] == "rdma"],
            "accelerators": [{"device_index": i, "name": name} for i, name in enumerate(gpus)],
            "memory_keys": resource["memory_keys"],
            "topology_epoch": int(time.time()),
            "topology_backends": dict.fromkeys(resource["transports"], "AVAILABLE"),
        }

    # Connections

    def connect_to(
        self,
        peer_alias: str,
        local_device: str | None = None,
        peer_device: str | None = None,
        ib_port: int | None = 1,
        qp_num: int | None = 1,
        min_bw: str | None = None,
        transport: str | None = None,
        local_host: str | None = None,
        local_port: int = 0,
    ) -> PeerConnection:
        made = _calls.connect_to(
            *(self.native, peer_alias, local_device, peer_device, ib_port, qp_num),
            *(min_bw, transport, local_host, local_port),
        )
        return made if isinstance(made, PeerConnection) else PeerConnection(made)

    def query_connection(
        self, peer_alias: str, *, local_nic: str | None = None, remote_nic: str | None = None
    ) -> PeerConnection | None:
        found = _calls.query_connection(
            self.native, peer_alias, local_nic=local_nic, remote_nic=remote_nic
        )
        return None if found is None else PeerConnection(found)

    def get_connections(self) -> dict[str, dict[str, PeerConnection]]:
        return {
            peer: {conn_id: PeerConnection(each) for conn_id, each in by_id.items()}
            for peer, by_id in self.native.get_connections().items()
        }

    # Memory

    def register_memory_region(self, mr_name: str, ptr: int, offset: int, length: int) -> int:
        """Register `[ptr, ptr + offset + length)`, as DLSlime does for reads and writes by name."""
        if offset < 0 or length < 0:
            raise ValueError(f"offset and length must not be negative, but are {offset}, {length}")
        region = self.native.register_memory_region(mr_name, ptr, 0, offset + length)
        return self._handles.number(region)

    def unregister_memory_region(self, mr_name: str) -> bool:
        try:
            self.native.unregister_memory_region(mr_name)
        except meshrdma.RegionNotFound:
            return False
        self._handles.forget(mr_name)
        return True

    def register_dmabuf_memory_region(
        self, mr_name: str, fd: int, offset: int, length: int, iova: int
    ) -> NoReturn:
        _calls.register_dmabuf_memory_region(self.native, mr_name, fd, offset, length, iova)

    def allocate_memory_region(
        self,
        name: str,
        length: int,
        *,
        memory_kind: str = "cuda_fabric",
        local_device: str | None = None,
    ) -> PeerMemoryRegion:
        return _calls.allocate_memory_region(
            self.native, name, length, memory_kind=memory_kind, local_device=local_device
        )

    def get_mr_info(
        self,
        peer_alias: str,
        mr_name: str,
        resource_key: Any = None,
        *,
        validate_cache: bool = False,
    ) -> dict[str, Any] | None:
        return _calls.get_mr_info(
            self.native, peer_alias, mr_name, resource_key, validate_cache=validate_cache
        )

    def get_handle(
        self,
        mr_name: str,
        peer_alias: str | None = None,
        resource_key: Any = None,
        endpoint: Any = None,
    ) -> int:
        region = _calls.get_handle(self.native, mr_name, peer_alias, resource_key, endpoint)
        return self._handles.number(region)

    # Transfers

    def read(
        self,
        peer_alias: str,
        assign: Any,
        stream: Any = None,
        *,
        local_nic: str | None = None,
        remote_nic: str | None = None,
    ) -> Future:
        _calls.check_nics(self.native, peer_alias, local_nic, remote_nic)
        return Future(self.native.read(peer_alias, self._handles.resolve(assign), stream))

    def write(
        self,
        peer_alias: str,
        assign: Any,
        stream: Any = None,
        *,
        local_nic: str | None = None,
        remote_nic: str | None = None,
    ) -> Future:
        _calls.check_nics(self.native, peer_alias, local_nic, remote_nic)
        return Future(self.native.write(peer_alias, self._handles.resolve(assign), stream))

    def write_with_imm(
        self,
        peer_alias: str,
        assign: Any,
        imm_data: int = 0,
        stream: Any = None,
        *,
        local_nic: str | None = None,
        remote_nic: str | None = None,
    ) -> Future:
        arguments = self.native, peer_alias, self._handles.resolve(assign), imm_data, stream
        return Future(_calls.write_with_imm(*arguments, local_nic=local_nic, remote_nic=remote_nic))

    def send(
        self,
        peer_alias: str,
        chunk: Any,
        stream: Any = None,
        *,
        local_nic: str | None = None,
        remote_nic: str | None = None,
    ) -> Future:
        arguments = self.native, peer_alias, self._chunk(peer_alias, chunk), stream
        return Future(_calls.send(*arguments, local_nic=local_nic, remote_nic=remote_nic))

    def recv(
        self,
        peer_alias: str,
        chunk: Any,
        stream: Any = None,
        *,
        local_nic: str | None = None,
        remote_nic: str | None = None,
    ) -> Future:
        arguments = self.native, peer_alias, self._chunk(peer_alias, chunk), stream
        return Future(_calls.recv(*arguments, local_nic=local_nic, remote_nic=remote_nic))

    def imm_recv(
        self,
        peer_alias: str,
        stream: Any = None,
        *,
        local_nic: str | None = None,
        remote_nic: str | None = None,
    ) -> Future:
        arguments = self.native, peer_alias, stream
        return Future(_calls.imm_recv(*arguments, local_nic=local_nic, remote_nic=remote_nic))

    def _chunk(self, peer_alias: str, chunk: Any) -> Any:
        """DLSlime adds a chunk's offset to its pointer over tcp, and not over RDMA."""
        match chunk:
            case tuple((ptr, offset, length)) | list((ptr, offset, length)) if offset > 0:
                connection = self.native.query_connection(peer_alias)
                if connection and connection.requested["transport"] == "tcp":
                    return ptr + offset, 0, length
        return chunk


def start_peer_agent(
    ctrl_url: str | None = None,
    alias: str | None = None,
    device: str | None = None,
    scope: str | None = None,
    **options: Any,
) -> PeerAgent:
    """Start a `PeerAgent`."""
    return PeerAgent(ctrl_url, alias, device, scope, **options)


def available_nic() -> list[str]:
    """Return the names of the RDMA devices that an agent can use."""
    with meshrdma.start_direct_agent(host="127.0.0.1") as agent:
        nics = (agent.get_resource() or {})["nics"]
    return [nic["name"] for nic in nics if (nic["kind"], nic["health"]) == ("rdma", "AVAILABLE")]


def _nic(nic: dict[str, Any]) -> dict[str, Any]:
    ports = [{**port, "active_mtu": port.get("mtu")} for port in nic["ports"]]
    return {"numa_node": -1, "pci_bus_id": "", **nic, "ports": ports}
