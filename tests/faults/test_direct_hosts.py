"""Direct agents on hosts in network namespaces: their addresses, their guards and partitions."""

import numpy as np
import pytest

import ctrlplane
from meshrdma import AuthError, PeerUnavailable
from meshrdma._testing import Hooks
from tests.faults.network import Network
from tests.support.waiting import DEADLINE, eventually

TOKEN = {"token": "shared"}


@pytest.fixture
def network():
    with Network() as network:
        yield network


def direct(network, alias, before=(), **options):
    host = network.wired_host(before=before)
    host.start(None, alias, options)
    return host


def connect(host, contact):
    def connect(it):
        it.connection = it.agent.connect_to(contact).wait(DEADLINE)
        return it.connection.transport

    return host.run(connect)


def read(host, peer):
    return host.run(lambda it: it.agent.remote(peer, "data").read().wait(DEADLINE))


def address_of(host):
    return host.run(lambda it: it.agent.get_resource()["host"]["address"])


@pytest.mark.parametrize("ipv6", [False, True])
def test_a_token_is_all_that_two_hosts_need(ipv6):
    with Network(ipv6=ipv6) as network:
        user, owner = direct(network, "user", **TOKEN), direct(network, "owner", **TOKEN)
        ours, theirs = user.register("data", 1000, seed=1), owner.register("data", 1000, seed=2)
        assert address_of(owner) == owner.address
        assert connect(user, owner.contact) == "tcp"
        assert np.array_equal(read(user, "owner"), theirs)
        assert np.array_equal(read(owner, "user"), ours)


@pytest.mark.parametrize("options", [{}, {"host": "0.0.0.0"}])
def test_the_interface_of_the_default_route_is_preferred(network, options):
    bridge = ["link add docker0 type veth peer name inside", "link set inside up"]
    bridge += ["link set docker0 up", "address add 172.17.0.1/16 dev docker0"]
    host = network.wired_host(before=bridge)
    host.ip("route add default via 10.77.0.1", "route add default via 172.17.0.2 metric 50")
    host.start(None, "owner", TOKEN | options)
    assert address_of(host) == host.address


def test_a_host_without_a_network_uses_loopback(network):
    host = network.bare_host()
    host.start(None, "alone", TOKEN)
    assert address_of(host) == "127.0.0.1"


def test_without_a_token_other_hosts_need_insecure_at_both_ends(network):
    owner = network.wired_host()
    for options in ({"host": "0.0.0.0"}, {"host": owner.address}, {"advertise": owner.address}):
        with pytest.raises(ValueError, match="without a token"):
            owner.start(None, "owner", options)
    owner.start(None, "owner", {"host": "0.0.0.0", "insecure": True})
    careful = direct(network, "careful")
    assert address_of(careful) == "127.0.0.1"
    with pytest.raises(AuthError, match="dials only loopback"):
        connect(careful, owner.contact)
    assert connect(direct(network, "user", insecure=True), owner.contact) == "tcp"


def test_the_contact_of_an_exposed_member_without_a_token_gives_no_access(network):
    def serve(it):
        it.ctrl = ctrlplane.embedded()
        return it.ctrl.url

    member = network.wired_host()
    member.start(member.run(serve), "member", {"host": member.address})
    with pytest.raises(AuthError, match="accepts no link by its contact"):
        connect(direct(network, "user", insecure=True), member.contact)


def test_a_short_partition_is_repaired_and_a_long_one_on_the_next_use(network):
    user, owner = (direct(network, alias, timeout=1, **TOKEN) for alias in ("user", "owner"))
    expected = owner.register("data", 1000)
    connect(user, owner.contact)

    def state():
        return user.run(lambda it: it.connection.state)

    owner.filter_input(f"ip saddr {user.address} drop")
    eventually(lambda: state() == "connecting", "the end of the link")
    owner.filter_input()
    eventually(lambda: state() == "connected", "the repair")

    for host in (user, owner):
        host.ip("link set eth0 down")
    for host in (user, owner):
        eventually(lambda host=host: not host.run(lambda it: Hooks(it.agent).peers()), "giving up")
    assert state() == "failed"
    with pytest.raises(PeerUnavailable, match="cannot be reached") as caught:
        read(user, "owner")
    assert not isinstance(caught.value, TimeoutError)
    for host in (user, owner):
        host.ip("link set eth0 up")
    assert np.array_equal(read(user, "owner"), expected)
    assert state() == "connected"
