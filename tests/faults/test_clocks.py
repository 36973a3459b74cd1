"""Deadlines hold between agents whose clocks disagree."""

import os
import time

import numpy as np
import pytest

from meshrdma import TransferTimeout
from tests.faults import isolation
from tests.faults.pair import only_tcp
from tests.support.waiting import DEADLINE


@only_tcp
@pytest.mark.parametrize("shifted", ["initiator", "target"])
def test_a_deadline_holds_whichever_clock_is_ahead(mesh, shifted):
    isolation.require_namespaces()
    ends = {
        alias: mesh.target(
            alias, prepare=(lambda it: isolation.shift_clock(10**6)) if alias == shifted else None
        )
        for alias in ("initiator", "target")
    }
    initiator, target = ends.values()
    assert ends[shifted].run(lambda it: time.monotonic()) > time.monotonic() + 10**5
    target.register("data", 8)

    def write(it, value, timeout):
        first = it.agent.notify("target", bytes([value]), timeout=timeout)
        second = it.agent.remote("target", "data").write(np.full(8, value, "u1"), timeout=timeout)
        return [type(transfer.exception()) for transfer in (first, second)]

    assert initiator.run(write, 1, DEADLINE) == [type(None)] * 2
    target.pid = target.run(lambda it: os.getpid())
    target.freeze()
    assert initiator.run(write, 2, 0.05) == [TransferTimeout] * 2
    target.thaw()
    assert initiator.run(lambda it: it.agent.remote("target", "data").read().wait()[0]) == 1
    initiator.run(lambda it: it.agent.notify("target", b"last").wait())
    arrived = target.run(lambda it: [each.payload for each in it.agent.poll_notifications()])
    assert arrived == [b"\1", b"last"]
