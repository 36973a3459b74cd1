"""Transfers end properly when a peer dies, leaves, restarts or disconnects."""

import pytest

from meshrdma import MeshError, PeerUnavailable, StaleRegion
from tests.conformance.pair import KIB, MIB, Pair
from tests.support.waiting import DEADLINE, eventually

LONG_TIMEOUT = 10 * DEADLINE  # With this, only noticing the peer's death can end a transfer.


def test_a_dead_peer_fails_pending_and_new_transfers_and_no_others(mesh):
    pair = mesh.pair(timeout=LONG_TIMEOUT)
    bystander = Pair(mesh, pair.agent, mesh.target())
    bystander.connect()
    busy, idle = pair.regions(MIB), pair.regions(100)
    pending = [busy.submit_endless(op) for op in ("read", "write")]
    pair.target.kill()
    for transfer in pending:
        with pytest.raises(PeerUnavailable, match=pair.peer):
            transfer.wait(DEADLINE)
    for op in ("read", "write"):
        with pytest.raises(PeerUnavailable, match=pair.peer):
            idle.move(op, [(0, 0, 100)])
    assert not pair.connection.is_connected()
    bystander.check_usable()
    idle.verify_here()


def test_once_shutdown_returns_a_hammering_peer_touches_no_byte(mesh):
    regions = mesh.pair(timeout=LONG_TIMEOUT).regions(MIB)
    with regions.hammering("write") as outcome:
        regions.refill_there(after=lambda it: it.agent.shutdown())
        assert isinstance(outcome.exception(DEADLINE), PeerUnavailable)
    regions.verify()


def test_shutting_down_ends_its_own_pending_transfers(mesh):
    regions = mesh.pair().regions(MIB)
    transfer = regions.submit_endless("read")
    regions.await_whole_copy("read")
    regions.agent.shutdown()
    regions.refill_here()
    with pytest.raises(MeshError, match="shut down"):
        transfer.wait(0)
    regions.verify()


def test_after_a_restart_handles_are_stale_and_names_resolve_afresh(mesh):
    pair = mesh.pair()
    regions = pair.regions(100)
    regions.move("read", [(0, 0, 50)])
    pair.target.kill()
    pair.target = mesh.target(pair.peer, replace=True)
    regions.register_remote(100)
    eventually(pair.connection.is_connected, "the healing of the connection")
    for op in ("read", "write"):
        with pytest.raises(StaleRegion, match="restarted"):
            regions.move(op, [(0, 0, 100)])
    regions.verify()
    pair.agent.read(pair.peer, [(regions.name, 0, 0, 100)]).wait(DEADLINE)
    regions.expect("read", [(0, 0, 100)])
    regions.verify()
    assert pair.connection.transport == mesh.transport


@pytest.mark.parametrize("size", [KIB, MIB])
def test_once_disconnect_returns_a_hammering_peer_is_refused_until_connect_to(mesh, op, size):
    pair = mesh.pair()
    regions, me = pair.regions(size), pair.agent.alias
    with regions.hammering(op) as outcome:
        regions.refill_there(after=lambda it: it.agent.disconnect(me))
        assert isinstance(outcome.exception(DEADLINE), PeerUnavailable)
    pair.agent.connect_to(pair.peer)  # Only the end that disconnected can lift the refusal.
    with pytest.raises(PeerUnavailable, match="connect_to"):
        regions.move(op, [(0, 0, size)])
    regions.verify()

    pair.target.run(lambda it: it.agent.connect_to(me).wait(DEADLINE).state)
    regions.move(op, [(0, 0, size)])
    regions.verify()


def test_disconnect_ends_its_callers_transfers_too_until_connect_to(mesh):
    pair = mesh.pair()
    regions = pair.regions(MIB)
    transfer = regions.submit_endless("read")
    regions.await_whole_copy("read")
    pair.agent.disconnect(pair.peer)
    regions.refill_here()
    assert isinstance(transfer.exception(DEADLINE), PeerUnavailable)
    assert pair.connection.state == "disconnected"
    with pytest.raises(PeerUnavailable, match="connect_to"):
        regions.move("write", [(0, 0, MIB)])
    with pytest.raises(PeerUnavailable, match="connect_to"):
        pair.agent.get_handle(regions.name, pair.peer)
    regions.verify()

    pair.connect()
    regions.move("write", [(0, 0, MIB)])
    regions.verify()
