"""The settings and the number of queue pairs follow the timeout, the NICs and the limits."""

import asyncio
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from ctrlplane._schema.models import Port
from meshrdma._base import file_limit
from meshrdma._transports.rdma import sizing, tuning


@pytest.mark.parametrize(("timeout", "seconds"), [(0.5, 2), (8, 4), (30, 15), (60, 30), (1e9, 30)])
def test_a_path_gets_most_of_the_agents_timeout(timeout, seconds):
    assert round(7 * 4.096e-6 * 2 ** tuning.default_ack_timeout(timeout)) == seconds


def test_the_environment_overrides_the_ack_timeout(monkeypatch):
    monkeypatch.setenv("MESHRDMA_ACK_TIMEOUT", "14")
    assert tuning.path_settings(30)[-1] == 14


@pytest.mark.parametrize(
    ("device", "rate", "netdev", "width"),
    [
        ("rxe0", "2.5 Gb/sec (1X SDR)", "eth0", 1),
        ("mlx5_0", None, None, 1),
        ("mlx5_0", "100 Gb/sec (4X EDR)", "eth0", 2),
        ("mlx5_0", "400 Gb/sec (4X NDR)", None, 4),
        ("mlx5_0", "25 Gb/sec (1X EDR)", "bond0", 8),
        ("mlx5_0", "25 Gb/sec (1X EDR)", "vlan7", 8),
        ("mlx5_bond_0", "200 Gb/sec (4X HDR)", "eth0", 4),
    ],
)
def test_a_fast_port_or_a_bond_gets_more_queue_pairs(tmp_path, device, rate, netdev, width):
    port = tmp_path / "infiniband" / device / "ports/1"
    for folder in (port, "net/eth0", "net/vlan7", "net/bond0/bonding"):
        (tmp_path / folder).mkdir(parents=True)
    if rate:
        (port / "rate").write_text(f"{rate}\n")
    (tmp_path / "net/bond0/bonding/slaves").write_text("eth1 eth2 eth3 eth4\n")
    (tmp_path / "net/vlan7/lower_bond0").symlink_to("../bond0")
    assert tuning.width_to_fill(device, Port(1, "RoCE", "ACTIVE", netdev=netdev), tmp_path) == width


@pytest.mark.parametrize(
    ("asked", "rails", "room", "peers_choice", "expected"),
    [
        pytest.param(0, 8, 32, 0, (16, 4, False), id="automatic"),
        pytest.param(0, 8, 31, 0, (16, 1, True), id="fewer-queue-pairs-before-fewer-rails"),
        pytest.param(0, 8, 32, 2, (1, 1, True), id="the-peer-is-short"),
        pytest.param(2, 8, 32, 0, (16, 2, False), id="asked"),
        pytest.param(64, 8, 200, 0, (2, 64, False), id="asked-for-many"),
        pytest.param(2, 1, 0, 0, (16, 2, False), id="nothing-to-give-up"),
    ],
)
def test_a_link_is_as_large_as_both_ends_have_descriptors_for(
    monkeypatch, asked, rails, room, peers_choice, expected
):
    monkeypatch.setattr(file_limit, "claim_if_plentiful", lambda count: nullcontext(count <= room))
    setup = SimpleNamespace(exchange=AsyncMock(return_value=peers_choice))
    options = sizing.sizes(asked, 4, 16, 158)
    size = asyncio.run(sizing.agree(setup, options, rails, 0, ExitStack()))
    assert (size.most_rails, size.width, bool(size.note)) == expected
