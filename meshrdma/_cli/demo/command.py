"""`meshrdma demo` starts a full mesh of processes that exchange tensors."""

import contextlib
import importlib.util
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ctrlplane._terminal import print_table
from meshrdma._cli import children
from meshrdma._cli.control_plane import private_control_plane
from meshrdma._cli.demo import member
from meshrdma._cli.demo.member import TENSOR_BYTES, Member
from meshrdma._cli.units import duration_text, rate_text, size_text


@dataclass(frozen=True)
class Report:
    agents: int
    tensors: str  # "torch" or "numpy"
    tensor_bytes: int
    links: dict[str, int]  # by transport
    seconds: dict[str, float]  # by step
    verified_bytes: int


def run(count: int, transport: str | None, *, force_numpy: bool) -> Report:
    library = "numpy" if force_numpy or not importlib.util.find_spec("torch") else "torch"
    children.preload(member.__name__, library)
    seconds: dict[str, float] = {}
    started = time.perf_counter()

    with private_control_plane() as control_plane, contextlib.ExitStack() as running:
        members = []
        for rank in range(count):
            arguments = control_plane, transport, rank, count, library
            child = children.Child(member.alias_of(rank), member.member, *arguments)
            members.append(running.enter_context(child))

        def step(name: str, method: Callable[[Member], object]) -> list[Any]:
            nonlocal started
            results = children.call_all(members, method)
            seconds[name] = time.perf_counter() - started
            started = time.perf_counter()
            return results

        step("start", Member.ready)
        ends = Counter(name for names in step("connect", Member.connect) for name in names)
        step("read", Member.read)
        step("write", Member.write)
        verified = sum(step("verify", Member.verify))

    links = {name: number // 2 for name, number in ends.items()}
    return Report(count, library, TENSOR_BYTES, links, seconds, verified)


def show(report: Report) -> None:
    transfers = report.agents * (report.agents - 1)
    tensor = f"{report.tensors} tensors of {size_text(report.tensor_bytes)}"

    def moved(step: str) -> str:
        rate = transfers * report.tensor_bytes / report.seconds[step]
        return f"{transfers} {tensor}, {rate_text(rate)} with look-ups and first touches"

    links = ", ".join(f"{number} over {name}" for name, number in report.links.items())
    what = {
        "start": f"a control plane and {report.agents} agents, each in its own process",
        "connect": f"a full mesh of links: {links}",
        "read": moved("read"),
        "write": moved("write"),
        "verify": "every tensor against its owner's",
    }
    rows = [(step, duration_text(took), what[step]) for step, took in report.seconds.items()]
    print_table(("STEP", "TIME", "WHAT"), rows)
    print(f"Verified every byte: {size_text(report.verified_bytes)}.")
