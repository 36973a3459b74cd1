"""`meshrdma doctor`."""

import sys

import pytest

import ctrlplane
from ctrlplane._schema.models import Nic, Port
from meshrdma._cli.control_plane import ControlPlaneOptions
from meshrdma._cli.doctor import host, peer
from meshrdma._memory.test_pattern import pattern_of
from meshrdma._transports.rdma import devices
from tests.cli.support import error_of, flags_for, output_of, report_of
from tests.support.mesh import has_rdma_devices


def test_every_check_that_is_not_ok_has_a_remedy(dead_url):
    checks = {check["name"]: check for check in report_of("doctor")["checks"]}
    assert {"rdma module", "locked memory", "process_vm_readv"} <= checks.keys()
    assert ("rdma devices" in checks) != has_rdma_devices()
    assert checks["local transport"]["status"] == "ok"
    assert "can be encrypted, with OpenSSL" in checks["libssl"]["detail"]
    assert checks["control plane"]["status"] == "lacking"
    assert dead_url in checks["control plane"]["detail"]
    for check in checks.values():
        assert (check["status"] == "ok") == (check["remedy"] is None)


def test_every_stage_of_the_path_to_a_peer_is_checked(mesh):
    mesh.agent("far", transports=["tcp"])
    text = output_of("doctor", "far", *flags_for(mesh))
    assert "512 KiB verified over tcp" in text
    assert "not local: at 'far', it is not among the allowed transports" in text
    stages = [line.split()[:2] for line in text.splitlines()[-6:]]
    names = "lookup", "link", "authentication", "transport", "encryption", "read"
    assert stages == [[name, "ok"] for name in names]
    assert "nothing is encrypted, since the link is over loopback" in text


def test_it_says_that_a_link_is_encrypted(mesh):
    mesh.agent("far", transports=["tcp"], encrypt=True)
    diagnosis = peer.PeerDiagnosis(ControlPlaneOptions(mesh.url, mesh.scope), "far")
    assert host.Check("encryption", "ok", "everything is encrypted") in list(diagnosis.checks())
    assert diagnosis.route.encryption == "all"


def test_a_link_that_cannot_be_encrypted(mesh, monkeypatch, tmp_path):
    mesh.agent("far", transports=["tcp"], encrypt=True)
    monkeypatch.setenv("MESHRDMA_LIBSSL", str(tmp_path / "libssl.so"))
    assert "encryption failed: " in error_of("doctor", "far", *flags_for(mesh))


def test_a_host_that_cannot_encrypt(monkeypatch, tmp_path, dead_url):
    monkeypatch.setenv("MESHRDMA_LIBSSL", str(tmp_path / "libssl.so"))
    [check] = [it for it in report_of("doctor")["checks"] if it["name"] == "libssl"]
    assert check["status"] == "lacking"
    assert "cannot encrypt" in check["detail"]
    assert check["remedy"].startswith("install OpenSSL 3")


def test_a_peer_with_another_token(mesh):
    mesh.agent("far", token="another")
    assert "authentication failed" in error_of("doctor", "far", *flags_for(mesh))


def test_a_peer_that_never_answers(mesh, monkeypatch):
    monkeypatch.setattr(peer, "_TIMEOUT", 0.5)
    mesh.target("far").freeze()
    *_, last = peer.PeerDiagnosis(ControlPlaneOptions(mesh.url, mesh.scope), "far").checks()
    assert (last.name, last.status, "stopped" in last.remedy) == ("link", "failed", True)


def test_wrong_bytes_fail_the_read_and_the_doctors_agent_joins_no_topology(mesh, monkeypatch):
    monkeypatch.setattr(peer, "pattern_of", lambda run: pattern_of(f"not {run}"))
    mesh.agent("far")
    with ctrlplane.Client(mesh.url, mesh.scope) as client:
        client.apply_topology({"links": [{"kind": "full-mesh"}]})
        for check in peer.PeerDiagnosis(ControlPlaneOptions(mesh.url, mesh.scope), "far").checks():
            assert client.topology_status()["rules"][0]["selected"] == 1
            assert (check.status == "failed") == (check.name == "read")


def test_an_absent_peer(mesh):
    assert "there is no agent 'far'" in error_of("doctor", "far", *flags_for(mesh))


def test_a_peer_with_no_transport_in_common(mesh, monkeypatch):
    mesh.agent("far", transports=["tcp"])
    monkeypatch.setenv("MESHRDMA_TRANSPORTS", "local")
    assert "no transport works" in error_of("doctor", "far", *flags_for(mesh))


def test_a_wrong_token():
    with ctrlplane.embedded(token="the-right-one") as ctrl:
        line = error_of("doctor", "--url", ctrl.url, "--token", "the-wrong-one")
    assert "token" in line
    assert "the-wrong-one" not in line


def test_a_build_without_the_rdma_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "meshrdma._transports._rdma", None)
    check = next(host.checks())
    assert (check.name, check.status) == ("rdma module", "lacking")
    assert "libibverbs-dev" in check.remedy


@pytest.mark.parametrize(
    ("port", "status", "detail"),
    [
        (Port(1, "RoCE", "ACTIVE", 1024, 0, "fe80::1", 3, "RoCE v2"), "ok", "GID 3 is fe80::1"),
        (Port(1, "IB", "DOWN", 4096), "lacking", "DOWN IB, MTU 4096, no GID"),
    ],
)
def test_ports_are_described(monkeypatch, port, status, detail):
    device = devices.Device(Nic("nic0", "rdma", "AVAILABLE", [port]))
    monkeypatch.setattr(devices, "discover", lambda wanted: [device])
    check = next(check for check in host.checks() if check.name == "device nic0 port 1")
    assert check.status == status
    assert detail in check.detail


def test_a_refused_token_fails_it_however_the_url_was_given(monkeypatch):
    with ctrlplane.embedded(token="right") as ctrl:
        monkeypatch.setenv("MESHRDMA_CTRL_URL", ctrl.url)
        assert "refused the token" in error_of("doctor", "--token", "wrong")
