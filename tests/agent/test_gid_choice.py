"""The most routable entry of a port's GID table is used, unless the user overrides it."""

from ipaddress import IPv6Address

import pytest

from meshrdma._transports.rdma.devices import choose_gid

IB, ROCE_V1, ROCE_V2 = range(3)
LINK_LOCAL, GLOBAL, IPV4, HOLE = "fe80::1", "2001:db8::1", "::ffff:192.0.2.1", "::"


def chosen_index(table, override=None):
    gids = [(index, IPv6Address(text).packed, kind, 2) for index, (text, kind) in table.items()]
    gid = choose_gid(gids, override)
    assert gid == choose_gid(gids[::-1], override)
    return None if gid is None else gid[0]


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
