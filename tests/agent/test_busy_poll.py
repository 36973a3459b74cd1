"""MESHRDMA_BUSY_POLL gives the engine a core, and without it an idle agent sleeps."""

import numpy as np
import psutil
import pytest

from tests.support.waiting import DEADLINE, eventually


@pytest.mark.parametrize("setting", ["0", "1"])
def test_a_target_polls_between_requests_only_if_asked_to(mesh, monkeypatch, setting):
    monkeypatch.setenv("MESHRDMA_BUSY_POLL", setting)
    agent, target = mesh.agent(transports=["tcp"]), mesh.target(transports=["tcp"])
    expected = target.register("x", 100)
    assert np.array_equal(agent.remote(target.alias, "x").read().wait(DEADLINE), expected)

    threads = [psutil.Process(it.id) for it in psutil.Process(target.pid).threads()]
    progress = [it for it in threads if it.name() == "mesh-progress"]
    assert progress
    if setting == "1":
        assert all(any(it.status() == "running" for it in progress) for _ in range(2000))
    else:
        eventually(lambda: all(it.status() == "sleeping" for it in progress), "the sleep")
    target.run(lambda it: it.agent.shutdown())
