"""What each of DLSlime's arguments means for a `meshrdma.PeerAgent`.

Each function has the name and the signature of DLSlime's method, and returns meshrdma's result.
`meshrdma.PeerAgent` and `meshrdma.Connection` come here for the calls that are not their own.
"""

import inspect
import socket
from typing import Any, NoReturn

import meshrdma
from meshrdma import PeerAgent as Agent
from meshrdma import Transfer
from meshrdma.integrations.dlslime import _bandwidth, _connection
from meshrdma.integrations.dlslime._memory import PeerMemoryRegion

start_native = meshrdma.start_peer_agent
conn_id = _connection.conn_id
selection_reason = _connection.selection_reason
sync_memory_regions = _connection.sync_memory_regions
endpoint = _connection.endpoint
peer_endpoint_info = _connection.peer_endpoint_info


def fits(method: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> bool:
    try:
        inspect.signature(globals()[method]).bind(*arguments, **named)
    except TypeError:
        return False
    return True


# Connections


def transport_of(transport: Any) -> Any:
    """Translate the names that only DLSlime has, and leave the rest for the agent to check."""
    name = transport.lower() if isinstance(transport, str) else transport
    if name == "nvlink":
        raise meshrdma.TransportUnavailable(
            "meshrdma has no nvlink transport; leave transport out, and GPUs copy directly within "
            "a host and use rdma between hosts"
        )
    return None if name == "auto" else name


def connect_to(
    agent: Agent,
    peer_alias: str,
    local_device: str | None = None,
    peer_device: str | None = None,
    ib_port: int | None = 1,
    qp_num: int | None = 1,
    min_bw: str | None = None,
    transport: str | None = None,
    local_host: str | None = None,
    local_port: int = 0,
) -> Any:
    if min_bw is not None:
        _bandwidth.parse(min_bw)
    transport = transport_of(transport or None)
    if transport in (None, "tcp"):
        _check_listener(agent, local_host, local_port)
    if transport == "tcp":  # These choose among RDMA devices, and DLSlime's tcp ignores them too.
        local_device = peer_device = ib_port = None
    connection = agent.connect_to(
        peer_alias, local_device, peer_device, ib_port, qp_num or 1, transport=transport
    )
    if min_bw is None:
        return connection
    return _connection.PeerConnection(connection, min_bw, ib_port or 1)


def _check_listener(agent: Agent, local_host: str | None, local_port: int) -> None:
    """DLSlime listens anew for each connection. An agent has one listener, from its start."""
    if local_port:
        raise ValueError(
            f"an agent has one port for all its connections; pass port={local_port} to "
            "start_peer_agent in place of local_port"
        )
    if not local_host or local_host in ("0.0.0.0", "::"):
        return
    own = (agent.get_resource() or {})["host"]["address"]
    if local_host != own and not _addresses(local_host) & _addresses(own):
        raise ValueError(
            f"this agent has listened on {own} since it started; pass host={local_host!r} to "
            "start_peer_agent, or set MESHRDMA_HOST"
        )


def _addresses(host: str) -> set[object]:
    try:
        return {found[4][0] for found in socket.getaddrinfo(host, None)}
    except socket.gaierror as error:
        raise ValueError(f"{host!r} is not the name or the address of a host") from error


def query_connection(
    agent: Agent, peer_alias: str, *, local_nic: str | None = None, remote_nic: str | None = None
) -> meshrdma.Connection | None:
    connection = agent.query_connection(peer_alias)
    return connection if connection and _uses(connection, local_nic, remote_nic) else None


def _uses(connection: meshrdma.Connection, local_nic: str | None, remote_nic: str | None) -> bool:
    if local_nic is None and remote_nic is None:
        return True
    rails: list[tuple[str | None, str | None]] = [*connection.rails]
    if not rails:
        requested = connection.requested
        rails = [(requested["local_device"], requested["peer_device"])]
    return any(local_nic in (None, ours) and remote_nic in (None, theirs) for ours, theirs in rails)


def check_nics(agent: Agent, peer: str, local_nic: str | None, remote_nic: str | None) -> None:
    """Raise unless the connection to the peer is one that these NICs select."""
    if local_nic is None and remote_nic is None:
        return
    connection = (agent.query_connection(peer) or agent.connect_to(peer)).wait(agent.timeout)
    if not _uses(connection, local_nic, remote_nic):
        raise meshrdma.TransportUnavailable(
            f"the one connection to {peer!r} runs over {connection.transport} on the NICs "
            f"{connection.rails}, not on local_nic={local_nic!r} and remote_nic={remote_nic!r}; "
            "leave those out, or name the devices in connect_to"
        )


# Memory


def get_resource(agent: Agent, peer_alias: str | None = None) -> dict[str, Any] | None:
    return agent.get_resource(peer_alias)


def list_mem_keys(agent: Agent, peer_alias: str | None = None) -> list[str]:
    return agent.list_mem_keys(peer_alias)


def register_memory_region(
    agent: Agent, mr_name: str, ptr: int, offset: int, length: int
) -> meshrdma.LocalRegion:
    return agent.register_memory_region(mr_name, ptr, offset, length)


def unregister_memory_region(agent: Agent, mr_name: str) -> bool:
    return agent.unregister_memory_region(mr_name)


def register_dmabuf_memory_region(
    agent: Agent, mr_name: str, fd: int, offset: int, length: int, iova: int
) -> NoReturn:
    raise meshrdma.RegistrationError(
        "meshrdma does not register a dma-buf by its descriptor; pass the memory's address to "
        "register_memory_region, which exports GPU memory to the NIC by itself"
    )


def allocate_memory_region(
    agent: Agent,
    name: str,
    length: int,
    *,
    memory_kind: str = "cuda_fabric",
    local_device: str | None = None,
) -> PeerMemoryRegion:
    if memory_kind != "cuda_fabric":
        raise ValueError('memory_kind must be "cuda_fabric"; for host memory use agent.empty()')
    if length <= 0:
        raise ValueError(f"length must be positive, not {length}")
    if name in agent.list_mem_keys():
        raise ValueError(f"{name!r} is registered already; unregister it, or use another name")
    index = "0" if local_device is None else str(local_device).removeprefix("cuda:")
    if not index.isdecimal():
        raise ValueError(f'local_device must be an index such as "0", not {local_device!r}')
    return PeerMemoryRegion(agent, name, length, f"cuda:{index}")


def get_mr_info(
    agent: Agent,
    peer_alias: str,
    mr_name: str,
    resource_key: Any = None,
    *,
    validate_cache: bool = False,
) -> dict[str, Any] | None:
    """Describe a region, or return None if there is none.

    Nothing is cached, so the answer is always as fresh as `validate_cache` asks. Peers address a
    region from 0 and by its name, so its `addr` and its keys are 0.
    """
    resource = agent.get_resource(peer_alias)
    if resource is None or mr_name not in resource["regions"]:
        return None
    device, port = _port_of(resource, resource_key)
    return {
        "agent_name": peer_alias,
        "mr_name": mr_name,
        "device": device,
        "ib_port": port.get("port"),
        "link_type": port.get("link_type"),
        "addr": 0,
        "length": resource["regions"][mr_name]["nbytes"],
        "rkey": 0,
        "lkey": 0,
    }


def _port_of(resource: dict[str, Any], key: Any) -> tuple[str | None, dict[str, Any]]:
    """Return the agent's NIC and port that the key names, or without a key its first."""
    for nic in resource["nics"]:
        for port in nic["ports"] if nic["health"] == "AVAILABLE" else []:
            if key is None or (key.device, key.ib_port) == (nic["name"], port["port"]):
                return nic["name"], port
    if key is None:
        return None, {}
    raise meshrdma.TransportUnavailable(
        f"{resource['alias']!r} does not use port {key.ib_port} of {key.device}; leave "
        "resource_key out, since a region can be reached through each of its owner's NICs"
    )


def get_handle(
    agent: Agent,
    mr_name: str,
    peer_alias: str | None = None,
    resource_key: Any = None,
    endpoint: Any = None,
) -> meshrdma.LocalRegion | meshrdma.RemoteRegion:
    if endpoint is not None:
        raise _connection.NoEndpoint
    if resource_key is not None and (resource := agent.get_resource(peer_alias)):
        _port_of(resource, resource_key)
    return agent.get_handle(mr_name, peer_alias)


# Transfers


def write_with_imm(
    agent: Agent,
    peer_alias: str,
    assign: Any,
    imm_data: int = 0,
    stream: Any = None,
    *,
    local_nic: str | None = None,
    remote_nic: str | None = None,
) -> Transfer:
    check_nics(agent, peer_alias, local_nic, remote_nic)
    return agent.write_with_imm(peer_alias, assign, imm_data, stream)


def send(
    agent: Agent,
    peer_alias: str,
    chunk: Any,
    stream: Any = None,
    *,
    local_nic: str | None = None,
    remote_nic: str | None = None,
) -> Transfer:
    check_nics(agent, peer_alias, local_nic, remote_nic)
    return agent.send(peer_alias, chunk, stream)


def recv(
    agent: Agent,
    peer_alias: str,
    chunk: Any,
    stream: Any = None,
    *,
    local_nic: str | None = None,
    remote_nic: str | None = None,
) -> Transfer:
    check_nics(agent, peer_alias, local_nic, remote_nic)
    return agent.recv(peer_alias, chunk, stream)


def imm_recv(
    agent: Agent,
    peer_alias: str,
    stream: Any = None,
    *,
    local_nic: str | None = None,
    remote_nic: str | None = None,
) -> Transfer:
    check_nics(agent, peer_alias, local_nic, remote_nic)
    return agent.imm_recv(peer_alias, stream)
