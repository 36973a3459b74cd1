"""Finds how near each NIC is to each GPU on PCIe, and the rails that join two GPUs' nearest NICs.

It reads sysfs only, so it never starts CUDA.
"""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from meshrdma._transports.rdma.rails import Rail, next_round

# For each GPU's PCI address, the closeness of each NIC. A greater number is nearer.
Layout = Mapping[str, Mapping[str, int]]

SYSFS = Path("/sys")


@functools.cache
def read_layout(sysfs: Path, nics: tuple[str, ...]) -> Layout:
    gpus = {it.name: _place(it) for it in (sysfs / "bus/pci/drivers/nvidia").glob("*:*")}
    places = {nic: _place(sysfs / "class/infiniband" / nic / "device") for nic in gpus and nics}
    return {
        gpu: {nic: _closeness(here, there) for nic, there in places.items()}
        for gpu, here in gpus.items()
    }


def nearest_nics(layout: Layout, gpus: Iterable[str], nics: Sequence[str]) -> list[list[str]]:
    """Return the NICs that tie for nearest to each of the GPUs, unless all do. No group repeats."""
    groups = []
    for closeness in filter(None, map(layout.get, sorted(gpus))):
        best = max((closeness[nic] for nic in nics), default=0)
        group = [nic for nic in nics if closeness[nic] == best]
        if len(group) < len(nics) and group not in groups:
            groups.append(group)
    return groups


def cross_rails(
    untried: list[Rail],
    proven: list[Rail],
    diallers: list[list[str]],
    acceptors: list[list[str]],
    most: int,
) -> list[Rail]:
    """Return further rails, which join each of the dialler's groups to each of the acceptor's.

    An end without groups has no preference, so any NIC of a proven rail will do there.
    """
    rails = list(proven)
    for ours in diallers or [[one.name for one, _ in proven]]:
        for theirs in acceptors or [[other.name for _, other in proven]]:
            possible, joining = (
                [rail for rail in each if rail[0].name in ours and rail[1].name in theirs]
                for each in (untried, rails)
            )
            if not joining:
                rails += next_round(possible, [], most - len(rails))
    return rails[len(proven) :]


def closeness_by_rail(layout: Layout, nics: Sequence[str]) -> list[tuple[str, bytes]]:
    """Return each GPU's address with the closeness of `nics`, which has this end's of each rail."""
    return [(gpu, bytes(closeness[nic] for nic in nics)) for gpu, closeness in layout.items()]


def rails_near(groups: list[list[str]], nics: Sequence[str]) -> int:
    """Return a bit for each of `nics` that is in a group."""
    return sum(1 << rail for rail, nic in enumerate(nics) if any(nic in it for it in groups))


def _place(link: Path) -> tuple[set[str], int]:
    """Return a PCI device's root complex and the bridges above it, and its NUMA node or -1."""
    folder = Path(os.path.realpath(link))
    node = folder / "numa_node"
    ancestors = {part for part in folder.parent.parts if ":" in part}
    return ancestors, int(node.read_text()) if node.is_file() else -1


def _closeness(one: tuple[set[str], int], other: tuple[set[str], int]) -> int:
    """Count the shared ancestors. A shared NUMA node counts as one more, above the root complex."""
    shared = len(one[0] & other[0])
    return 1 + shared if shared else int(one[1] == other[1] >= 0)
