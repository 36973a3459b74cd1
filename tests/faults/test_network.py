"""Hosts in network namespaces: partitions, loss, delay and awkward addressing."""

import re
import time

import numpy as np
import pytest

import meshrdma
from tests.faults.network import Network
from tests.faults.pair import (
    PROMPTLY,
    SIZE,
    TIMEOUT,
    Pair,
    all_unavailable,
    errors_of,
    once_healed,
    within,
)
from tests.support.waiting import DEADLINE


@pytest.fixture
def network():
    with Network() as network:
        yield network


def pair_up(user, owner, size=SIZE):
    expected = owner.register("data", size)
    peer = owner.alias
    user.run(lambda it: setattr(it, "pair", Pair(it.agent, peer)))
    return expected


def assert_bytes_move_both_ways(user, owner, expected):
    assert np.array_equal(user.run(lambda it: it.pair.fetch()), expected)
    user.run(lambda it: it.pair.store(9))
    assert (owner.contents("data") == 9).all()


def test_hosts_use_tcp_and_say_why_not_local(network):
    user, owner = network.host("user"), network.host("owner")
    assert_bytes_move_both_ways(user, owner, pair_up(user, owner))
    assert user.run(lambda it: it.agent.query_connection("owner").transport) == "tcp"
    reasons = user.run(lambda it: it.agent.query_connection("owner").passed_over)
    assert "network namespaces" in reasons["local"]


@pytest.mark.parametrize("blocked", ["user", "owner"])
def test_a_partition_fails_transfers_on_time_and_heals_with_no_late_write(network, blocked):
    hosts = {alias: network.host(alias, timeout=TIMEOUT) for alias in ("user", "owner")}
    user, owner = hosts.values()
    pair_up(user, owner)
    user.run(lambda it: setattr(it, "pending", [it.pair.endless("write") for _ in range(3)]))
    other = owner if blocked == "user" else user
    hosts[blocked].filter_input(f"ip saddr {other.address} drop")
    with within(2 * TIMEOUT + PROMPTLY):
        assert all_unavailable(user.run(lambda it: errors_of(it.pending)))
    with within(TIMEOUT + PROMPTLY), pytest.raises(meshrdma.PeerUnavailable):
        user.run(lambda it: it.pair.store(1))

    hosts[blocked].filter_input()
    user.run(lambda it: once_healed(lambda: it.pair.store(2)))
    assert (user.run(lambda it: it.pair.fetch()) == 2).all()
    assert (owner.contents("data") == 2).all()


def test_a_partition_shorter_than_the_timeout_fails_nothing(network):
    user, owner = network.host("user"), network.host("owner")
    expected = pair_up(user, owner)
    owner.filter_input("drop")
    user.run(lambda it: setattr(it, "pending", it.pair.submit("read")))
    with pytest.raises(TimeoutError):
        user.run(lambda it: it.pending.wait(0.3))
    owner.filter_input()
    user.run(lambda it: it.pending.wait(DEADLINE))
    assert np.array_equal(user.run(lambda it: it.pair.buffer), expected)


def test_packet_loss_changes_no_byte(network):
    user, owner = network.host("user"), network.host("owner")
    expected = pair_up(user, owner, 2**21)
    for host in (user, owner):
        host.filter_input("numgen inc mod 20 == 10 counter drop")
    assert_bytes_move_both_ways(user, owner, expected)
    for host in (user, owner):
        assert int(re.search(r"packets (\d+)", host.filter_report())[1]) > 0


def test_transfers_overlap_on_a_slow_path(network):
    def time_small_reads(it, count):
        start = time.monotonic()
        for transfer in [it.pair.submit("read", length=64) for _ in range(count)]:
            transfer.wait(DEADLINE)
        return time.monotonic() - start

    latency = 0.02
    user, owner = network.host("user", latency=latency), network.host("owner")
    assert_bytes_move_both_ways(user, owner, pair_up(user, owner, 2**17))
    assert user.run(time_small_reads, 1) >= 2 * latency
    assert user.run(time_small_reads, 200) < 50 * 2 * latency


def test_hosts_with_only_ipv6_link():
    with Network(ipv6=True) as network:
        user, owner = network.host("user"), network.host("owner")
        assert_bytes_move_both_ways(user, owner, pair_up(user, owner))
        assert advertised(user, "owner") == owner.address


def advertised(asker, alias):
    return asker.run(lambda it: it.agent.get_resource(alias))["host"]["address"]


def test_of_several_addresses_the_one_that_routes_to_the_control_plane_is_advertised(network):
    decoy = [
        "link add docker0 type veth peer name inside",
        "address add 10.1.0.1/24 dev docker0",
        "link set inside up",
        "link set docker0 up",
        "route add default via 10.1.0.2",
    ]
    user, owner = network.host("user"), network.host("owner", before=decoy)
    assert advertised(user, "owner") == owner.address
    assert_bytes_move_both_ways(user, owner, pair_up(user, owner))


def test_an_explicit_address_wins(network):
    user = network.host("user")
    owner = network.host("owner", before=["address add 10.2.0.1/32 dev lo"], advertise="10.2.0.1")
    user.ip(f"route add 10.2.0.1 via {owner.address}")
    user.filter_input("tcp flags == syn drop")  # This keeps the owner from dialling instead.
    assert advertised(user, "owner") == "10.2.0.1"
    assert_bytes_move_both_ways(user, owner, pair_up(user, owner))


@pytest.mark.parametrize("refusal", ["drop", "reject with tcp reset"])
def test_a_host_that_can_only_dial_out_is_reached_all_the_same(network, refusal):
    user, owner = network.host("user"), network.host("owner")
    owner.filter_input(f"tcp flags == syn {refusal}")
    assert_bytes_move_both_ways(user, owner, pair_up(user, owner))
