"""Lists the contenders that run, and their settings."""

import secrets
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from . import hosts, services
from .cases import (
    AFTER_COMPUTING,
    AROUND_TRANSFERS,
    BETWEEN_NAMESPACES,
    KIB,
    MIB_READ,
    NOTIFY,
    ON_SAME_HOST,
    OVER_NETWORK,
    OVERTAKING,
    PAGED,
    STRIPED_READ,
    THREADS,
    TINY_READ,
    Case,
)
from .paths import PEERS_PYTHON

Service = Callable[[services.Site], AbstractContextManager[str]]


@dataclass(frozen=True)
class Entry:
    """A contender with one of its settings. A contender's figure is the best of its entries'."""

    contender: str
    cases: tuple[Case, ...]
    setting: str = "default"
    service: Service = services.nothing
    env: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    interpreter: Path | None = None  # in place of the usual one for its family

    @property
    def family(self) -> str:
        return family(self.contender)

    @property
    def python(self) -> str:
        return str(
            self.interpreter or (sys.executable if self.family == "meshrdma" else PEERS_PYTHON)
        )

    def site(self, host: hosts.Host = hosts.HERE) -> services.Site:
        return services.Site(f"{self.contender}-{self.setting}", self.python, self.env, host)


def family(contender: str) -> str:
    """Return a contender's family, which for an engine names its module in `contenders`."""
    return contender.partition("-")[0]


def _meshrdma(name: str, transport: str, cases: tuple[Case, ...], **options: object) -> Entry:
    options["transport"] = transport
    return Entry(f"meshrdma-{name}", cases, service=services.ctrlplane, options=options)


_UCX = {"UCX_NET_DEVICES": "lo"}
_UCX_TCP = {**_UCX, "UCX_TLS": "tcp"}
_UCX_TCP_TUNED = {**_UCX_TCP, "UCX_TCP_TX_SEG_SIZE": "256K", "UCX_TCP_RX_SEG_SIZE": "256K"}
# Without this setting, Mooncake refuses 4096 pieces.
_MOONCAKE = {"MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535"}
_MOONCAKE_TUNED = {**_MOONCAKE, "MC_TCP_SLICE_SIZE": "4194304"}

_TCP_CASES = (*AROUND_TRANSFERS, AFTER_COMPUTING)
_SHORT_TCP_CASES = tuple(case for case in _TCP_CASES if case is not OVERTAKING)
_PROGRESS_THREADS = {"no-thread": [], "two-threads": ["initiator", "target"]}

PAIRS = (
    _meshrdma("tcp", "tcp", OVER_NETWORK),
    Entry("nixl-tcp", OVER_NETWORK, env=_UCX_TCP),
    Entry("nixl-tcp", OVER_NETWORK, "tuned", env=_UCX_TCP_TUNED),
    Entry("mooncake", OVER_NETWORK, env=_MOONCAKE),
    Entry("mooncake", OVER_NETWORK, "tuned", env=_MOONCAKE_TUNED),
    Entry("dlslime", OVER_NETWORK, service=services.dlslime_ctrl),
    Entry("gloo", OVER_NETWORK, service=services.shared_file, env={"GLOO_SOCKET_IFNAME": "lo"}),
    _meshrdma("local", "local", ON_SAME_HOST),
    # agent.empty chooses its own pages, so the cases about page size do not apply.
    _meshrdma("empty", "local", OVER_NETWORK, agent_memory=True),
    Entry("nixl-local", ON_SAME_HOST, env=_UCX),
    # These get processes of their own, so that the other cases do not run beside gigabytes of
    # memory.
    _meshrdma("tcp", "tcp", PAGED),
    Entry("nixl-tcp", PAGED, "tuned", env=_UCX_TCP_TUNED),
    _meshrdma("local", "local", PAGED),
    Entry("nixl-local", PAGED, env=_UCX),
    # These are the cases around the transfer, which only meshrdma and NIXL run.
    _meshrdma("tcp", "tcp", (*_TCP_CASES, *THREADS)),
    replace(
        _meshrdma("busy", "tcp", (TINY_READ, AFTER_COMPUTING)), env={"MESHRDMA_BUSY_POLL": "1"}
    ),
    Entry("nixl-tcp", _SHORT_TCP_CASES, env=_UCX_TCP),
    Entry("nixl-tcp", _TCP_CASES, "tuned", env=_UCX_TCP_TUNED),
    *(
        Entry("nixl-tcp", THREADS, f"sync-{mode.lower()}", env=_UCX_TCP, options={"sync": mode})
        for mode in ("STRICT", "RW")
    ),
    _meshrdma("local", "local", AROUND_TRANSFERS),
    Entry("nixl-local", AROUND_TRANSFERS, env=_UCX),
    *(
        Entry(contender, (NOTIFY,), setting, env=env, options={"progress_threads": roles})
        for contender, env in (("nixl-tcp", _UCX_TCP), ("nixl-local", _UCX))
        for setting, roles in _PROGRESS_THREADS.items()
    ),
)

_TOKEN = {"MESHRDMA_TOKEN": secrets.token_hex(16)}
_UCX_VETH = {"UCX_NET_DEVICES": hosts.DEVICE}
# `encrypt` is the agents' argument, and `encryption` is what their connection must then report.
VETH_PAIRS = (
    replace(_meshrdma("veth-tls", "tcp", BETWEEN_NAMESPACES, encryption="all"), env=_TOKEN),
    replace(
        _meshrdma("veth-plain", "tcp", BETWEEN_NAMESPACES, encrypt=False, encryption="none"),
        env=_TOKEN,
    ),
    Entry("nixl-veth", BETWEEN_NAMESPACES, env=_UCX_TCP | _UCX_VETH),
    Entry("nixl-veth", BETWEEN_NAMESPACES, "tuned", env=_UCX_TCP_TUNED | _UCX_VETH),
)
# These are the arguments of `floors.tls_stream`, by contender and setting.
TLS_FLOORS = {
    ("floors-veth-buffered", "default"): {"read_buffer": 256 * KIB, "write_buffer": 256 * KIB},
    ("floors-veth-tls", "default"): {},
    ("floors-veth-tls", "read-ahead"): {"read_buffer": 256 * KIB},
}

MESHES = (
    Entry("meshrdma-mesh", (), service=services.ctrlplane),
    Entry("dlslime-mesh", (), service=services.dlslime_ctrl),
)
STAR = "meshrdma-star"

_MESH_CONNECTOR, _NIXL_CONNECTOR = {"connector": "MeshConnector"}, {"connector": "NixlConnector"}
CONNECTORS = (
    Entry("vllm-mesh-tcp", (), env={"MESHRDMA_TRANSPORTS": "tcp"}, options=_MESH_CONNECTOR),
    Entry("vllm-nixl-tcp", (), env=_UCX_TCP, options=_NIXL_CONNECTOR),
    Entry("vllm-nixl-tcp", (), "tuned", env=_UCX_TCP_TUNED, options=_NIXL_CONNECTOR),
    Entry("vllm-mesh-local", (), options=_MESH_CONNECTOR),
    Entry("vllm-nixl-local", (), env=_UCX, options=_NIXL_CONNECTOR),
)

ONE_CABLE = _meshrdma(
    "rdma", "rdma", (TINY_READ, MIB_READ), devices={"initiator": "rxe0", "target": "rxe1"}
)
TWO_CABLES = _meshrdma(
    "striped",
    "rdma",
    (STRIPED_READ,),
    devices={"initiator": ["rxe0", "rxe2"], "target": ["rxe1", "rxe3"]},
)
PERFTEST = "perftest"

TCP_FLOOR = "floors-tcp"
READV_FLOOR = "floors-readv"
MEMCPY_FLOOR = "floors-memcpy"

ON_VETH = (*dict.fromkeys([*(it.contender for it in VETH_PAIRS), *(it for it, _ in TLS_FLOORS)]),)
ON_HOST = (
    *dict.fromkeys(entry.contender for entry in (*PAIRS, *MESHES, *CONNECTORS)),
    *(STAR, TCP_FLOOR, READV_FLOOR, MEMCPY_FLOOR),
    *ON_VETH,
)
IN_GUEST = (ONE_CABLE.contender, TWO_CABLES.contender, PERFTEST)
