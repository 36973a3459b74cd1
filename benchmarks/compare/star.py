"""The CPU time that a declared star takes to start, link up and read once over each link."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping

import numpy as np

import ctrlplane
import meshrdma
from meshrdma._cli.children import Child, call_all, gather

from . import services

_LEAVES_PER_PROCESS = 10
_BYTES = 8
_RULE = {"kind": "star", "select": {"role": "leaf"}, "to": {"role": "hub"}}


class Agents:
    """The agents of one process."""

    def __init__(self, url: str, stack: contextlib.ExitStack) -> None:
        self._url, self._stack = url, stack

    def cpu_seconds(self) -> float:
        return time.process_time()

    def start_hub(self) -> None:
        self._hub = self._start("hub", "hub")

    def start_leaves(self, sources: Mapping[str, bytes]) -> None:
        for alias, source in sources.items():
            self._start(alias, "leaf").register_tensor("source", np.array(bytearray(source)))

    def read_leaves(self, aliases: list[str]) -> dict[str, bytes]:
        hub, received = self._hub, np.zeros((len(aliases), _BYTES), np.uint8)
        local = hub.register_tensor("received", received)
        for index, alias in enumerate(aliases):
            remote = hub.get_handle("source", alias)  # This waits for the link.
            hub.read(alias, [(local, remote, 0, index * _BYTES, _BYTES)]).wait()
        return dict(zip(aliases, map(bytes, received), strict=True))

    def _start(self, alias: str, role: str) -> meshrdma.PeerAgent:
        agent = meshrdma.start_peer_agent(self._url, alias, labels={"role": role})
        return self._stack.enter_context(agent)


def measure(leaves: int) -> dict[str, float]:
    sources = {f"leaf-{number}": os.urandom(_BYTES) for number in range(leaves)}
    aliases, count = list(sources), leaves // _LEAVES_PER_PROCESS
    site = services.Site("star")
    with services.ctrlplane_program(site) as (url, server), contextlib.ExitStack() as stack:
        children = [stack.enter_context(Child("agents", _agents, url)) for _ in range(1 + count)]
        hub, *others = children
        with ctrlplane.Client(url) as client:
            client.apply_topology({"links": [_RULE]})

        def cpu_seconds() -> dict[str, float]:
            in_hub, *in_leaves = call_all(children, Agents.cpu_seconds)
            return {"hub": in_hub, "leaves": sum(in_leaves), "ctrlplane": server.cpu_seconds()}

        before = cpu_seconds()
        hub.call(Agents.start_hub)
        for index, child in enumerate(others):
            child.begin(Agents.start_leaves, {it: sources[it] for it in aliases[index::count]})
        gather(others)
        received = hub.call(Agents.read_leaves, aliases)
        after = cpu_seconds()
    if received != sources:
        raise AssertionError("star: the hub does not hold its leaves' bytes")
    parts = {f"star-{leaves}-{part}": after[part] - before[part] for part in before}
    return {f"star-{leaves}": sum(parts.values()), **parts}


@contextlib.contextmanager
def _agents(url: str) -> Iterator[Agents]:
    # A read in another scope first loads whatever is imported on first use.
    with (
        meshrdma.start_peer_agent(url, scope="warm-up") as reader,
        meshrdma.start_peer_agent(url, scope="warm-up") as owner,
    ):
        owner.register_tensor("source", np.zeros(_BYTES, np.uint8))
        reader.connect_to(owner.alias).wait()
        reader.remote(owner.alias, "source").read(np.zeros(_BYTES, np.uint8)).wait()
    with contextlib.ExitStack() as stack:
        yield Agents(url, stack)
