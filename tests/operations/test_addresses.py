"""Hosts that reach the control plane on loopback, and every kind of IPv6 address."""

import numpy as np
import psutil
import pytest

import ctrlplane
import meshrdma
from meshrdma import AuthError, ConnectTimeout, MeshError
from meshrdma._testing import Hooks
from tests.faults.network import TOKEN, Network
from tests.operations.tunnel import open_tunnel
from tests.support.waiting import DEADLINE


def decoy(name, address):
    """Return the commands for an interface that leads nowhere."""
    return [
        f"link add {name} type veth peer name {name}-end",
        f"address add {address} dev {name}" + " nodad" * (":" in address),
        f"link set {name}-end up",
        f"link set {name} up",
    ]


@pytest.fixture
def network():
    with Network() as network:
        yield network


def serve(host, address="127.0.0.1", token=None):
    def serve(it):
        it.ctrl = ctrlplane.embedded(address, token=token)
        return it.ctrl.url

    return host.run(serve)


def port_of(url):
    return int(url.rpartition(":")[2])


def tunnelled(network, token=None, before=()):
    """Return a host that runs a control plane on loopback, one with a tunnel to it, and its URL."""
    near, far = network.wired_host(before=before), network.wired_host(before=before)
    url = serve(near, token=token)
    loopback = "127.0.0.1", port_of(url)
    far.run(
        open_tunnel, loopback, (near.address, near.run(open_tunnel, (near.address, 0), loopback))
    )
    return near, far, url


def assert_reads(user, owner):
    expected, alias = owner.register("data", 100_000), owner.alias
    read = user.run(lambda it: it.agent.remote(alias, "data").read().wait(DEADLINE))
    assert np.array_equal(read, expected)


def accept_no_dial(host):
    """Leave the dialling to this host, so that its peer's address is the one that is tested."""
    host.filter_input("iifname != lo tcp flags == syn drop")


def listens_on(host):
    def find(it):
        port = Hooks(it.agent).port()
        sockets = psutil.Process().net_connections()
        return {s.laddr.ip for s in sockets if s.status == "LISTEN" and s.laddr.port == port}

    return host.run(find)


@pytest.mark.parametrize("token", [TOKEN, None])
def test_hosts_that_reach_the_control_plane_on_loopback_link(network, token):
    # Both have the same address on the interface that looks best.
    before = [*decoy("nat0", "10.0.2.15/24"), "route add default via 10.0.2.2"]
    user, owner, url = tunnelled(network, token, before)
    user.start(url, "user", {"token": token, "port": 7000})
    owner.start(url, "owner", {"token": token, "port": 7000})
    assert_reads(user, owner)


def test_with_a_token_such_an_agent_has_a_contact_for_other_hosts(network):
    owner, user = network.wired_host(), network.wired_host()
    owner.start(serve(owner, token=TOKEN), "owner", {"token": TOKEN})
    user.start(None, "user", {"token": TOKEN})
    contact = owner.contact
    user.run(lambda it: it.agent.connect_to(contact).wait(DEADLINE) and None)
    assert_reads(user, owner)


def test_without_a_token_only_a_member_elsewhere_takes_an_agent_beyond_loopback(network):
    owner, member, url = tunnelled(network)
    owner.start(url, "owner", {})
    owner.run(lambda it: setattr(it, "near", meshrdma.start_peer_agent(url, transports=["tcp"])))
    owner.run(lambda it: it.agent.connect_to(it.near.alias).wait(DEADLINE) and None)
    assert listens_on(owner) == {"127.0.0.1"}

    member.start(url, "member", {"host": "127.0.0.1"})
    assert_reads(member, owner)
    assert listens_on(owner) == {"127.0.0.1", "::"}
    assert listens_on(member) == {"127.0.0.1"}

    contact = owner.run(lambda it, address: Hooks(it.agent).contact_at(address), owner.address)
    stranger = network.wired_host()
    stranger.start(None, "stranger", {"insecure": True})
    with pytest.raises(AuthError, match="accepts no link by its contact"):
        stranger.run(lambda it: it.agent.connect_to(contact).wait(DEADLINE))

    def connect_on_loopback(it):
        with meshrdma.start_direct_agent(transports=["tcp"]) as direct:
            return direct.connect_to(it.agent.contact).wait(DEADLINE).transport

    assert owner.run(connect_on_loopback) == "tcp"


def test_agents_that_are_told_to_stay_on_loopback_say_why_they_cannot_link(network):
    user, owner, url = tunnelled(network)
    user.start(url, "user", {"host": "127.0.0.1"})
    owner.start(url, "owner", {"host": "127.0.0.1"})
    with pytest.raises(ConnectTimeout, match="another host, and advertises the loopback address"):
        user.run(lambda it: it.agent.connect_to("owner").wait(1))


@pytest.mark.parametrize("prefix", ["2001:db8::", "fd00:77::", "fe80::"])
def test_hosts_with_only_such_ipv6_addresses_link(prefix):
    with Network(ipv6=prefix) as network:
        network.url = network.url.replace("[fe80::1]", "[fe80::1%switch]")  # No host has that zone.
        user, owner = network.host("user"), network.host("owner")
        accept_no_dial(user)
        assert_reads(user, owner)

        direct = network.wired_host()
        direct.start(None, "direct", {"token": TOKEN})
        contact = direct.contact
        direct.alias = user.run(lambda it: it.agent.connect_to(contact).wait(DEADLINE).peer_alias)
        assert_reads(user, direct)


def test_a_link_local_address_is_found_among_several_links():
    with Network(ipv6="fe80::") as network:
        owner, user = network.host("owner"), network.wired_host(before=decoy("a0", "fe80::9/64"))
        user.ip("link set eth0 down", "link set eth0 name Wan.1 up")
        user.ip(f"address add {user.address}/64 dev Wan.1 nodad")
        accept_no_dial(user)
        with pytest.raises(MeshError, match=r"link-local.*fe80::1%Wan\.1"):
            user.start(network.url, "user", {"token": TOKEN, "timeout": 0.1})
        url = network.url.replace("]", "%25Wan.1]")
        user.start(url, "user", {"token": TOKEN, "host": "fe80::9%a0"})
        assert_reads(user, owner)


def test_an_ipv6_default_route_outranks_a_bridge_with_ipv4():
    with Network(ipv6=True) as network:
        host = network.wired_host(before=decoy("docker0", "172.17.0.1/16"))
        host.ip("address add fd00:77::99/64 dev eth0 nodad preferred_lft 0")  # It is deprecated.
        host.ip(f"route add default via {network.switch.address}")
        host.start(None, "owner", {"token": TOKEN})
        assert host.run(lambda it: it.agent.get_resource()["host"]["address"]) == host.address


def test_every_spelling_of_an_address_works(network):
    user, owner = network.wired_host(), network.wired_host()
    for host, number in ((user, 1), (owner, 2)):
        host.ip(*(f"address add {it}{number}/64 dev eth0 nodad" for it in ("fd00::", "fe80::")))
    accept_no_dial(user)
    mapped = f"::ffff:{owner.address}"
    cases = [  # the server's host, the host in the URL, and the owner's options
        ("::", "[fd00::2]", {"host": "::"}),
        ("[::]", f"[{mapped}]", {"host": "[::]"}),
        ("::", "[fd00::2]", {"host": "0.0.0.0"}),
        (mapped, owner.address, {"host": mapped}),
        ("[FD00:0::2]", "[fd00::2]", {"host": "[FD00:0::2]"}),
        ("fe80::2", "[fe80::2]", {"host": "fe80::2"}),
        ("fe80::2%eth0", "[fe80::2%eth0]", {"advertise": "fe80::2%eth0"}),
        ("::", "[fe80::2%25eth0]", {"advertise": "[fe80::2%eth0]:7000", "port": 7000}),
        ("::", "[fd00::2]", {"advertise": f"[{mapped}]"}),
        ("::", "[fd00::2]", {"advertise": "[::]:7001", "port": 7001}),
    ]
    for server, in_url, options in cases:
        url = f"http://{in_url}:{port_of(serve(owner, server, TOKEN))}"
        owner.start(url, "owner", {"token": TOKEN} | options)
        user.start(url, "user", {"token": TOKEN})
        assert_reads(user, owner)
        user.run(lambda it: it.agent.shutdown())
        owner.run(lambda it: (it.agent.shutdown(), it.ctrl.close()))


@pytest.mark.parametrize("address", ["::1", "[::1]", "::ffff:127.0.0.1"])
def test_every_spelling_of_loopback_needs_no_token(network, address):
    host = network.bare_host()
    host.start(serve(host, address), "member", {})

    def connect(it):
        with meshrdma.start_direct_agent(host=address, transports=["tcp"]) as direct:
            return it.agent.connect_to(direct.contact).wait(DEADLINE).transport

    assert host.run(connect) == "tcp"
