"""How contenders and metrics are named, grouped and scaled for a reader."""

import math
from typing import NamedTuple

from .cases import STAR_LEAVES, TRANSFERS

TIMES = "\N{MULTIPLICATION SIGN}"

VETH, LOOPBACK, SAME_HOST = (
    "Between two network namespaces",
    "Over TCP on loopback, unencrypted",
    "On the same host",
)
GROUPS = {
    VETH: {
        "meshrdma-veth-tls": "meshrdma, encrypted",
        "meshrdma-veth-plain": "meshrdma, encrypt=False",
        "nixl-veth": "NIXL, unencrypted",
        "floors-veth-tls": "floor: TLS stream",
        "floors-veth-buffered": "floor: buffered TLS stream",
    },
    LOOPBACK: {
        "meshrdma-tcp": "meshrdma, tcp",
        "meshrdma-busy": "meshrdma, tcp, busy polling",
        "nixl-tcp": "NIXL, TCP",
        "mooncake": "Mooncake",
        "dlslime": "DLSlime",
        "gloo": "gloo, packed by the caller",
        "floors-tcp": "floor: polled raw TCP",
    },
    SAME_HOST: {
        "meshrdma-local": "meshrdma, local",
        "meshrdma-empty": "meshrdma, local, agent.empty",
        "nixl-local": "NIXL, same host",
        "floors-readv": "floor: process_vm_readv",
        "floors-memcpy": "floor: memcpy",
    },
    "Over soft-RoCE, in the emulated guest": {
        "meshrdma-rdma": "meshrdma, rdma",
        "meshrdma-striped": "meshrdma, rdma, two cables",
        "perftest": "perftest",
    },
    "Eight agents in one process": {"meshrdma-mesh": "meshrdma, mesh", "dlslime-mesh": "DLSlime"},
    "CPU time to form a star": {"meshrdma-star": "meshrdma, star"},
    "Between two vLLM servers": {
        "vllm-mesh-tcp": "MeshConnector, tcp",
        "vllm-nixl-tcp": "NixlConnector, TCP",
        "vllm-mesh-local": "MeshConnector, local",
        "vllm-nixl-local": "NixlConnector, same host",
    },
}
CONTENDERS = {name: label for group in GROUPS.values() for name, label in group.items()}


class Metric(NamedTuple):
    label: str
    unit: str


_STAR_PARTS = {
    "": "all processes",
    "-hub": "the hub",
    "-leaves": "the leaves",
    "-ctrlplane": "the control plane",
}

METRICS = {
    "read-8B": Metric("8 B read", "µs"),
    "read-8B-p99": Metric("8 B read p99", "µs"),
    "read-1MiB": Metric("1 MiB read", "GB/s"),
    "write-1MiB": Metric("1 MiB write", "GB/s"),
    "read-64MiB": Metric("64 MiB read", "GB/s"),
    "write-64MiB": Metric("64 MiB write", "GB/s"),
    "read-64MiB-small-pages": Metric("64 MiB read, no huge pages", "GB/s"),
    "write-64MiB-small-pages": Metric("64 MiB write, no huge pages", "GB/s"),
    "blocks-16KiB": Metric(f"4096 {TIMES} 16 KiB", "ms"),
    "blocks-256B": Metric(f"4096 {TIMES} 256 B", "ms"),
    "paged-kv": Metric(f"paged KV cache, 1,310,720 {TIMES} 1 KiB", "ms"),
    "paged-kv-contiguous": Metric("the same bytes, contiguous", "ms"),
    "register-4KiB": Metric("register and unregister 4 KiB", "µs"),
    "notify": Metric("notification round trip", "µs"),
    "in-flight": Metric("64 reads of 4 KiB in flight", "µs"),
    "in-flight-contiguous": Metric("the same bytes, in one read", "µs"),
    "after-computing": Metric("8 B read after 2 ms of computing", "µs"),
    "overtaking": Metric("64 KiB read behind a 2 GiB read", "ms"),
    "overtaking-long": Metric("that 2 GiB read", "ms"),
    "threads-6": Metric("8 B reads from 6 threads", "1000/s"),
    "threads-64": Metric("8 B reads from 64 threads", "1000/s"),
    "idle": Metric("idle CPU", "%"),
    "striped-16MiB": Metric("striped 16 MiB read", "GB/s"),
    "cable-1-share": Metric("first cable", "%"),
    "cable-2-share": Metric("second cable", "%"),
    "mesh-up": Metric("start to last read", "ms"),
    "mesh-down": Metric("shutdown", "ms"),
    **{
        f"star-{leaves}{suffix}": Metric(f"{leaves} leaves, {part}", "ms")
        for leaves in STAR_LEAVES
        for suffix, part in _STAR_PARTS.items()
    },
    "vllm-transfer": Metric("transfer of a 1,024-token prompt", "ms"),
    "vllm-first-token": Metric("the decoder's first token", "ms"),
}


def in_unit(metric: str, value: float) -> float:
    unit = METRICS[metric].unit
    if unit == "GB/s":
        return TRANSFERS[metric].size / value / 1e9
    if unit == "1000/s":
        return 1e-3 / value
    return value * {"µs": 1e6, "ms": 1e3, "%": 100}[unit]


def rounded(value: float) -> str:
    """About three significant digits, and never an exponent."""
    decimals = 2 - math.floor(math.log10(value)) if value > 0 else 0
    return f"{value:.{min(max(decimals, 0), 3)}f}"
