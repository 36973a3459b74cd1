"""Measures a control plane under thousands of simulated agents, and how fast a mesh forms."""

import contextlib
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import psutil

import ctrlplane
from ctrlplane._client.membership import Membership
from ctrlplane._schema.models import DIAGNOSTIC_LABEL, Changes
from meshrdma._cli.children import Child
from meshrdma._cli.control_plane import ControlPlaneOptions

from .figure import Figure
from .node import TRANSPORTS, Fleet
from .simulated import SimulatedAgents, simulated_agents, simulated_record

_AGENTS = 5000
_HOLD_SECONDS = 35.0  # This is longer than three leases.
_JOINS = 40
_MESH_SIZE = 32
_MESH_PROCESSES = 4


def measure_crowd() -> Iterator[Figure]:
    with _server() as (url, server), ctrlplane.Client(url) as client:
        client.apply_topology({"links": [{"kind": "ring"}]})
        with Child("the simulated agents", simulated_agents, url) as child:
            child.call(SimulatedAgents.grow, 50)
            few = _cost_of_a_join(child)
            child.call(SimulatedAgents.grow, _AGENTS - 50)
            before = server.cpu_times()
            lookups = _lookups(client)
            busy = (sum(server.cpu_times()[:2]) - sum(before[:2])) / _HOLD_SECONDS
            if len(client.list_agents()) != _AGENTS or (
                faults := child.call(SimulatedAgents.faults)
            ):
                raise AssertionError(
                    f"agents were dropped: {child.call(SimulatedAgents.faults)[:3]}"
                )
            what = f"{_AGENTS:,} agents"
            yield Figure(f"{what}, false expiries in {_HOLD_SECONDS:g} s", len(faults), "agents")
            p99 = statistics.quantiles(lookups, n=100)[-1]
            yield Figure(f"{what}, lookup p99", p99, "s", "p50", statistics.median(lookups))
            yield Figure(f"{what}, server memory", server.memory_info().rss, "B")
            yield Figure(f"{what}, server's share of a core", busy, "core")
            cost = _cost_of_a_join(child)
            yield Figure(f"{what}, a join that 2 hear of", cost, "s", "among 50", few)
            for watchers in (500, 5000):
                select = {"tenth": "0"} if watchers == 500 else {}
                star = {"kind": "star", "select": select, "to": {"role": "guest"}}
                client.apply_topology({"links": [star]})
                each = _cost_of_a_join(child, watchers, 9) / watchers
                yield Figure(f"{what}, a join that {watchers:,} hear of, for each", each, "s")


def measure_convergence() -> Iterator[Figure]:
    wanted = _MESH_SIZE * (_MESH_SIZE - 1) // 2
    for transport in TRANSPORTS:
        with Fleet(transport) as fleet, fleet.control_plane.client() as client:
            for _ in range(_MESH_PROCESSES):
                fleet.enter_context(Child("agents", _agents, fleet.control_plane, transport)).call(
                    len
                )
            times = []
            for _ in range(3):
                start = time.perf_counter()
                client.apply_topology({"links": [{"kind": "full-mesh"}]})
                _await_links(client, wanted)
                times.append(time.perf_counter() - start)
                client.apply_topology({"links": []})
                _await_links(client, 0)
        what = f"{transport}, {_MESH_SIZE} agents report all {wanted} links up"
        yield Figure(what, statistics.median(times), "s", "slowest of 3", max(times))


@contextlib.contextmanager
def _server() -> Iterator[tuple[str, psutil.Process]]:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--port=0", f"--store=sqlite:///{folder}/store.db"]
        command = [sys.executable, "-m", "ctrlplane", "serve", *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                assert process.stdout is not None
                (url,) = re.findall(r"http://\S+", process.stdout.readline())
                yield url, psutil.Process(process.pid)
            finally:
                process.kill()


def _lookups(client: ctrlplane.Client) -> list[float]:
    """Time each lookup from when it was due, so that a stall counts against all that it delays."""
    member, times = Membership(client, timeout=10), []
    member.join(simulated_record("onlooker", {DIAGNOSTIC_LABEL: "lookups"}), Changes())
    start, spacing = time.perf_counter(), 0.01
    for index in range(int(_HOLD_SECONDS / spacing)):
        due = start + index * spacing
        time.sleep(max(due - time.perf_counter(), 0))
        if member.lookup(f"agent-{index * 7 % _AGENTS}") is None:
            raise AssertionError("a live agent was not found")
        times.append(time.perf_counter() - due)
        if index % 100 == 0:
            member.heartbeat()
    member.leave(10)
    return times


def _cost_of_a_join(child: Child, watchers: int = 2, rounds: int = _JOINS) -> float:
    return statistics.median(child.call(SimulatedAgents.time_join, watchers) for _ in range(rounds))


@contextlib.contextmanager
def _agents(control_plane: ControlPlaneOptions, transport: str) -> Iterator[list[object]]:
    with contextlib.ExitStack() as stack:
        count = _MESH_SIZE // _MESH_PROCESSES
        yield [stack.enter_context(control_plane.agent(None, transport)) for _ in range(count)]


def _await_links(client: ctrlplane.Client, count: int) -> None:
    deadline = time.monotonic() + 60
    while not ((status := client.topology_status())["converged"] and status["up"] == count):
        if time.monotonic() > deadline:
            raise AssertionError(f"the mesh did not converge: {status['links'][:3]}")
        time.sleep(0.05)
