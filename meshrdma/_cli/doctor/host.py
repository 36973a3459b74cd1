"""Checks what this host can do, and gives a remedy for each thing that it cannot."""

import itertools
import resource
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import meshrdma
from ctrlplane._schema.models import Port
from meshrdma._base import settings
from meshrdma._cli import children
from meshrdma._cli.control_plane import private_control_plane
from meshrdma._cli.errors import CommandFailed
from meshrdma._cli.units import size_text
from meshrdma._cuda import devices as cuda_devices
from meshrdma._transports.rdma import affinity
from meshrdma._transports.rdma import devices as rdma_devices
from meshrdma._wireup import encryption

_YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")
_PEER_MEMORY = Path("/sys/module/nvidia_peermem")
_CAP_IPC_LOCK = 14

Status = Literal["ok", "lacking", "failed"]


@dataclass(frozen=True)
class Check:
    """One row of the report.

    Something is "lacking" if meshrdma works without it, and "failed" if the user asked for it.
    """

    name: str
    status: Status
    detail: str
    remedy: str | None = None

    @classmethod
    def from_message(cls, name: str, status: Status, message: str, default: str | None) -> Self:
        """Split one of the library's error messages, which read "what was seen; what to do"."""
        detail, _, remedy = message.partition("; ")
        return cls(name, status, detail, remedy or default)


def checks() -> Iterator[Check]:
    yield from network_checks()
    yield from _shm()
    yield from gpu_checks()


def network_checks() -> Iterator[Check]:
    yield from _verbs()
    yield from _devices()
    yield _locked_memory()
    yield _encryption()


def _verbs() -> Iterator[Check]:
    built = Check("rdma module", "ok", "built")
    try:
        rdma_devices.load_verbs()
    except meshrdma.TransportUnavailable as error:
        if isinstance(error.__context__, ModuleNotFoundError):
            yield _lacking("rdma module", str(error))
        else:
            yield built
            yield _lacking("libibverbs", str(error))
    else:
        yield built
        yield Check("libibverbs", "ok", "loads")


def _devices() -> Iterator[Check]:
    devices = rdma_devices.discover(None)
    for device in devices:
        if device.handle is not None:
            device.handle.close()
    if not devices:
        remedy = "load the NIC's driver; for soft-RoCE, `rdma link add rxe0 type rxe netdev NIC`"
        yield Check("rdma devices", "lacking", "none, so tcp is used between hosts", remedy)
    for device in devices:
        nic, name = device.nic, f"device {device.nic.name}"
        if nic.reason is not None:
            yield _lacking(name, nic.reason, "check its cable, and `rdma link`")
        for port in nic.ports:
            if port in device.usable_ports():
                yield Check(f"{name} port {port.port}", "ok", _describe(port))
            else:
                remedy = "bring its link up, and on RoCE give its interface an address"
                yield Check(f"{name} port {port.port}", "lacking", _describe(port), remedy)


def _describe(port: Port) -> str:
    gid = f"GID {port.gid_index} is {port.gid} ({port.gid_type})" if port.gid else "no GID"
    interface = f", on {port.netdev}" if port.netdev else ""
    return f"{port.state} {port.link_type}, MTU {port.mtu}, {gid}{interface}"


def _locked_memory() -> Check:
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY:
        return Check("locked memory", "ok", "unlimited")
    if _may_ignore_lock_limit():
        return Check("locked memory", "ok", f"CAP_IPC_LOCK lifts the limit of {size_text(limit)}")
    remedy = "`ulimit -l unlimited`, LimitMEMLOCK=infinity, or Docker's --ulimit memlock=-1"
    detail = f"the limit is {size_text(limit)}, so rdma copies large tensors through bounce buffers"
    return Check("locked memory", "lacking", detail, remedy)


def _may_ignore_lock_limit() -> bool:
    """CAP_IPC_LOCK counts only in the initial user namespace, which maps every id."""
    status = Path("/proc/self/status").read_text()
    capabilities = int(status.partition("CapEff:")[2].split()[0], 16)
    uid_map = Path("/proc/self/uid_map")
    is_first = not uid_map.exists() or uid_map.read_text().split() == ["0", "0", "4294967295"]
    return is_first and bool(capabilities >> _CAP_IPC_LOCK & 1)


def _encryption() -> Check:
    try:
        version = encryption.load_library()
    except meshrdma.TransportUnavailable as error:
        return _lacking("libssl", str(error))
    return Check("libssl", "ok", f"links can be encrypted, with {version}")


def gpu_checks() -> Iterator[Check]:
    if not cuda_devices.may_exist():
        remedy = "for CUDA tensors install NVIDIA's driver; in a container, pass the GPUs through"
        yield Check("cuda", "lacking", "no NVIDIA device, so only host memory can be used", remedy)
        return
    for gpu in itertools.count(1):
        try:
            info = cuda_devices.describe(gpu)
        except meshrdma.RegistrationError as error:
            if gpu == 1:
                yield _lacking("cuda", str(error), "check `nvidia-smi` and CUDA_VISIBLE_DEVICES")
            return
        name = cuda_devices.name_of(gpu)
        yield Check(name, "ok", f"{info.name} at {info.bus_id}: staged, cuda-direct and cuda-ipc")
        yield _gpu_direct(f"{name} GPUDirect", info)
        if not info.has_batched_copies:
            detail = "pieces that are not evenly spaced take a driver call each"
            yield Check(f"{name} batches", "lacking", detail, "use a driver for CUDA 12.8 or later")


def _gpu_direct(name: str, info: cuda_devices.GpuInfo) -> Check:
    ways = ["dma-buf"] * info.has_dma_buf + ["peer-memory"] * _PEER_MEMORY.exists()
    if not settings.uses_gpudirect():
        return Check(name, "lacking", "MESHRDMA_GPUDIRECT is 0, so rdma stages", "unset it")
    if not info.can_order_writes:
        detail = "the driver cannot make a NIC's writes visible, so rdma stages"
        return Check(name, "lacking", detail, "use a data-centre GPU, and CUDA 11.3 or later")
    if not ways:
        remedy = "use NVIDIA's open kernel modules on Linux 5.12+, or `modprobe nvidia_peermem`"
        return Check(name, "lacking", "neither dma-buf nor peer memory, so rdma stages", remedy)
    nics = tuple(rdma_devices.kernel_devices())
    layout = affinity.read_layout(affinity.SYSFS, nics)
    groups = affinity.nearest_nics(layout, [info.bus_id.lower()], nics)
    nearest = "".join(f"; nearest on PCIe: {', '.join(group)}" for group in groups)
    return Check(name, "ok", f"{' and '.join(ways)}, where the NIC takes it{nearest}")


def _shm() -> Iterator[Check]:
    try:
        note = _note_between_siblings()
    except (CommandFailed, meshrdma.MeshError, OSError) as error:
        yield Check("local transport", "lacking", str(error), "tcp is used within the host too")
        return
    yield Check("local transport", "ok", "two processes connected")
    scope = _YAMA.read_text().strip() if _YAMA.exists() else None
    yama = "no Yama" if scope is None else f"Yama ptrace_scope is {scope}"
    if note is None:
        yield Check("process_vm_readv", "ok", f"works between them ({yama})")
        return
    if scope in (None, "0"):
        allow = "allow the call in the container's seccomp profile"
    else:
        allow = "if this user's processes may trace each other, `sysctl kernel.yama.ptrace_scope=0`"
    remedy = f"allocate with agent.empty, which does not need it; or {allow}"
    yield Check("process_vm_readv", "lacking", f"{note} ({yama})", remedy)


def _note_between_siblings() -> str | None:
    """Connect two child processes, and return the note on their connection, if it has one.

    They are siblings because Yama lets a parent read its child even where it stops other pairs.
    """
    children.preload(__name__)
    with (
        private_control_plane() as control_plane,
        children.Child("the first probe", control_plane.agent, "first", "local") as first,
        children.Child("the second probe", control_plane.agent, "second", "local") as second,
    ):
        first.begin(_note_on, "second")
        second.begin(_note_on, "first")
        notes: list[str | None] = children.gather([first, second])
    return notes[0] or notes[1]


def _note_on(agent: meshrdma.PeerAgent, peer: str) -> str | None:
    return agent.connect_to(peer).wait().note


def _lacking(name: str, message: str, default_remedy: str | None = None) -> Check:
    return Check.from_message(name, "lacking", message, default_remedy)
