"""What was submitted is delivered before an agent leaves, or the program is told."""

import numpy as np
import pytest

import meshrdma
from meshrdma import DeliveryError, MeshError, PeerUnavailable
from tests.conformance.pair import MIB, assert_same
from tests.support.mesh import random_bytes
from tests.support.waiting import DEADLINE, IN_LAB, eventually

SIZE = (4 if IN_LAB else 64) * MIB
SHORT = 8 if IN_LAB else 0.7


def test_leaving_finishes_writes_sends_and_notifications(mesh):
    pair = mesh.pair()
    regions, me = pair.regions(SIZE), pair.agent.alias

    def receive(it):
        it.agent.recv(me, message := np.zeros(3 * MIB, np.uint8)).wait(DEADLINE)
        payloads = [it.agent.next_notification().wait(DEADLINE).payload for _ in range(12)]
        return message, [payload[:1] for payload in payloads]

    remote = pair.agent.remote(pair.peer, regions.name)
    pair.target.begin(receive)
    with pair.agent:
        remote.write(regions.bytes_here, notify=b"w")
        pair.agent.send(pair.peer, random_bytes(3 * MIB, 0))
        for index in range(11):  # This is more than the receiver will hold.
            pair.agent.notify(pair.peer, bytes([index]) * MIB)
    message, firsts = pair.target.finish()
    assert_same(message, random_bytes(3 * MIB, 0))
    assert firsts == [b"w", *(bytes([index]) for index in range(11))]
    regions.expect("write", [(0, 0, SIZE)])
    regions.verify()


def test_leaving_waits_for_a_link_that_is_not_up_yet(mesh):
    agent, target = mesh.agent(), mesh.target()
    agent.notify(target.alias, b"bye")
    agent.shutdown()
    assert target.run(lambda it: it.agent.poll_notifications()) == [(agent.alias, b"bye")]


def test_leaving_waits_beyond_the_timeout_while_there_is_progress(mesh):
    pair = mesh.pair(timeout=SHORT)
    me, count = pair.agent.alias, 4

    def receive_slowly(it):
        for _ in range(count):
            it.agent.wait_stopped(SHORT / 3)
            it.agent.recv(me, bytearray(MIB + 1)).wait(DEADLINE)

    pair.target.begin(receive_slowly)
    sends = [pair.agent.send(pair.peer, bytes(MIB + 1)) for _ in range(count)]
    pair.agent.shutdown()
    pair.target.finish()
    assert [send.exception(0) for send in sends] == [None] * count


def test_what_nobody_takes_is_raised_with_the_peer_and_the_count(mesh):
    pair = mesh.pair(timeout=SHORT)
    for _ in range(5):
        pair.agent.notify(pair.peer, bytes(MIB))  # Three fit in the receiver's window.
    pair.agent.send(pair.peer, bytes(2 * MIB))
    pair.agent.notify("absent", b"").add_done_callback(lambda _: None)
    with pytest.raises(DeliveryError, match=f"3 to peer '{pair.peer}'") as caught:
        pair.agent.shutdown()
    assert caught.value.undelivered == {pair.peer: 3, "absent": 1}
    pair.agent.shutdown()


@pytest.mark.parametrize("is_one_seen", [False, True])
def test_earlier_failures_are_raised_unless_the_program_has_seen_one(mesh, is_one_seen, caplog):
    pair = mesh.pair()
    regions = pair.regions(MIB)
    first, cancelled, _ = (regions.submit_endless("write") for _ in range(3))
    regions.submit_endless("write")
    regions.submit_endless("read")
    cancelled.cancel()
    pair.target.kill()
    eventually(lambda: sum(pair.agent.stats()["errors"].values()) == 5, "the end of them all")
    if is_one_seen:
        assert isinstance(first.exception(), PeerUnavailable)
        pair.agent.shutdown()
        assert f"lost 2 to peer '{pair.peer}'" in caplog.text
    else:
        with pytest.raises(DeliveryError) as caught:
            pair.agent.shutdown()
        assert caught.value.undelivered == {pair.peer: 3}


def test_a_failure_is_raised_if_it_was_only_waited_for_or_came_after_one_that_was_seen(mesh):
    pair = mesh.pair()
    assert pair.agent.send(pair.peer, bytes(2 * MIB), timeout=0.01).exception(DEADLINE)
    assert meshrdma.wait([pair.agent.send(pair.peer, bytes(2 * MIB), timeout=0.01)], DEADLINE)[0]
    with pytest.raises(DeliveryError) as caught:
        pair.agent.shutdown()
    assert caught.value.undelivered == {pair.peer: 1}


@pytest.mark.parametrize("error", [KeyboardInterrupt(), ZeroDivisionError(), SystemExit(1)])
def test_an_exception_that_leaves_the_block_cancels_at_once(mesh, error, caplog):
    pair = mesh.pair(timeout=10 * DEADLINE)
    transfers = [pair.regions(MIB).submit_endless("write")]
    transfers.append(pair.agent.send(pair.peer, bytes(2 * MIB)))
    with pytest.raises(type(error)), pair.agent:
        raise error
    assert f"2 to peer '{pair.peer}'" in caplog.text
    assert all(isinstance(transfer.exception(0), MeshError) for transfer in transfers)
