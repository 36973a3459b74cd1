"""Transfers need no attention from Python at either end."""

import ctypes
import os
import time

import pytest

from tests.conformance.pair import KIB, MIB
from tests.support.waiting import DEADLINE, IN_LAB


@pytest.mark.parametrize("size", [8, 2 * MIB])
def test_a_transfer_progresses_with_nobody_waiting(pair, op, size):
    regions = pair.regions(size)
    regions.submit(op, [(0, 0, size)])  # Even the Transfer is dropped.
    regions.await_whole_copy(op)
    regions.verify()


@pytest.mark.parametrize("size", [8, 300 * KIB])
def test_a_transfer_progresses_unattended_right_after_blocking_calls(pair, op, size):
    busy, regions = pair.regions(size), pair.regions(size)
    for _ in range(3):
        regions.refill_here()
        for _ in range(30 if size == 8 else 3):
            busy.move(op, [(0, 0, size)])
        regions.submit(op, [(0, 0, size)])
        regions.await_whole_copy(op)
    regions.verify()


def test_a_burst_progresses_unattended_after_bursts_that_were_waited_for(pair, op):
    busy, regions = pair.regions(40), pair.regions(40)
    for _ in range(20):
        for transfer in [busy.submit(op, [(at, at, 8)]) for at in range(0, 40, 8)]:
            transfer.wait(DEADLINE)
    kept = [regions.submit(op, [(at, at, 8)]) for at in range(0, 40, 8)]
    regions.await_whole_copy(op)
    assert [transfer.exception(DEADLINE) for transfer in kept] == [None] * 5
    regions.verify()


def test_a_target_that_holds_its_gil_beyond_the_timeout_still_serves(mesh, tmp_path):
    timeout = 6 if IN_LAB else 1.5
    regions = mesh.pair(timeout=timeout).regions(200 * KIB)
    target, fifo = regions.pair.target, bytes(tmp_path / "fifo")
    os.mkfifo(fifo)
    # PyDLL keeps the GIL during a call, and opening a FIFO blocks until its other end is opened.
    target.begin(lambda it: ctypes.PyDLL(None).open(fifo, os.O_RDONLY))
    until = time.monotonic() + timeout + 0.6
    while time.monotonic() < until:
        regions.refill_here()
        regions.move("write", [(0, 1, 100 * KIB)])
        regions.move("read", [(100 * KIB + 9 * i, 11 * i, 8) for i in range(100)])
        regions.verify_here()
    os.close(os.open(fifo, os.O_WRONLY | os.O_NONBLOCK))  # This fails unless the target is waiting.
    assert target.finish() >= 0
    regions.verify()
