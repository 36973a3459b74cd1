"""Chooses the settings of queue pairs, from the environment and from the agent's timeout."""

from meshrdma._base.settings import environment_integer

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
