"""`meshrdma doctor` names the fault in a broken set-up."""

from meshrdma._cli.control_plane import ControlPlaneOptions
from meshrdma._cli.doctor import host
from meshrdma._cli.doctor.peer import PeerDiagnosis
from tests.rdma.guest.accounts import as_nobody
from tests.rdma.guest.network import FIRST, SECOND
from tests.rdma.guest.traffic import KIB


def run_checks(mesh, target):
    checks = PeerDiagnosis(ControlPlaneOptions(mesh.url, mesh.scope), target.alias).checks()
    return {check.name: check for check in checks}


def test_each_pair_of_nics_is_read_through_and_an_unplugged_port_is_named(mesh, network):
    network.unplug(SECOND)
    checks = run_checks(mesh, mesh.target())
    assert checks["rxe0 to rxe1"].status == checks["read"].status == "ok"
    assert "over rdma" in checks["read"].detail
    ports = {check.name: check for check in host.checks()}
    assert ports["device rxe0 port 1"].status == "ok"
    assert "bring its link up" in ports["device rxe2 port 1"].remedy


def test_a_cable_that_drops_everything_fails_though_tcp_would_work(mesh, network):
    network.unplug(SECOND)
    network.lose(FIRST, 100)
    checks = run_checks(mesh, mesh.target(transports=["rdma", "tcp"]))
    assert checks["authentication"].status == "ok"
    assert checks["rxe0 to rxe1"].status == "lacking"
    assert "cable" in checks["rxe0 to rxe1"].remedy


def test_a_peers_low_memlock_limit_is_named(mesh, network):
    network.unplug(SECOND)
    checks = run_checks(mesh, mesh.target(prepare=as_nobody(mesh.url, 64 * KIB)))
    assert list(checks.values())[-1].status == "ok"
    assert "RLIMIT_MEMLOCK is 65536" in checks["rxe0 to rxe1"].detail
