"""Paths that forget idle connections, or that drop large frames."""

import time

import numpy as np
import pytest

import ctrlplane
from ctrlplane._client.http import sockets
from meshrdma import PeerUnavailable
from meshrdma._cli.control_plane import ControlPlaneOptions
from meshrdma._cli.doctor import peer, port
from tests.faults.network import TOKEN, Network
from tests.support.waiting import DEADLINE

DROP_LARGE = "ip length > 1600 drop"


@pytest.fixture
def network():
    with Network() as network:
        yield network


def read(host, size):
    return host.run(lambda it: it.agent.remote("owner", "data")[:size].read().wait(DEADLINE))


def test_idle_connections_outlast_a_firewall_that_forgets_them(network):
    owner, user = network.host("owner"), network.wired_host()
    user.filter_input("iifname lo accept", "ct state established accept", "drop")
    user.set_sysctl("net.netfilter.nf_conntrack_tcp_loose", 0)
    user.set_sysctl("net.netfilter.nf_conntrack_tcp_timeout_established", 2)
    user.run(lambda it: setattr(sockets, "_PROBE_SECONDS", sockets._PROBE_SECONDS // 15))
    user.start(network.url, "user", {"token": TOKEN, "timeout": 4})
    url, expected = network.url, owner.register("data", 100_000)
    user.run(lambda it: setattr(it, "client", ctrlplane.Client(url, token=TOKEN)))
    for pause in (0, 2.5):
        time.sleep(pause)
        for size in (8, 100_000):
            assert np.array_equal(read(user, size), expected[:size])
        assert user.run(lambda it: it.client.list_agents()) == ["owner", "user"]


def jumbo_host(network):
    """Return a host with an MTU of 9000, whose frames cross the switch one by one."""
    host = network.wired_host()
    host.ip("link set eth0 mtu 9000 gso_max_segs 1")
    return host


def jumbo_pair(network, user_timeout, owner_timeout):
    user, owner = jumbo_host(network), jumbo_host(network)
    network.switch.ip("link set port2 mtu 9000", "link set port3 mtu 9000")
    owner.start(network.url, "owner", {"token": TOKEN, "timeout": owner_timeout})
    user.start(network.url, "user", {"token": TOKEN, "timeout": user_timeout})
    owner.register("data", 2**23)
    read(user, 8)
    return user, owner


def write(host, size):
    data = np.zeros(size, np.uint8)
    host.run(lambda it: it.agent.remote("owner", "data")[:size].write(data).wait(DEADLINE))


def send(host, size):
    """A message of this size travels on the control socket, and holds up the heartbeats."""
    host.run(lambda it: it.agent.send("owner", bytes(size)).wait(DEADLINE))


@pytest.mark.parametrize(
    ("transfer", "size", "timeouts", "is_dropped_by_sender"),
    [
        (read, 20_000, (1.5, 30), False),
        (read, 2**23, (30, 1.5), True),
        (write, 2**23, (1.5, 30), False),
        (send, 20_000, (30, 1.5), False),
    ],
)
def test_a_path_that_drops_large_frames_is_named(
    network, transfer, size, timeouts, is_dropped_by_sender
):
    user, owner = jumbo_pair(network, *timeouts)
    if is_dropped_by_sender:
        owner.shape("qdisc add dev eth0 root tbf rate 10gbit burst 3000 limit 3000000")
    else:
        (user if transfer is read else owner).filter_input(DROP_LARGE)
    with pytest.raises(PeerUnavailable, match=r"the path drops large frames.* 8948 bytes.*MTU"):
        transfer(user, size)


def test_a_path_that_drops_everything_is_not_mistaken_for_that(network):
    user, owner = jumbo_pair(network, 1, 1)
    owner.filter_input(f"ip saddr {user.address} drop")
    with pytest.raises(PeerUnavailable) as caught:
        write(user, 2**23)
    assert "the path drops large frames" not in str(caught.value)
    assert "exited" not in str(caught.value)


@pytest.mark.parametrize(("dropping", "stage"), [("user", "read"), ("owner", "link")])
def test_the_doctor_names_it_in_either_direction(network, dropping, stage):
    def diagnose(it, url):
        peer._TIMEOUT, port._ANSWER_TIMEOUT = 2.0, 0.5
        options = ControlPlaneOptions(url=url, scope=None, token=TOKEN)
        return list(peer.PeerDiagnosis(options, "owner").checks())[-1]

    user, owner = jumbo_pair(network, 30, 30)
    assert user.run(diagnose, network.url).status == "ok"
    (user if dropping == "user" else owner).filter_input(
        f"ip saddr != {network.switch.address} {DROP_LARGE}"
    )
    check = user.run(diagnose, network.url)
    assert (check.name, check.status) == (stage, "failed")
    assert "the path drops large frames" in check.detail
    assert "MTU" in check.remedy
