"""Batches over tcp between two network namespaces, which must stay pipelined despite delay."""

import contextlib
import os
import socket
from collections.abc import Iterator

from benchmarks.compare.cases import TINY_READ, TRANSFERS
from meshrdma._cli.children import Child, gather
from meshrdma._cli.control_plane import ControlPlaneOptions, private_control_plane
from meshrdma._cli.units import size_text

from . import namespaces, plain_tcp
from .figure import Figure
from .namespaces import ADDRESSES, FAR, NEAR
from .node import node

_DELAY = 0.001
_BATCHES = (TRANSFERS["blocks-16KiB"], TRANSFERS["blocks-256B"])


def measure() -> Iterator[Figure]:
    with Child(NEAR, _isolated) as near:
        yield from near.call(_near_end)


@contextlib.contextmanager
def _isolated() -> Iterator[contextlib.ExitStack]:
    namespaces.enter_new()
    os.environ["MESHRDMA_ENCRYPT"] = "0"  # The baseline is an unencrypted stream.
    with contextlib.ExitStack() as stack:
        yield stack


def _near_end(stack: contextlib.ExitStack) -> list[Figure]:
    far = stack.enter_context(Child(FAR, _isolated))
    far.call(id)  # It answers once it has its own namespace.
    with namespaces.cable(_DELAY):
        namespaces.ip("link", "set", FAR, "netns", str(far.pid))
        namespaces.bring_up(NEAR)
        with private_control_plane(ADDRESSES[NEAR]) as control_plane:
            far.call(_far_end, control_plane)
            figures = _across(far, control_plane)
            # Its agent must leave while the cable is still there.
            far.call(contextlib.ExitStack.close)
    return figures


def _across(far: Child, control_plane: ControlPlaneOptions) -> list[Figure]:
    with socket.create_server((ADDRESSES[NEAR], 0)) as listener:
        far.begin(_answer_plainly, listener.getsockname())
        round_trip, stream_rate = plain_tcp.measure(listener)
        gather([far])

    path = f"tcp, {_DELAY * 1e3:g} ms each way"
    figures = [Figure(f"{path}, plain stream through the relay", stream_rate, "B/s")]
    with node(control_plane, NEAR, "tcp") as reader:
        seconds = reader.median(FAR, TINY_READ, 0.3)
        figures.append(Figure(f"{path}, 8 B read", seconds, "s", "one round trip", round_trip))
        for case in _BATCHES:
            what = f"{path}, {case.pieces} x {size_text(case.size)}"
            seconds = reader.median(FAR, case, 1.0)
            figures.append(Figure(what, seconds, "s", "one round trip", round_trip))
            if (size := case.pieces * case.size) / stream_rate > round_trip:
                figures.append(Figure(what, size / seconds, "B/s", "plain stream", stream_rate))
    return figures


def _far_end(stack: contextlib.ExitStack, control_plane: ControlPlaneOptions) -> None:
    namespaces.bring_up(FAR)
    target = stack.enter_context(node(control_plane, FAR, "tcp"))
    target.register(TINY_READ, *_BATCHES)


def _answer_plainly(stack: contextlib.ExitStack, address: tuple[str, int]) -> None:
    plain_tcp.answer(address)
