"""The settings of queue pairs follow the agent's timeout, unless the environment sets them."""

import pytest

from meshrdma._transports.rdma import tuning


@pytest.mark.parametrize(("timeout", "seconds"), [(0.5, 2), (8, 4), (30, 15), (60, 30), (1e9, 30)])
def test_a_path_gets_most_of_the_agents_timeout(timeout, seconds):
    assert round(7 * 4.096e-6 * 2 ** tuning.default_ack_timeout(timeout)) == seconds


def test_the_environment_overrides_the_ack_timeout(monkeypatch):
    monkeypatch.setenv("MESHRDMA_ACK_TIMEOUT", "14")
    assert tuning.path_settings(30)[-1] == 14
