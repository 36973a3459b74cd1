"""Which NICs carry GPU memory, on the layouts of real hosts. It needs neither a NIC nor a GPU."""

import itertools

import pytest

from ctrlplane._schema.models import Port
from meshrdma._transports.rdma import affinity, devices, rails
from tests.cuda import layouts
from tests.cuda.layouts import BOND, DGX_H100, DUAL_PORT, FLAT

DGX_NICS = [f"mlx5_{it}" for it in (0, 3, 4, 5, 6, 9, 10, 11)]  # the one beside each GPU
HOST = None


class Link:
    """The rails between two like hosts, for a process at each that uses one GPU or none."""

    def __init__(self, sysfs, layout, here, there, *, is_rail_only=False):
        self._verbs = devices.load_verbs()
        nics = tuple(sorted(name for name in layout if not name.startswith("gpu")))
        read = affinity.read_layout(sysfs, nics)
        gpus = [[] if it is HOST else [layouts.bus_id(layout, it)] for it in (here, there)]
        groups = [affinity.nearest_nics(read, it, nics) for it in gpus]
        ends = [rails.End(name, Port(1, "IB", "ACTIVE", 4096, 1, "fe80::1")) for name in nics]
        candidates = rails.candidates(ends, ends)
        straight = rails.next_round(candidates, [], self._verbs.MAX_RAILS)
        self.tried = affinity.cross_rails(candidates, straight, *groups, self._verbs.MAX_RAILS)
        proven = straight + ([] if is_rail_only else self.tried)
        self._names = [(one.name, other.name) for one, other in proven]
        self._cross = (1 << len(proven)) - (1 << len(straight))
        sides = list(zip(*self._names, strict=True))
        self._near_here = affinity.rails_near(groups[0], sides[0])
        self._here, self._there = (
            dict(affinity.closeness_by_rail(read, side))[gpu[0]] if gpu else b""
            for side, gpu in zip(sides, gpus, strict=True)
        )

    def offered(self, *, is_writable=False, refusing=None):
        usable = sum(1 << at for at, (_, nic) in enumerate(self._names) if nic != refusing)
        return self._verbs.offer_rails(usable, self._near_here * is_writable, self._there)

    def registered_with(self, **options):
        return {nic for _, nic in self._named(self.offered(**options))}

    def read(self, **options):
        return self._choose(self.offered(**options), self._there, self._here)

    def write(self):
        return self._choose(self.offered(is_writable=True), self._here, self._there)

    def _choose(self, usable, source, destination):
        return self._named(self._verbs.choose_rails(usable, self._cross, source, destination))

    def _named(self, mask):
        return [names for rail, names in enumerate(self._names) if mask >> rail & 1]


@pytest.fixture
def host(tmp_path):
    def host(layout):
        sysfs = layouts.write(layout, tmp_path)
        return lambda here, there, **options: Link(sysfs, layout, here, there, **options)

    return host


def test_any_two_gpus_of_two_dgx_hosts_use_the_nics_beside_them(host):
    between = host(DGX_H100)
    for here, there in itertools.product(range(8), repeat=2):
        link = between(here, there)
        assert link.read() == link.write() == [(DGX_NICS[here], DGX_NICS[there])]
        assert link.registered_with(is_writable=True) == {DGX_NICS[there]}
        assert len(link.tried) == (here != there)


def test_on_a_rail_only_fabric_the_source_gets_the_nic_beside_it(host):
    link = host(DGX_H100)(0, 5, is_rail_only=True)
    assert link.read() == [("mlx5_9", "mlx5_9")]
    assert link.write() == [("mlx5_0", "mlx5_0")]
    assert link.registered_with() == {"mlx5_9"}


def test_host_memory_uses_the_nic_beside_the_other_ends_gpu(host):
    between = host(DGX_H100)
    for link in (between(HOST, 5), between(5, HOST)):
        assert link.read() == link.write() == [("mlx5_9", "mlx5_9")]
        assert not link.tried


def test_a_nic_that_refuses_gives_way_to_those_of_its_socket(host):
    chosen = host(DGX_H100)(HOST, 5).read(refusing="mlx5_9")
    assert {nic for _, nic in chosen} == {f"mlx5_{it}" for it in (6, 7, 8, 10, 11)}


def test_both_ports_of_the_near_card_are_used_and_the_other_sockets_are_not(host):
    between = host(DUAL_PORT)
    assert between(1, 1).read() == [("mlx5_2", "mlx5_2"), ("mlx5_3", "mlx5_3")]
    across = between(0, 1).read()
    assert [sorted(side) for side in zip(*across, strict=True)] == [
        ["mlx5_0", "mlx5_1"],
        ["mlx5_2", "mlx5_3"],
    ]


def test_a_bond_serves_both_gpus_of_its_switch(host):
    between = host(BOND)
    assert between(0, 1).read() == [("mlx5_bond_0", "mlx5_bond_0")]
    assert between(1, 2).write() == [("mlx5_bond_0", "mlx5_bond_1")]


def test_where_the_layout_is_hidden_every_nic_is_used(host):
    link = host(FLAT)(0, 0)
    assert (len(link.read()), link.tried) == (2, [])
