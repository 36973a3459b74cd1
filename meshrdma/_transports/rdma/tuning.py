"""Chooses the settings of queue pairs, and how many of them a rail gets."""

from pathlib import Path

from ctrlplane._schema.limits import MAX_QP_NUM
from ctrlplane._schema.models import Port
from meshrdma._base.settings import environment_integer

_CLASSES = Path("/sys/class")
_ATTEMPTS = 7  # queue_pair.c allows the first and six more.
_TICK = 4.096e-6  # An attempt lasts this many seconds, times 2 to the power of the ack timeout.
_ACK_TIMEOUTS = range(16, 21)  # All attempts together take from 2 s to 30 s, which is NCCL's.


def default_ack_timeout(agent_timeout: float) -> int:
    """Outlast as much congestion as possible, and still give up before the agent's timeout.

    The NIC's error names the rail, which that of the agent's timeout cannot.
    """
    fitting = (n for n in _ACK_TIMEOUTS if _ATTEMPTS * _TICK * 2**n <= agent_timeout * 2 / 3)
    return max(fitting, default=_ACK_TIMEOUTS[0])


def path_settings(agent_timeout: float) -> tuple[int, int, int, int]:
    """Return the `tuning` of a QueuePair."""
    return (
        environment_integer("MESHRDMA_SERVICE_LEVEL", 0, 15) or 0,
        environment_integer("MESHRDMA_TRAFFIC_CLASS", 0, 255) or 0,
        environment_integer("MESHRDMA_PKEY_INDEX", 0, 255) or 0,
        environment_integer("MESHRDMA_ACK_TIMEOUT", 1, 31) or default_ack_timeout(agent_timeout),
    )


def chosen_width() -> int | None:
    """Return the number of queue pairs for each rail, if the environment sets it."""
    return environment_integer("MESHRDMA_QP_NUM", 1, MAX_QP_NUM)


def width_to_fill(device: str, port: Port, classes: Path = _CLASSES) -> int:
    """Return how many queue pairs it takes to fill a port.

    A NIC allows each only a few reads in flight, and a bond sends all of one's packets through the
    same member.
    """
    rate = classes / "infiniband" / device / "ports" / str(port.port) / "rate"
    try:
        gigabits = float(rate.read_text().split()[0])
    except OSError:  # The kernel refuses this read for a port whose width it does not know.
        gigabits = 0
    members = _bond_members(classes / "net" / port.netdev) if port.netdev else 0
    if members or "bond" in device:  # In a pod, only the device's name shows the bond.
        return max(4, 2 * members)
    return 4 if gigabits >= 400 else 2 if gigabits >= 100 else 1


def _bond_members(interface: Path) -> int:
    """Count the members of the bond that an interface is or lies on, as a VLAN does."""
    if (members := interface / "bonding" / "slaves").is_file():
        return len(members.read_text().split())
    return max(map(_bond_members, interface.glob("lower_*")), default=0)
