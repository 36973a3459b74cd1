"""Holds a connection to its `min_bw`, by the rated speed of this agent's NICs."""

import re
import warnings
from pathlib import Path

import meshrdma

DEVICES = Path("/sys/class")

_BITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_RATE = re.compile(r"(\d+(?:\.\d+)?) *([kmgt]?)(bps|bit/s|b/s|b/sec)\b", re.IGNORECASE)


def parse(min_bw: object) -> float:
    """Return the bits per second of a text such as "100Gbps" or "12.5GB/s"."""
    if not isinstance(min_bw, str) or not (found := _RATE.fullmatch(min_bw.strip())):
        raise ValueError(f'min_bw must be a text such as "100Gbps" or "12.5GB/s", not {min_bw!r}')
    return float(found[1]) * _BITS[found[2].lower()] * (8 if found[3].startswith("B/") else 1)


def check(connection: meshrdma.Connection, min_bw: str, ib_port: int) -> None:
    """Raise if the NICs that carry the link are rated below `min_bw` in all."""
    nics = sorted({ours for ours, _ in connection.rails} - {"lo"})
    if connection.transport == "local" or not nics:
        return  # No NIC limits a link within one host.
    rates = [_rated_speed(nic, connection.transport == "rdma", ib_port) for nic in nics]
    if None in rates:
        warnings.warn(
            f"min_bw={min_bw!r} cannot be checked: {nics[rates.index(None)]} reports no speed",
            stacklevel=3,
        )
    elif (total := sum(filter(None, rates))) < parse(min_bw):
        raise meshrdma.TransportUnavailable(
            f"the link to {connection.peer_alias!r} runs over {connection.transport} on "
            f"{', '.join(nics)} at {total / 1e9:g} Gbps, which is below min_bw={min_bw!r}; "
            "name a faster NIC with local_device=, or lower min_bw"
        )


def _rated_speed(nic: str, is_rdma: bool, ib_port: int) -> float | None:
    try:
        if not is_rdma:
            megabits = int((DEVICES / "net" / nic / "speed").read_text())
            return megabits * 1e6 if megabits > 0 else None
        ports = DEVICES / "infiniband" / nic / "ports"
        # Port 1 stands for the first active port.
        for port in sorted(ports.iterdir()) if ib_port == 1 else [ports / str(ib_port)]:
            is_active = "ACTIVE" in (port / "state").read_text()
            if is_active and (found := _RATE.match((port / "rate").read_text())):
                return parse(found[0])
    except OSError:
        return None  # A virtual NIC has no speed, and reading it fails.
    return None
