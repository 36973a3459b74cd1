"""Runs perftest between rxe0 and rxe1. Its bare verbs are the floor for the rdma transport."""

import math

from ..cases import MIB, TINY_READ, Case
from ..programs import free_port, spawn


def measure(case: Case) -> dict[str, float]:
    if case is TINY_READ:
        # The columns are bytes, iterations, and then these in microseconds: min, max, median, mean,
        # deviation, p99 and p99.9.
        median, p99 = _figures("ib_read_lat", case.size, iterations=5000, columns=[4, 7])
        return {case.name: median * 1e-6, f"{case.name}-p99": p99 * 1e-6}
    # The columns are bytes, iterations, peak MiB/s, mean MiB/s and the message rate.
    (mean,) = _figures("ib_read_bw", case.size, iterations=50, columns=[3])
    return {case.name: case.size / (mean * MIB)}


def _figures(program: str, size: int, *, iterations: int, columns: list[int]) -> list[float]:
    port = free_port()
    command = [program, f"--size={size}", f"--iters={iterations}", f"--port={port}", "--CPU-freq"]
    with spawn(f"{program}-server", [*command, "--ib-dev=rxe1"]) as server:
        server.wait_listening(port)
        with spawn(f"{program}-client", [*command, "--ib-dev=rxe0", "127.0.0.1"]) as client:
            client.wait_success()
        server.wait_success()
    for line in client.output().splitlines():
        if line.split()[:2] == [str(size), str(iterations)]:
            figures = [float(line.split()[column]) for column in columns]
            # Under emulation it can report zero, and still exit with success.
            if not all(0 < figure < math.inf for figure in figures):
                raise client.error("printed an impossible figure")
            return figures
    raise client.error("printed no result")
