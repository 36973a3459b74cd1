"""The most routable GID of this network namespace comes first, unless the user overrides it."""

import socket
from ipaddress import IPv6Address
from types import SimpleNamespace

import psutil
import pytest

from ctrlplane._schema.models import ConnectionSpec
from meshrdma._transports.rdma import devices, gids, rails

IB, ROCE_V1, ROCE_V2 = range(3)
LINK_LOCAL, GLOBAL, IPV4, HOLE = "fe80::1", "2001:db8::1", "::ffff:192.0.2.1", "::"


def entries(table):
    return [(index, IPv6Address(text).packed, kind, 1) for index, (text, kind) in table.items()]


def chosen_index(table, override=None):
    found = gids.plausible(entries(table), {}, override)
    assert found == gids.plausible(entries(table)[::-1], {}, override)
    return found[0][0] if found else None


USUAL = {0: (LINK_LOCAL, ROCE_V1), 1: (LINK_LOCAL, ROCE_V2), 2: (IPV4, ROCE_V1), 3: (IPV4, ROCE_V2)}


@pytest.mark.parametrize(
    ("table", "index"),
    [
        pytest.param(USUAL, 3, id="routable-v2-over-link-local-and-v1"),
        pytest.param({0: (HOLE, ROCE_V2), 1: (HOLE, IB), 7: (IPV4, ROCE_V2)}, 7, id="holes"),
        pytest.param({0: (GLOBAL, ROCE_V2), 1: (IPV4, ROCE_V2)}, 1, id="ipv4-over-ipv6"),
        pytest.param({0: (LINK_LOCAL, ROCE_V2), 1: (GLOBAL, ROCE_V2)}, 1, id="only-ipv6"),
        pytest.param(
            {0: ("::ffff:169.254.0.9", ROCE_V2), 1: (GLOBAL, ROCE_V2)}, 1, id="ipv4-link-local"
        ),
        pytest.param({0: (LINK_LOCAL, ROCE_V1), 1: (LINK_LOCAL, ROCE_V2)}, 1, id="only-link-local"),
        pytest.param({4: (IPV4, ROCE_V2), 2: (IPV4, ROCE_V2)}, 2, id="lowest-of-equals"),
        pytest.param({0: (LINK_LOCAL, IB), 1: (HOLE, IB)}, 0, id="infiniband"),
        pytest.param({0: (HOLE, ROCE_V2)}, None, id="only-holes"),
        pytest.param({0: ("fe80::", IB), 1: (LINK_LOCAL, IB)}, 1, id="prefix-without-a-guid"),
        pytest.param({}, None, id="empty"),
    ],
)
def test_the_most_routable_gid_is_chosen(table, index):
    assert chosen_index(table) == index


def test_an_override_wins_even_at_index_zero():
    assert chosen_index(USUAL, override=0) == 0


@pytest.mark.parametrize("override", [4, 9])
def test_an_override_that_names_no_gid_does_not_fall_back(override):
    assert chosen_index(USUAL | {4: (HOLE, ROCE_V2)}, override) is None


def describe(table, interfaces=None):
    """Describe a device with one active RoCE port. Each GID has the ifindex of loopback."""
    handle = SimpleNamespace(ports=lambda: [(1, 4, True, 4096, 0, entries(table))])
    return devices.describe("nic", handle, interfaces or {})


def pod(monkeypatch, **interfaces):
    """Return the GIDs of a network namespace whose interfaces have these addresses."""

    def entry(text):
        family = {0: socket.AF_INET, 5: psutil.AF_LINK}.get(text.count(":"), socket.AF_INET6)
        return SimpleNamespace(family=family, address=text)

    listing = {name: list(map(entry, texts)) for name, texts in interfaces.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: listing)
    return gids.own_interfaces()


# The host has entries 0 to 3, another pod 4 and 5, and this pod the rest.
SHARED = USUAL | {
    4: ("::ffff:192.0.2.7", ROCE_V1),
    5: ("::ffff:192.0.2.7", ROCE_V2),
    6: ("fe80::ff:fe00:8", ROCE_V2),
    8: ("::ffff:192.0.2.8", ROCE_V1),
    9: ("::ffff:192.0.2.8", ROCE_V2),
}


@pytest.mark.parametrize(
    ("addresses", "indexes"),
    [
        pytest.param(["192.0.2.8", "fe80::ff:fe00:8%net1"], [9, 6, 8], id="macvlan"),
        pytest.param(["192.0.2.8", "02:00:00:00:00:08"], [9, 6, 8], id="ipv6-off"),
        pytest.param(["02:00:00:00:00:08"], [6], id="no-address"),
    ],
)
def test_a_pod_uses_only_its_own_gids_and_names_its_own_interface(monkeypatch, addresses, indexes):
    device = describe(SHARED, pod(monkeypatch, eth0=["203.0.113.5"], net1=addresses))
    assert [(it.gid_index, it.netdev) for it in device.addresses] == [(n, "net1") for n in indexes]
    assert device.nic.ports == device.addresses[:1]


def test_a_pod_without_a_gid_borrows_the_hosts_and_names_no_interface(monkeypatch):
    (port,) = describe(SHARED, pod(monkeypatch, lo=["127.0.0.1"])).nic.ports
    assert (port.gid_index, port.netdev) == (3, None)


def test_the_ifindex_chooses_among_interfaces_that_share_an_address(monkeypatch):
    interfaces = pod(monkeypatch, vlan=["192.0.2.1"], lo=["192.0.2.1"])
    assert describe(USUAL, interfaces).nic.ports[0].netdev == "lo"


def gid_pairs(ours, theirs):
    """Return the indexes of the pairs of GIDs that two ports would try, in order."""
    one, other = ([rails.Nic("nic", describe(table).addresses)] for table in (ours, theirs))
    one, other = gids.facing(one, other), gids.facing(other, one)
    ends = [rails.eligible(nics, ConnectionSpec(), ConnectionSpec()) for nics in (one, other)]
    (rail,) = rails.candidates(*ends)
    tried = [rail, *gids.alternatives(rail, one, other)]
    return [(here.port.gid_index, there.port.gid_index) for here, there in tried]


def test_every_gid_is_tried_against_those_of_its_own_kind():
    assert gid_pairs(USUAL, USUAL) == [(3, 3), (1, 1), (2, 2), (0, 0)]


def test_the_first_gid_is_of_a_kind_that_the_peer_has():
    assert gid_pairs(USUAL | {5: (GLOBAL, ROCE_V2)}, {4: ("2001:db8::2", ROCE_V2)}) == [(5, 4)]


def test_a_gid_on_the_peers_subnet_comes_first():
    ours = {0: ("::ffff:198.51.100.1", ROCE_V2), 1: (IPV4, ROCE_V2)}
    assert gid_pairs(ours, {7: ("::ffff:192.0.2.2", ROCE_V2)}) == [(1, 7), (0, 7)]
