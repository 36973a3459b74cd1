"""Many readers that pull a new version at the same moment."""

import contextlib
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from meshrdma import weights
from meshrdma._cli.children import Child, gather
from meshrdma._cli.control_plane import ControlPlaneOptions, private_control_plane

from . import namespaces
from .figure import Figure
from .node import Fleet, Node, node

_TENSORS, _TENSOR_BYTES = 32, 2**21
_BYTES = _TENSORS * _TENSOR_BYTES
_ROUNDS = 5
_READERS = 16
_RATE = "200mbit"  # At this rate, two cores can keep all the links full.
_kept: dict[str, Any] = {}  # in each child


def measure_copies() -> Iterator[Figure]:
    for count in (6, _READERS):
        with Fleet("tcp") as fleet:
            trainer, readers = fleet.node("trainer"), [fleet.node(f"r{n}") for n in range(count)]
            sent = statistics.median(_step(trainer, readers, n)[1] for n in range(_ROUNDS))
        what = f"tcp, sent by the trainer to {count} readers at once"
        yield Figure(what, sent, "B", "one copy", _BYTES)


def measure_limited() -> Iterator[Figure]:
    with Child("switch", _switch) as switch:
        yield from switch.call(_on_limited_links)


def _step(trainer: Child, readers: list[Child], version: int) -> tuple[float, int]:
    """Return the time from the version's appearance to the last pull's end, and the bytes sent."""
    for reader in readers:
        reader.begin(_pull, version)
    published = trainer.call(_publish, version)
    ends, sent = zip(*gather(readers), strict=True)
    return max(ends) - published, sum(sent)


def _state(version: int) -> dict[str, Any]:
    base = np.arange(_TENSOR_BYTES // 8) + (version << 48)
    return {f"layer.{index}": base + (index << 32) for index in range(_TENSORS)}


def _publish(node: Node, version: int) -> float:
    weights.publish(node.agent, "model", _state(version), version=version).wait()
    return time.monotonic()


def _pull(node: Node, version: int) -> tuple[float, int]:
    model = _kept.get("model") or _kept.setdefault("model", _state(1000))
    pulled = weights.pull(node.agent, "model", into=model, version=version, offer=True)
    ended = time.monotonic()
    if any(tensor[-1] >> 32 != (version << 16) + n for n, tensor in enumerate(model.values())):
        raise AssertionError("the wrong weights arrived")
    return ended, pulled.sources.get("trainer", 0)


@contextlib.contextmanager
def _switch() -> Iterator[contextlib.ExitStack]:
    namespaces.enter_new()
    namespaces.ip("link", "add", "switch", "type", "bridge")
    namespaces.ip("address", "add", "192.0.2.1/24", "dev", "switch")
    namespaces.ip("link", "set", "switch", "up")
    with contextlib.ExitStack() as stack:
        yield stack


def _on_limited_links(stack: contextlib.ExitStack) -> list[Figure]:
    control_plane = stack.enter_context(private_control_plane("192.0.2.1"))
    hosts = []
    for index, alias in enumerate(["trainer", *(f"r{n}" for n in range(_READERS))]):
        hosts.append(host := stack.enter_context(Child(alias, _host)))
        host.call(id)  # It answers once it has its own namespace.
        port, peer = f"port{index}", ("peer", "name", "nic", "netns", str(host.pid))
        namespaces.ip("link", "add", port, "type", "veth", *peer)
        namespaces.ip("link", "set", port, "master", "switch", "up")
        _limit(port)
        host.call(_join, control_plane, alias, index)
    trainer, *readers = hosts
    alone = statistics.median(_step(trainer, readers[:1], n)[0] for n in range(3))
    together = statistics.median(_step(trainer, readers, n)[0] for n in range(3, 6))
    with tempfile.TemporaryDirectory() as folder:
        for rank, host in enumerate(hosts):
            host.begin(_broadcast, rank, folder)
        gloo = max(gather(hosts))
    what = f"tcp at {_RATE}/s a link, {_READERS} readers at once"
    return [
        Figure(what, together, "s", "one reader", alone),
        Figure(what, together, "s", "gloo broadcast", gloo),
    ]


def _limit(device: str) -> None:
    shape = ["tbf", "rate", _RATE, "burst", "256kb", "latency", "20ms"]
    subprocess.run(
        [namespaces.program("tc"), "qdisc", "add", "dev", device, "root", *shape], check=True
    )


@contextlib.contextmanager
def _host() -> Iterator[Node]:
    namespaces.enter_new()
    with contextlib.ExitStack() as _kept["stack"]:
        yield Node.__new__(Node)  # It gets its agent once it has a cable.


def _join(host: Node, control_plane: ControlPlaneOptions, alias: str, index: int) -> None:
    namespaces.ip("address", "add", f"192.0.2.{index + 2}/24", "dev", "nic")
    namespaces.ip("link", "set", "nic", "up")
    _limit("nic")
    os.environ["MESHRDMA_ENCRYPT"] = "0"  # The baseline, gloo, does not encrypt.
    host.agent = _kept["stack"].enter_context(node(control_plane, alias, "tcp")).agent


def _broadcast(host: Node, rank: int, folder: str) -> float:
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "nic"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=_READERS + 1)
    tensors = [torch.from_numpy(tensor) for tensor in _state(rank).values()]
    dist.barrier()
    started = time.monotonic()
    for work in [dist.broadcast(tensor, 0, async_op=True) for tensor in tensors]:
        work.wait()
    seconds = time.monotonic() - started
    dist.barrier()
    dist.destroy_process_group()
    return seconds
