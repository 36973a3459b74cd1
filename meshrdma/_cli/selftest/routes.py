"""Decides which links to test, and which kinds of memory on each."""

from dataclasses import dataclass

from meshrdma._cli.selftest.buffers import HOST, MAPPED
from meshrdma._cli.selftest.inventory import Inventory

Memories = tuple[str, str]  # the initiator's, then the target's
Rail = tuple[str, str]


@dataclass(frozen=True)
class Route:
    """One link to test."""

    name: str
    transport: str
    memories: list[Memories]
    rail: Rail | None = None
    encrypt: bool | None = None
    is_in_one_process: bool = False
    is_optional: bool = False  # Nothing says that it should link, so it is no failure if not.


def for_transports(here: Inventory, there: Inventory) -> list[Route]:
    """Return a route for each transport. For one host, both arguments are the same object."""
    is_alone = here is there
    first = [(HOST, HOST), *_gpu_pairs(here, there, 0)[:1]]
    mixed = [(gpu, HOST) for gpu in here.gpus[:1]] + [(HOST, gpu) for gpu in there.gpus[:1]]
    gpus = _gpu_pairs(here, there, 0) + _gpu_pairs(here, there, 1)
    every = list(dict.fromkeys(first + mixed + gpus))
    routes = []
    if is_alone or here.boot_id == there.boot_id:
        routes.append(Route("local", "local", [*every, (MAPPED, MAPPED)], is_optional=not is_alone))
    if is_alone and gpus:
        within = list(dict.fromkeys([gpus[0], gpus[-1]]))  # on one GPU, and between two
        routes.append(Route("local, one process", "local", within, is_in_one_process=True))
    routes.append(Route("tcp", "tcp", first + mixed))
    if is_alone and here.can_encrypt:
        routes.append(Route("tcp, encrypted", "tcp", first, encrypt=True))
    if here.nics and there.nics:
        routes.append(Route("rdma", "rdma", every))
    return routes


def for_rails(here: Inventory, there: Inventory, in_use: list[Rail]) -> list[Route]:
    """Return a route for each rail that a link has used, and for each NIC that it has left out."""
    ours = [nic for nic in here.nics if nic.name not in {rail[0] for rail in in_use}]
    theirs = [nic for nic in there.nics if nic.name not in {rail[1] for rail in in_use}]
    is_optional = dict.fromkeys(in_use, False)
    for nic in ours[: len(theirs)]:
        other = max(theirs, key=lambda it: (it.name == nic.name, nic.shares_a_network_with(it)))
        theirs.remove(other)
        is_optional[nic.name, other.name] = not (nic == other or nic.shares_a_network_with(other))
    if here is there:
        # A NIC that talks to itself uses no cable, so each is paired with another one too.
        unpaired = list(here.nics)
        while len(unpaired) > 1:
            nic = unpaired.pop(0)
            other = max(unpaired, key=nic.shares_a_network_with)
            unpaired.remove(other)
            is_optional.setdefault((nic.name, other.name), not nic.shares_a_network_with(other))
    gpus, order = _gpu_pairs(here, there, 0), [nic.name for nic in here.nics]
    routes = []
    for rail, optional in is_optional.items():
        # NICs and GPUs are usually numbered in the same order along the PCIe switches.
        index = order.index(rail[0]) * len(gpus) // len(order) if rail[0] in order else 0
        memories = [(HOST, HOST), *gpus[index : index + 1]]
        routes.append(Route(name_of(rail), "rdma", memories, rail, is_optional=optional))
    return routes


def name_of(rail: Rail) -> str:
    return f"rdma {rail[0]} to {rail[1]}"


def nominal_rate(here: Inventory, there: Inventory, rails: list[Rail]) -> float | None:
    """Return the bytes per second of the rails together, if every NIC states its speed."""
    speeds = [
        min(here.bits_per_second.get(ours, 0), there.bits_per_second.get(theirs, 0))
        for ours, theirs in rails
    ]
    return sum(speeds) / 8 if speeds and all(speeds) else None


def _gpu_pairs(here: Inventory, there: Inventory, shift: int) -> list[Memories]:
    """Pair every GPU of each end with the one `shift` places further on at the other end."""
    ours, theirs = here.gpus, there.gpus
    count = max(len(ours), len(theirs)) if ours and theirs else 0
    return [(ours[i % len(ours)], theirs[(i + shift) % len(theirs)]) for i in range(count)]
