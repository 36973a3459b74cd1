"""The rounds that run on the machine itself: all but those over rdma."""

import json
import os
import subprocess
import tempfile
from collections.abc import Collection

from benchmarks import floors

from . import driver, hosts, lineup, star
from .cases import (
    AFTER_COMPUTING,
    BETWEEN_NAMESPACES,
    COMPUTING_SECONDS,
    IDLE,
    LONG_READ,
    MESH,
    MIB_READ,
    ON_SAME_HOST,
    STAR,
    STAR_LEAVES,
    TINY_READ,
    VLLM,
    Case,
)
from .paths import ROOT, WITH_VLLM
from .results import Results, announce


def run(results: Results, contenders: Collection[str], cases: Collection[str], rounds: int) -> None:
    """Everyone takes a turn in each round, so that a slow minute does not land on one of them."""
    for number in range(1, rounds + 1):
        for entry in lineup.PAIRS:
            chosen = [case for case in entry.cases if case.name in cases]
            idle = IDLE in cases and TINY_READ in entry.cases
            if entry.contender in contenders and (chosen or idle):
                announce(number, f"{entry.contender} ({entry.setting})")
                _run_pair(results, entry, chosen, idle=idle)
        for floor in (lineup.TCP_FLOOR, lineup.READV_FLOOR, lineup.MEMCPY_FLOOR):
            if floor in contenders:
                announce(number, floor)
                for case in (*ON_SAME_HOST, AFTER_COMPUTING):
                    if case.name in cases:
                        results.add(floor, _measure_floor(floor, case))
        _run_between_namespaces(results, contenders, cases, number)
        for entry in lineup.MESHES:
            if entry.contender in contenders and MESH in cases:
                announce(number, entry.contender)
                results.add(entry.contender, driver.measure_mesh(entry))
        if lineup.STAR in contenders and STAR in cases:
            announce(number, lineup.STAR)
            for leaves in STAR_LEAVES:
                results.add(lineup.STAR, star.measure(leaves))
        for entry in lineup.CONNECTORS:
            if entry.contender in contenders and VLLM in cases:
                announce(number, f"{entry.contender} ({entry.setting})")
                results.add(entry.contender, _measure_connector(entry), entry.setting)


def _run_between_namespaces(
    results: Results, contenders: Collection[str], cases: Collection[str], number: int
) -> None:
    chosen = [case for case in BETWEEN_NAMESPACES if case.name in cases]
    if not chosen or set(lineup.ON_VETH).isdisjoint(contenders):
        return
    streamed = [case for case in chosen if case in (MIB_READ, LONG_READ)]
    with hosts.two_namespaces() as ends:
        namespaces = ends.initiator.namespace, ends.target.namespace
        # The floors run just before the encrypted link, since the host's speed drifts.
        for (floor, setting), buffers in lineup.TLS_FLOORS.items():
            if floor in contenders and streamed:
                announce(number, f"{floor} ({setting})")
                for case in streamed:
                    timing = floors.tls_stream(
                        case.size, *namespaces, ends.target.address, **buffers
                    )
                    results.add(floor, {case.name: timing.p50}, setting)
        for entry in lineup.VETH_PAIRS:
            if entry.contender in contenders:
                announce(number, f"{entry.contender} ({entry.setting})")
                with driver.connected_pair(entry, chosen, ends) as pair:
                    for case in chosen:
                        results.add(entry.contender, pair.measure(case), entry.setting)


def _measure_connector(entry: lineup.Entry) -> dict[str, float]:
    with tempfile.NamedTemporaryFile("r") as output:
        module = f"{__package__}.vllm_servers"
        command = [WITH_VLLM, "python", "-m", module, entry.options["connector"], output.name]
        environment = {**os.environ, **entry.env}
        subprocess.run(command, cwd=ROOT, env=environment, stdout=2, check=True, timeout=900)
        figures: dict[str, float] = json.load(output)
        return figures


def _run_pair(results: Results, entry: lineup.Entry, cases: list[Case], *, idle: bool) -> None:
    # The pair is started afresh for each turn: NIXL spins even when idle, and would slow the others
    # down.
    with driver.connected_pair(entry, cases or [TINY_READ]) as pair:
        for case in cases:
            results.add(entry.contender, pair.measure(case), entry.setting)
        if idle:
            if not cases:
                pair.measure(TINY_READ)  # some peers connect only on first use
            results.add(entry.contender, {IDLE: pair.idle_cpu()}, entry.setting)


def _measure_floor(floor: str, case: Case) -> dict[str, float]:
    """Return no figures where the floor does not apply. Reads stand for both directions."""
    if case.direction == "write":
        return {}
    if case is AFTER_COMPUTING:
        if floor != lineup.TCP_FLOOR:
            return {}
        timing = floors.tcp_round_trip(computing=COMPUTING_SECONDS)
    elif floor == lineup.TCP_FLOOR:
        if case.pieces > 1 or not case.huge_pages:
            return {}
        timing = floors.tcp_round_trip() if case is TINY_READ else floors.tcp_stream(case.size)
    elif floor == lineup.MEMCPY_FLOOR and case is TINY_READ:
        return {}  # It would only measure the clock.
    else:
        copy = floors.memcpy if floor == lineup.MEMCPY_FLOOR else floors.process_vm_readv
        timing = copy(case.size, pieces=case.pieces, huge_pages=case.huge_pages)
    if case is TINY_READ:
        return {case.name: timing.p50, f"{case.name}-p99": timing.p99}
    return {case.name: timing.p50}
