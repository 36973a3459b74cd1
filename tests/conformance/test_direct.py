"""Links by contact, on each transport."""

import numpy as np
import pytest

from meshrdma import PeerUnavailable
from meshrdma._testing import Hooks
from tests.support.waiting import DEADLINE, eventually

# No test here may end by an agent's timeout.
OPTIONS = {"token": "shared", "host": "127.0.0.1", "timeout": 10 * DEADLINE}


@pytest.mark.parametrize("member", ["neither", "dialler", "acceptor"])
def test_both_ends_use_a_link_by_contact_and_repair_it(mesh, ctrl_url, member):
    options = OPTIONS if member == "neither" else {}
    mesh.url = ctrl_url if member == "dialler" else None
    agent = mesh.agent(**options)
    mesh.url = ctrl_url if member == "acceptor" else None
    target = mesh.target(**options)
    theirs, ours = target.register("data", 300_000), np.arange(1000)
    agent.register_tensor("ours", ours)

    connection = agent.connect_to(target.contact)
    peer = connection.peer_alias
    data = agent.remote(peer, "data")
    assert (peer, connection.transport) == (target.alias, mesh.transport)
    assert np.array_equal(data.read(notify=b"hello").wait(DEADLINE), theirs)

    def answer(it):
        sender = it.agent.next_notification().wait(DEADLINE).peer
        it.agent.send(sender, it.agent.remote(sender, "ours").read().wait(DEADLINE)).wait(DEADLINE)

    target.run(answer)
    agent.recv(peer, echo := np.zeros_like(ours)).wait(DEADLINE)
    assert np.array_equal(echo, ours)

    Hooks(agent).break_link(peer)
    eventually(connection.is_connected, "the repair")
    data[:5].write(np.full(5, 7, np.uint8)).wait(DEADLINE)
    assert target.contents("data")[:5].tolist() == [7] * 5


def test_a_killed_peer_fails_at_once_and_its_next_run_gets_another_alias(mesh):
    mesh.url = None
    agent, first = mesh.agent(**OPTIONS), mesh.target("prefill", **OPTIONS)
    first.register("data", 1000, seed=1)
    old_contact = first.contact
    connection = agent.connect_to(old_contact)
    old = agent.remote("prefill", "data")
    first.kill()
    for transfer in (old.read, lambda: agent.remote_async("prefill", "other")):
        assert isinstance(transfer().exception(DEADLINE), PeerUnavailable)
    with pytest.raises(PeerUnavailable, match="nothing listens"):
        connection.wait(DEADLINE)

    second = mesh.target("prefill", **OPTIONS)
    expected = second.register("data", 1000, seed=2)
    peer = agent.connect_to(second.contact).peer_alias
    new = agent.remote(peer, "data")
    new.read().wait(DEADLINE)  # On rdma, the first staged transfer replaces the link.
    link = Hooks(agent).peers()[peer].link
    with pytest.raises(PeerUnavailable, match="nothing listens"):
        agent.remote(agent.connect_to(old_contact).peer_alias, "data")
    with pytest.raises(PeerUnavailable, match="nothing listens"):
        old.read().wait(DEADLINE)
    assert connection.state == "failed"
    assert np.array_equal(new.read().wait(DEADLINE), expected)
    assert Hooks(agent).peers()[peer].link == link
