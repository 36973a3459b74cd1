"""Which links `encrypt` covers on one host."""

import numpy as np
import pytest

from meshrdma._base import network


@pytest.mark.parametrize(
    ("dialler", "acceptor", "expected"),
    [(None, None, "none"), (True, False, "all"), (False, True, "all"), (False, None, "none")],
)
def test_one_end_can_ask_for_encryption_over_loopback(mesh, dialler, acceptor, expected):
    owner = mesh.agent("owner", transports=["tcp"], encrypt=acceptor)
    reader = mesh.agent("reader", transports=["tcp"], encrypt=dialler)
    owner.register_tensor("x", data := np.arange(100_000))
    assert np.array_equal(reader.remote("owner", "x").read().wait(), data)
    assert reader.connect_to("owner").wait().encryption == expected
    assert owner.connect_to("reader").wait().encryption == expected


def test_shared_memory_is_never_encrypted(mesh):
    mesh.agent("owner", encrypt=True)
    connection = mesh.agent("reader", encrypt=True).connect_to("owner").wait()
    assert (connection.transport, connection.encryption) == ("local", "none")


def test_tcp_lanes_are_encrypted_beside_a_unix_control_socket(mesh):
    owner = mesh.agent("owner", transports=["tcp", "local"], encrypt=True)
    reader = mesh.agent("reader", transports=["tcp", "local"])
    owner.register_tensor("x", data := np.arange(100_000))
    assert np.array_equal(reader.remote("owner", "x").read().wait(), data)
    connection = reader.connect_to("owner").wait()
    assert (connection.transport, connection.encryption) == ("tcp", "all")


def test_the_argument_overrides_the_environment(mesh, monkeypatch):
    monkeypatch.setenv("MESHRDMA_ENCRYPT", "1")
    mesh.agent("owner", transports=["tcp"], encrypt=False)
    assert mesh.agent("a", encrypt=False).connect_to("owner").wait().encryption == "none"
    assert mesh.agent("b").connect_to("owner").wait().encryption == "all"


def test_a_setting_that_is_no_bool_is_refused(mesh, monkeypatch):
    with pytest.raises(TypeError, match="encrypt"):
        mesh.agent(encrypt="")
    monkeypatch.setenv("MESHRDMA_ENCRYPT", "off")
    with pytest.raises(ValueError, match="MESHRDMA_ENCRYPT"):
        mesh.agent()


def test_ends_that_cannot_tell_loopback_from_a_tunnel_encrypt(mesh, monkeypatch):
    monkeypatch.setattr(network, "loopback_id", lambda: "")  # as where /proc is hidden
    mesh.agent("owner", transports=["tcp"])
    assert mesh.agent(transports=["tcp"]).connect_to("owner").wait().encryption == "all"
