"""The NICs of two agents are paired into rails, and the likeliest pairs are probed first."""

from ctrlplane._schema.models import ConnectionSpec, Port
from meshrdma._transports.rdma.rails import End, Nic, candidates, eligible, next_round


def port(gid="::ffff:192.0.2.1", number=1, link_type="RoCE"):
    return Port(number, link_type, "ACTIVE", gid=gid)


def ends(**gids):
    return [End(name, port(gid)) for name, gid in gids.items()]


def names(rails):
    return [f"{one.name}-{other.name}" for one, other in rails]


NICS = [Nic("a", [port(number=1), port(number=2)]), Nic("b", [port(number=2)]), Nic("c", [port()])]


def eligible_ports(own, other):
    return [(end.name, end.port.port) for end in eligible(NICS, own, other)]


def test_by_default_each_nic_uses_its_first_active_port():
    assert eligible_ports(ConnectionSpec(), ConnectionSpec()) == [("a", 1), ("b", 2), ("c", 1)]


def test_either_side_may_name_the_device():
    assert eligible_ports(ConnectionSpec(local_device="b", peer_device="a"), ConnectionSpec()) == [
        ("b", 2)
    ]
    assert eligible_ports(ConnectionSpec(), ConnectionSpec(local_device="a", peer_device="c")) == [
        ("c", 1)
    ]


def test_either_side_may_name_the_port():
    assert eligible_ports(ConnectionSpec(ib_port=2), ConnectionSpec()) == [("a", 2), ("b", 2)]
    assert eligible_ports(ConnectionSpec(), ConnectionSpec(ib_port=3)) == []


def test_a_shared_subnet_counts_for_more_than_a_shared_name():
    diallers = ends(a="::ffff:192.0.2.1", b="::ffff:198.51.100.1")
    acceptors = ends(a="::ffff:198.51.100.2", b="::ffff:192.0.2.2")
    assert names(candidates(diallers, acceptors)) == ["a-b", "b-a", "a-a", "b-b"]


def test_within_one_subnet_like_names_pair_first():
    diallers, acceptors = (
        ends(a="2001:db8::1", b="2001:db8::2"),
        ends(b="2001:db8::3", a="2001:db8::4"),
    )
    assert names(candidates(diallers, acceptors))[:2] == ["a-a", "b-b"]


def test_different_link_layers_and_address_families_never_pair():
    acceptors = [End("ib", port("fe80::1", link_type="IB")), *ends(v6="2001:db8::1")]
    assert candidates(ends(v4="::ffff:192.0.2.1"), acceptors) == []
    assert names(candidates(ends(v6="2001:db8::2"), acceptors)) == ["v6-v6"]
    assert candidates(acceptors, []) == []


def test_a_round_uses_each_nic_once_and_leaves_proven_rails_alone():
    nics = ends(a="2001:db8::1", b="2001:db8::2", c="2001:db8::3")
    untried = candidates(nics, nics)
    first = next_round(untried, [], most=8)
    assert names(first) == ["a-a", "b-b", "c-c"]
    rest = [rail for rail in untried if rail not in first]
    assert names(next_round(rest, first[:1], most=8)) == ["b-c", "c-b"]
    assert names(next_round(rest, first[:1], most=2)) == ["b-c"]
    assert next_round(rest, first, most=8) == []
