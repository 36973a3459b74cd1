"""Starting an agent: the control plane, names, tokens and settings."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import ctrlplane
import meshrdma
from meshrdma import AliasInUse, AuthError, ControlPlaneError, MeshError, TransportUnavailable
from tests.agent.support import check_reads, closed_port, fetch, record_of
from tests.support.mesh import Mesh
from tests.support.waiting import DEADLINE, eventually


def test_an_unreachable_control_plane_is_named_once_the_timeout_is_over():
    with closed_port() as port:
        began = time.monotonic()
        with pytest.raises(ControlPlaneError, match=f"127.0.0.1:{port}.*ctrlplane serve"):
            meshrdma.start_peer_agent(f"http://127.0.0.1:{port}", timeout=0.3)
    assert time.monotonic() - began >= 0.3


def test_calling_the_class_starts_an_agent(ctrl_url):
    with meshrdma.PeerAgent(ctrl_url, alias="a", scope="by-class", timeout=7) as agent:
        assert (agent.list_agents(), agent.timeout) == (["a"], 7)
        assert agent.list_mem_keys(peer_alias="a") == []


def test_start_up_waits_for_a_late_control_plane():
    with ThreadPoolExecutor(1) as thread:
        with socket.create_server(("127.0.0.1", 0)) as not_ready:
            port = not_ready.getsockname()[1]
            starting = thread.submit(
                meshrdma.start_peer_agent, f"http://127.0.0.1:{port}", "early", timeout=DEADLINE
            )
            not_ready.settimeout(DEADLINE)
            not_ready.accept()[0].close()  # The agent's first attempt has now failed.
        with ctrlplane.embedded(port=port), starting.result(DEADLINE) as agent:
            assert agent.list_agents() == ["early"]


@pytest.mark.parametrize("token", [None, "not-the-token"])
def test_the_control_plane_refuses_a_wrong_token_and_no_message_quotes_one(token):
    with ctrlplane.embedded(token="the-real-one") as ctrl, Mesh(ctrl.url) as mesh:
        with pytest.raises(AuthError, match="token") as refusal:
            mesh.agent("stranger", token=token)
        assert "the-real-one" not in str(refusal.value)
        assert "not-the-token" not in str(refusal.value)
        assert mesh.agent("member", token="the-real-one").list_agents() == ["member"]


def test_agents_with_different_tokens_do_not_link(mesh):
    owner, stranger = mesh.agent(token="one"), mesh.agent(token="other")
    owner.register_tensor("secret", bytearray(b"secret"))
    connection = stranger.connect_to(owner.alias)
    with pytest.raises(AuthError, match="MESHRDMA_TOKEN"):
        connection.wait(DEADLINE)
    assert connection.state == "failed"
    with pytest.raises(AuthError):
        fetch(stranger, owner, "secret")
    check_reads(mesh.agent(token="one"), owner)
    check_reads(stranger, mesh.agent(token="other"))


def test_unnamed_agents_get_distinct_aliases(mesh):
    agents = [mesh.agent() for _ in range(3)]
    assert sorted(agents[0].list_agents()) == sorted({agent.alias for agent in agents})
    assert len(agents[0].list_agents()) == 3


def test_a_live_agent_keeps_its_alias(mesh):
    occupant = mesh.agent("taken")
    with pytest.raises(AliasInUse, match=r"'taken'.*replace=True"):
        mesh.agent("taken")
    check_reads(mesh.agent(), occupant)


def test_an_alias_is_free_once_shutdown_returns(mesh):
    mesh.agent("reused").shutdown()
    assert mesh.agent("reused").list_agents() == ["reused"]


def test_replace_takes_the_alias_and_stops_the_agent_that_had_it(mesh):
    old, reader = mesh.agent("name"), mesh.agent()
    old.register_tensor("who", bytearray(b"old"))
    assert fetch(reader, old, "who") == b"old"
    stale = reader.get_handle("who", "name")
    new = mesh.agent("name", replace=True)
    new.register_tensor("who", bytearray(b"new"))

    def is_evicted():
        try:
            old.list_mem_keys()
        except AliasInUse:
            return True

    eventually(is_evicted, "the eviction")
    eventually(lambda: reader.get_handle("who", "name") is not stale, "the new run's handle")
    assert fetch(reader, new, "who") == b"new"
    old.shutdown()
    assert reader.list_mem_keys("name") == ["who"]


def test_scopes_hide_agents_from_each_other_and_may_share_an_alias(mesh):
    here, elsewhere = mesh.agent("same"), mesh.agent("same", scope=f"{mesh.scope}-2")
    mesh.agent("neighbour")
    assert sorted(here.list_agents()) == ["neighbour", "same"]
    assert elsewhere.list_agents() == ["same"]
    assert elsewhere.get_resource("neighbour") is None
    with pytest.raises(meshrdma.PeerUnavailable, match="no agent in scope"):
        elsewhere.connect_to("neighbour").wait(0.1)


def test_the_environment_gives_the_url_token_and_transports(monkeypatch):
    with ctrlplane.embedded(token="from-env") as ctrl:
        monkeypatch.setenv("MESHRDMA_CTRL_URL", ctrl.url)
        monkeypatch.setenv("MESHRDMA_TOKEN", "from-env")
        monkeypatch.setenv("MESHRDMA_TRANSPORTS", "tcp, local")
        with meshrdma.start_peer_agent() as agent:
            assert agent.get_resource()["transports"] == ["tcp", "local"]


def test_arguments_beat_the_environment(monkeypatch):
    with ctrlplane.embedded(token="given") as ctrl, closed_port() as port:
        monkeypatch.setenv("MESHRDMA_CTRL_URL", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("MESHRDMA_TOKEN", "from-env")
        monkeypatch.setenv("MESHRDMA_TRANSPORTS", "tcp")
        with meshrdma.start_peer_agent(
            nanoctrl_url=ctrl.url, token="given", transports=["local"]
        ) as agent:
            assert agent.get_resource()["transports"] == ["local"]


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("MESHRDMA_TRANSPORTS", "pigeon"),
        ("MESHRDMA_PROGRESS_THREADS", "many"),
        ("MESHRDMA_PROGRESS_THREADS", "0"),
        ("MESHRDMA_BUSY_POLL", "yes"),
    ],
)
def test_a_bad_setting_in_the_environment_is_named(mesh, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=variable):
        mesh.agent()


@pytest.mark.parametrize(
    ("argument", "value", "error"),
    [
        ("alias", 7, TypeError),
        ("alias", "", ValueError),
        ("alias", "two\nlines", ValueError),
        ("scope", 7, TypeError),
        ("labels", ["role"], TypeError),
        ("device", [7], TypeError),
        ("transports", [], ValueError),
        ("transports", ["pigeon"], ValueError),
        ("port", 65536, ValueError),
        ("port", "80", TypeError),
        ("token", b"bytes", TypeError),
        ("timeout", 0, ValueError),
        ("timeout", float("nan"), ValueError),
        ("timeout", None, TypeError),
        ("nanoctrl_url", "http://127.0.0.1:0", ValueError),
    ],
)
def test_a_bad_argument_is_named(mesh, argument, value, error):
    with pytest.raises(error, match=argument):
        mesh.agent(**{argument: value})


def test_a_malformed_address_to_advertise_is_refused(mesh):
    with pytest.raises(ValueError, match="HOST:PORT"):
        mesh.agent(advertise="127.0.0.1:port")


def test_an_agent_with_no_working_transport_does_not_start(mesh):
    with pytest.raises(TransportUnavailable, match="rdma: "):
        mesh.agent(transports=["rdma"], device="lo")  # Naming "lo" leaves the agent no RDMA device.


def test_a_misspelt_device_is_an_error_and_no_reason_to_fall_back(mesh):
    with pytest.raises(TransportUnavailable, match="no RDMA device 'mlx5_typo'"):
        mesh.agent(device="mlx5_typo")


def test_a_port_in_use_is_named_and_is_free_again_after_shutdown(mesh):
    occupant, reader = mesh.agent(), mesh.agent(transports=["tcp"])
    port = record_of(occupant).contact.port
    check_reads(reader, occupant)
    with pytest.raises(MeshError, match=f"port {port}.*pass another"):
        mesh.agent(port=port)
    occupant.shutdown()
    successor = mesh.agent(port=port)
    assert record_of(successor).contact.port == port
    check_reads(reader, successor)
