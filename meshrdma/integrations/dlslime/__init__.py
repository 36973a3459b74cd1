"""DLSlime's `PeerAgent` on meshrdma, with DLSlime's arguments and DLSlime's results."""

from typing import NoReturn

from meshrdma.integrations.dlslime._agent import PeerAgent, available_nic, start_peer_agent
from meshrdma.integrations.dlslime._connection import PeerConnection

__all__ = ["PeerAgent", "PeerConnection", "available_nic", "start_peer_agent"]

_AN_AGENT = "start_peer_agent() and its connect_to(), or meshrdma.start_direct_agent()"
_INSTEAD = {
    "RDMAEndpoint": _AN_AGENT,
    "TcpEndpoint": _AN_AGENT,
    "NVLinkEndpoint": _AN_AGENT,
    "AscendDirectEndpoint": _AN_AGENT,
    "RDMAContext": "start_peer_agent(device=...)",
    "RDMAWorker": "MESHRDMA_PROGRESS_THREADS to set the number of an agent's threads",
    "RDMAMemoryPool": "agent.register_memory_region()",
    "TcpMemoryPool": "agent.register_memory_region()",
    "Assignment": "tuples in agent.read() and agent.write()",
    "OpCode": "agent.read(), write(), send() and recv()",
    "NanoCtrlClient": "ctrlplane.Client",
    "discover_topology": "agent.get_resource()",
    "get_logger": 'logging.getLogger("meshrdma")',
    "set_log_level": 'logging.getLogger("meshrdma").setLevel()',
    "rpc": "agent.send() and recv(), or agent.on_command()",
    "cache": "agent.register_memory_region() and read()",
}


def __getattr__(name: str) -> NoReturn:
    if name in _INSTEAD:  # An import statement would drop the message of an AttributeError.
        raise ImportError(f"meshrdma does not offer DLSlime's {name}; use {_INSTEAD[name]}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
