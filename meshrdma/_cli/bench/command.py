"""`meshrdma bench` measures latency and bandwidth for each size."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from ctrlplane._schema.spelling import did_you_mean
from ctrlplane._terminal import print_table, printable
from meshrdma._cli.bench import cases
from meshrdma._cli.bench.cases import Initiator
from meshrdma._cli.control_plane import ControlPlaneOptions
from meshrdma._cli.errors import CommandFailed
from meshrdma._cli.links import encryption_text
from meshrdma._cli.serving import serve_until_stopped
from meshrdma._cli.units import duration_text, rate_text, size_text

_SECONDS_PER_CASE = 0.3
_MIN_SAMPLES = 5


@dataclass(frozen=True)
class Row:
    bytes: int
    read_p50_seconds: float
    read_p99_seconds: float
    read_bytes_per_second: float
    write_bytes_per_second: float


@dataclass(frozen=True)
class Report:
    peer: str
    transport: str | None
    encryption: str | None
    passed_over: dict[str, str]
    note: str | None
    sizes: list[Row]


def between_processes(transport: str | None, sizes: list[int]) -> Report:
    with cases.local_pair(transport, max(sizes)) as initiator:
        return _measure(initiator, sizes)


def against_peer(
    control_plane: ControlPlaneOptions, peer: str, transport: str | None, sizes: list[int]
) -> Report:
    with control_plane.client() as client:
        if client.get_resource(peer) is None:
            hint = did_you_mean(peer, set(client.list_agents()), scan_all=True)
            raise CommandFailed(
                f"there is no agent {peer!r} in scope {client.scope!r} at {client.url}"
                + (hint or "; start `meshrdma bench --serve` on the other host")
            )
    with control_plane.agent(transport=transport) as agent:
        return _measure(Initiator(agent, peer, max(sizes)), sizes)


def serve(
    control_plane: ControlPlaneOptions, alias: str | None, transport: str | None, sizes: list[int]
) -> None:
    """Be the target until SIGINT, SIGTERM, `ctrlplane stop` or `drain`."""
    with cases.target(control_plane, alias, transport, max(sizes)) as agent:
        serve_until_stopped(agent, f"On the other host: meshrdma bench --peer {agent.alias}")


def show(report: Report) -> None:
    route = f"{report.peer!r}, over {report.transport}; {encryption_text(report.encryption)}"
    print(printable(f"One blocking call at a time to {route}."))
    for name, reason in report.passed_over.items():
        print(printable(f"Not {name}: {reason}"))
    if report.note:
        print(printable(f"Note: {report.note}"))
    rows = [
        (
            size_text(row.bytes),
            *map(duration_text, (row.read_p50_seconds, row.read_p99_seconds)),
            *map(rate_text, (row.read_bytes_per_second, row.write_bytes_per_second)),
        )
        for row in report.sizes
    ]
    print_table(("SIZE", "READ P50", "READ P99", "READ", "WRITE"), rows)
    print("Verified the bytes of every case.")


def sorted_durations(call: Callable[[], object], seconds: float) -> list[float]:
    """Repeat `call` for about `seconds`, and return the duration of each call."""
    clock = time.perf_counter
    samples: list[float] = []
    end = clock()
    deadline = end + seconds
    while end < deadline or len(samples) < _MIN_SAMPLES:
        start = clock()
        call()
        end = clock()
        samples.append(end - start)
    return sorted(samples)


def percentile(durations: list[float], percent: int) -> float:
    return durations[len(durations) * percent // 100]


def _measure(initiator: Initiator, sizes: list[int]) -> Report:
    def durations(direction: cases.Direction, size: int) -> list[float]:
        with initiator.case(direction, size) as call:
            call()  # The first call may register memory with a NIC.
            return sorted_durations(call, _SECONDS_PER_CASE)

    rows = []
    for size in sizes:
        reads, writes = durations("read", size), durations("write", size)
        p50, p99 = percentile(reads, 50), percentile(reads, 99)
        rows.append(Row(size, p50, p99, size / p50, size / percentile(writes, 50)))
    link = initiator.connection
    return Report(
        link.peer_alias, link.transport, link.encryption, link.passed_over, link.note, rows
    )
