"""Notifications, immediates and messages, as far as they depend on the transport."""

import numpy as np
import pytest

from meshrdma import OutOfBounds, PeerUnavailable, TransferCancelled
from tests.conformance.pair import KIB, MIB, assert_same
from tests.support.mesh import random_bytes
from tests.support.waiting import DEADLINE


def payloads_at(target, count):
    return target.run(
        lambda it: [it.agent.next_notification().wait(DEADLINE).payload for _ in range(count)]
    )


@pytest.mark.parametrize("signal", ["notification", "immediate"])
def test_all_of_a_write_has_landed_when_its_signal_arrives(pair, signal):
    regions, me = pair.regions(6 * MIB), pair.agent.alias
    name = regions.name

    def look_at_once(it):
        arrival = it.agent.imm_recv(me) if signal == "immediate" else it.agent.next_notification()
        result = arrival.wait(DEADLINE)
        return it.tensors[name][::-1].copy()[::-1], result

    pair.target.begin(look_at_once)
    whole = regions.assignments([(0, 0, 6 * MIB)])
    if signal == "immediate":
        transfer, expected = pair.agent.write_with_imm(pair.peer, whole, 2**32 - 1), 2**32 - 1
    else:
        remote = pair.agent.remote(pair.peer, name)
        transfer, expected = remote.write(regions.bytes_here, notify=b"here"), (me, b"here")
    seen, result = pair.target.finish()
    transfer.wait(DEADLINE)
    assert result == expected
    regions.expect("write", [(0, 0, 6 * MIB)])
    regions.verify()
    assert_same(seen, pair.target.contents(name), "the memory when the signal came")


def test_notifications_keep_their_order_whatever_their_transfers_take(pair):
    regions = pair.regions(4 * MIB)
    remote, here = pair.agent.remote(pair.peer, regions.name), regions.bytes_here
    transfers = [
        remote[MIB:].read(here[MIB:], notify=b"large"),
        remote[:8].write(here[:8], notify=b"small"),
        pair.agent.notify(pair.peer, b"bare"),
        remote[:0].read(notify=b"empty"),
        pair.agent.read_many(
            regions.local,
            regions.remote,
            local_offsets=[9],
            remote_offsets=[9],
            lengths=1,
            notify=b"",
        ),
    ]
    for transfer in transfers:
        transfer.wait(DEADLINE)
    arrived = pair.target.run(lambda it: [each.payload for each in it.agent.poll_notifications()])
    assert arrived == [b"large", b"small", b"bare", b"empty", b""]


def test_a_cancelled_transfer_sends_no_notification_and_holds_up_none(pair, op):
    regions, offsets = pair.regions(MIB), np.zeros(20_000, np.int64)
    endless = getattr(pair.agent, f"{op}_many")(
        regions.local,
        regions.remote,
        local_offsets=offsets,
        remote_offsets=offsets,
        lengths=MIB,
        notify=b"never",
    )
    behind = pair.agent.notify(pair.peer, b"behind")
    assert endless.cancel()
    assert isinstance(endless.exception(DEADLINE), TransferCancelled)
    behind.wait(DEADLINE)
    assert payloads_at(pair.target, 1) == [b"behind"]


def test_messages_of_any_size_arrive_in_order_though_sent_before_their_recv(pair):
    sizes, me = [0, 1, 3 * MIB + 1, 70 * KIB, MIB, MIB + 1, 5], pair.agent.alias
    sends = [pair.agent.send(pair.peer, random_bytes(size, size)) for size in sizes]

    def receive_all(it):
        buffers = [np.zeros(size + 9, np.uint8) for size in sizes]
        recvs = [it.agent.recv(me, buffer) for buffer in buffers]
        return [recv.wait(DEADLINE) for recv in recvs], buffers

    counts, buffers = pair.target.run(receive_all)
    assert counts == sizes
    for size, buffer, send in zip(sizes, buffers, sends, strict=True):
        assert_same(buffer, np.append(random_bytes(size, size), np.zeros(9, np.uint8)))
        assert send.wait(DEADLINE) is None


@pytest.mark.parametrize("size", [100, 2 * MIB])
def test_a_recv_that_is_too_small_loses_nothing(pair, size):
    me, buffer = pair.agent.alias, np.zeros(size, np.uint8)
    pair.target.begin(lambda it: it.agent.send(me, random_bytes(size, 0)).wait(DEADLINE))
    with pytest.raises(OutOfBounds, match=f"{size} bytes.* {size - 1}"):
        pair.agent.recv(pair.peer, buffer[1:]).wait(DEADLINE)
    assert not buffer.any()
    assert pair.agent.recv(pair.peer, buffer).wait(DEADLINE) == size
    pair.target.finish()
    assert_same(buffer, random_bytes(size, 0))


def test_a_dead_peer_ends_every_wait_on_it_but_its_messages_remain(mesh):
    pair = mesh.pair(timeout=10 * DEADLINE)
    agent, peer, me = pair.agent, pair.peer, pair.agent.alias
    pair.target.run(lambda it: it.agent.notify(me, b"last words").wait(DEADLINE))
    pair.target.run(lambda it: it.agent.send(me, b"bye").wait(DEADLINE))
    pending = [agent.imm_recv(peer), agent.send(peer, np.zeros(2 * MIB, np.uint8))]
    pair.target.kill()
    for transfer in pending:
        assert isinstance(transfer.exception(DEADLINE), PeerUnavailable)
    assert agent.poll_notifications() == [(peer, b"last words")]
    assert agent.recv(peer, bytearray(3)).wait(DEADLINE) == 3
    with pytest.raises(PeerUnavailable, match=peer):
        agent.recv(peer, bytearray(3)).wait(DEADLINE)
