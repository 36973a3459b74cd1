"""A declared connection gets a link, whichever side asks and whenever the peer starts."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from meshrdma import PeerUnavailable
from meshrdma._testing import Hooks
from tests.agent.support import check_reads, closed_port, fetch
from tests.support.mesh import Mesh
from tests.support.waiting import DEADLINE, eventually

over_tcp = pytest.mark.parametrize("mesh", ["tcp"], indirect=True)  # "local" dials no port.


@pytest.fixture(params=["local", "tcp"])
def mesh(request, ctrl_url):
    with Mesh(ctrl_url, request.param) as mesh:
        yield mesh


def test_one_side_asking_connects_both(mesh):
    asker, asked = mesh.agent("asker"), mesh.agent("asked")
    assert asker.query_connection("asked") is None
    assert asker.get_connections() == {}
    connection = asker.connect_to("asked")
    assert connection.wait(DEADLINE) is connection
    assert (connection.state, connection.peer_alias) == ("connected", "asked")
    assert (connection.local_nic, connection.remote_nic) == ("lo", "lo")
    assert asker.query_connection("asked") == asker.connect_to("asked") == connection
    assert asker.get_connections() == {"asked": {"asked": connection}}
    reverse = eventually(lambda: asked.query_connection("asker")).wait(DEADLINE)
    assert reverse.transport == connection.transport == mesh.transport
    check_reads(asked, asker)


def test_a_first_declaration_is_seen_before_the_event_loop_has_taken_it(mesh):
    asker, asked, may_go_on = mesh.agent(), mesh.agent("asked"), threading.Event()
    Hooks(asker).post_to_event_loop(lambda: may_go_on.wait(DEADLINE))
    connection = asker.connect_to("asked")
    assert connection.state == "connecting"
    assert asker.get_connections() == {"asked": {"asked": connection}}
    assert "asked" not in Hooks(asker).peers()
    may_go_on.set()
    check_reads(asker, asked)
    asker.disconnect("asked")
    assert connection.state == "disconnected"


def test_both_sides_may_ask_at_once_again_and_again(mesh):
    agents, barrier = [mesh.agent(), mesh.agent()], threading.Barrier(2, timeout=DEADLINE)

    def reconnect(agent, other):
        for _ in range(15):
            barrier.wait()
            connection = agent.connect_to(other.alias)
            barrier.wait()
            connection.wait(DEADLINE)
            check_reads(agent, other)
            barrier.wait()
            agent.disconnect(other.alias)

    with ThreadPoolExecutor(2) as pool:
        outcomes = [pool.submit(reconnect, *ends) for ends in (agents, agents[::-1])]
    assert [outcome.exception() for outcome in outcomes] == [None, None]


def test_the_peer_may_start_later(mesh):
    agent = mesh.agent()
    connection = agent.connect_to("late")
    with pytest.raises(TimeoutError, match=r"'late'.*check the spelling") as timeout:
        connection.wait(0.05)
    assert isinstance(timeout.value, PeerUnavailable)
    assert (connection.state, connection.transport) == ("connecting", None)
    late = mesh.agent("late")
    eventually(connection.is_connected, "the link")
    check_reads(agent, late)


def test_first_use_connects(mesh):
    agent, owner = mesh.agent(), mesh.agent()
    landing = bytearray(5)
    agent.register_tensor("word", landing)
    owner.register_tensor("word", bytearray(b"hello"))
    agent.read(owner.alias, [("word", 0, 0, 5)]).wait(DEADLINE)
    assert landing == b"hello"
    assert agent.query_connection(owner.alias).is_connected()


def test_first_use_of_a_peer_that_never_starts_fails_after_the_timeout(mesh):
    with pytest.raises(PeerUnavailable, match="'nobody' after 1 s"):
        mesh.agent(timeout=1).get_handle("anything", "nobody")


@over_tcp
@pytest.mark.parametrize("asker", ["open", "walled"])
def test_one_diallable_side_is_enough_whoever_asks(mesh, asker):
    port = mesh.enter_context(closed_port())
    agents = {
        "open": mesh.agent("open"),
        "walled": mesh.agent("walled", advertise=f"127.0.0.1:{port}"),
    }
    agent = agents.pop(asker)
    (other,) = agents.values()
    agent.connect_to(other.alias).wait(DEADLINE)
    check_reads(agent, other)
    check_reads(other, agent)


@over_tcp
def test_first_use_reaches_a_peer_that_cannot_be_dialled_even_after_a_restart(mesh):
    agent, address = mesh.agent(), f"127.0.0.1:{mesh.enter_context(closed_port())}"
    for _ in range(2):
        with mesh.agent("walled", advertise=address) as walled:
            check_reads(agent, walled)


@over_tcp
def test_when_neither_can_be_dialled_the_error_names_the_address(mesh):
    port = mesh.enter_context(closed_port())
    agent, other = (mesh.agent(advertise=f"127.0.0.1:{port}") for _ in range(2))
    with pytest.raises(PeerUnavailable, match=f"127.0.0.1 port {port}"):
        agent.connect_to(other.alias).wait(1)


def test_a_connection_heals_when_the_peer_returns(mesh):
    agent, first = mesh.agent(), mesh.agent("peer")
    connection = agent.connect_to("peer").wait(DEADLINE)
    first.shutdown()
    eventually(lambda: connection.state == "connecting", "the loss of the link")
    second = mesh.agent("peer")
    eventually(connection.is_connected, "the new link")
    check_reads(agent, second)


def test_disconnect_unlists_the_connection_and_refuses_only_that_run(mesh):
    agent, first = mesh.agent(), mesh.agent("peer")
    connection = agent.connect_to("peer").wait(DEADLINE)
    agent.disconnect("peer")
    assert agent.query_connection("peer") is None
    assert agent.get_connections() == {}
    with pytest.raises(PeerUnavailable, match="connect_to"):
        connection.wait(DEADLINE)
    first.shutdown()
    check_reads(mesh.agent("peer"), agent)


def test_disconnect_refuses_a_peer_that_was_never_linked(mesh):
    agent, unwanted = mesh.agent(), mesh.agent()
    agent.register_tensor("private", np.zeros(1))
    agent.disconnect(unwanted.alias)
    with pytest.raises(PeerUnavailable, match="connect_to"):
        unwanted.connect_to(agent.alias).wait(1)


def test_eight_agents_in_one_process_form_a_full_mesh(mesh):
    agents = [mesh.agent(f"rank-{rank}") for rank in range(8)]
    for agent in agents:
        agent.register_tensor("name", agent.alias.encode(), "r")
    pairs = list(itertools.permutations(agents, 2))
    for connection in [agent.connect_to(other.alias) for agent, other in pairs]:
        connection.wait(DEADLINE)
    for agent, other in pairs:
        assert fetch(agent, other, "name") == other.alias.encode()
    assert [len(agent.get_connections()) for agent in agents] == [7] * 8
