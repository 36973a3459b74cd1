"""A leased transfer succeeds only within its lease, and no write lands once the lease is over."""

import ctypes
import functools
import os
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from meshrdma import (
    LeaseExpired,
    PeerUnavailable,
    StaleRegion,
    TransferCancelled,
    TransferTimeout,
)
from meshrdma._testing import Hooks
from tests.conformance.pair import KIB, MIB, assert_same, examples
from tests.conformance.test_deadlines import LONG_TIMEOUT, SHORT
from tests.support.mesh import random_bytes
from tests.support.waiting import DEADLINE, IN_LAB, eventually


def lend(target, seconds=LONG_TIMEOUT):
    """Make the target lend, keep the lease as `it.lease`, and return its id."""

    def lend(it):
        it.lease = it.agent.lend(seconds)
        return it.lease.id

    return target.run(lend)


def revoke(it):
    it.lease.revoke()


def payloads(target):
    return target.run(lambda it: [each.payload for each in it.agent.poll_notifications()])


def whole(regions, op, **options):
    return regions.submit_many(op, [0], [0], regions.local.nbytes, **options)


def every_call(regions, op, lease):
    """Return each way to move a region's 64 bytes, as a call."""
    agent, peer, here = regions.agent, regions.peer, regions.bytes_here
    one, several = agent.remote(peer, regions.name), agent.remote(peer, [regions.name])
    blocks = {"local_blocks": range(64), "remote_blocks": range(64), "dim": 0}
    pieces = regions.assignments([(0, 0, 64)])
    calls = [
        lambda: getattr(one, op)(here, lease=lease),
        lambda: getattr(several, op)([here], lease=lease),
        lambda: getattr(one, f"{op}_blocks")(here, **blocks, lease=lease),
        lambda: getattr(several, f"{op}_blocks")([here], **blocks, lease=lease),
        lambda: getattr(agent, op)(peer, pieces, lease=lease),
        lambda: getattr(agent, op)(peer, iter([[regions.name, 0, 0, np.int8(64)]]), lease=lease),
        lambda: whole(regions, op, lease=lease),
    ]
    if op == "write":
        calls.append(lambda: agent.write_with_imm(peer, pieces, 5, lease=lease))
    return calls


def test_every_call_works_within_a_lease_and_fails_after_it(pair, op):
    regions, lease = pair.regions(64), lend(pair.target)
    for call in every_call(regions, op, lease):
        regions.refill_here()
        call().wait(DEADLINE)
        regions.expect(op, [(0, 0, 64)])
        regions.verify()
    if op == "write":
        assert pair.target.run(lambda it, a=pair.agent.alias: it.agent.imm_recv(a).wait(0)) == 5
    pair.target.run(revoke)
    regions.refill_here()
    for call in every_call(regions, op, lease):
        with pytest.raises(LeaseExpired, match=pair.peer):
            call().wait(DEADLINE)
    if op == "write":
        regions.verify()
        assert pair.target.run(lambda it, a=pair.agent.alias: it.agent.imm_recv(a).cancel())


@pytest.mark.parametrize("size", [8, 3 * MIB])
def test_the_notification_is_sent_only_if_the_lease_held(pair, op, size):
    regions, lease = pair.regions(size), lend(pair.target)
    whole(regions, op, lease=lease, notify=b"in time").wait(DEADLINE)
    regions.expect(op, [(0, 0, size)])
    regions.verify()
    pair.target.run(revoke)
    late = whole(regions, op, lease=lease, notify=b"late")
    pair.agent.notify(pair.peer, b"last").wait(DEADLINE)
    assert isinstance(late.exception(DEADLINE), LeaseExpired)
    assert payloads(pair.target) == [b"in time", b"last"]


def test_a_transfer_of_no_bytes_is_held_to_its_lease_too(pair, op):
    regions, lease = pair.regions(8), lend(pair.target)
    move_blocks = getattr(pair.agent.remote(pair.peer, regions.name), f"{op}_blocks")
    calls = [
        lambda: getattr(pair.agent, op)(pair.peer, [], lease=lease),
        lambda: regions.submit_many(op, [0], [0], 0, lease=lease),
        lambda: move_blocks(
            regions.bytes_here, local_blocks=[], remote_blocks=[], dim=0, lease=lease
        ),
    ]
    assert [call().exception(DEADLINE) for call in calls] == [None] * 3
    pair.target.run(revoke)
    assert [type(call().exception(DEADLINE)) for call in calls] == [LeaseExpired] * 3


def test_an_id_that_the_owner_never_gave_is_refused(pair, op):
    regions, real = pair.regions(8), lend(pair.target)
    near = real[:-1] + ("0" if real[-1] != "0" else "1")
    for lease in (secrets.token_hex(16), "0" * 32, near, pair.agent.lend(DEADLINE).id):
        assert isinstance(whole(regions, op, lease=lease).exception(DEADLINE), LeaseExpired)
    if op == "write":
        regions.verify()


def test_a_malformed_id_raises_at_the_call(pair, op):
    regions, real = pair.regions(64), lend(pair.target)
    wrong = dict.fromkeys(["", real[1:], real + "0", "g" * 32, "\ud800" * 32], ValueError)
    wrong |= dict.fromkeys([real.encode(), 7, pair.agent.lend(1)], TypeError)
    for lease, error in wrong.items():
        for call in every_call(regions, op, lease):
            with pytest.raises(error, match="the `id` of a Lease"):
                call()
    regions.verify()


def test_a_transfer_that_outlasts_its_lease_fails(pair, op):
    regions, lease = pair.regions(MIB), lend(pair.target)
    if op == "write":
        transfer = regions.submit_endless(op, lease=lease)
        regions.await_whole_copy(op)
        regions.refill_there(after=revoke)
    else:
        # Transfers of one size go in order, so the read waits until the lease has ended.
        offsets = np.zeros(4 if IN_LAB else 64, np.int64)
        copy = functools.partial(regions.submit_many, op, offsets, offsets, MIB)
        ahead = pair.agent.join([copy() for _ in range(1000)])
        transfer = copy(lease=lease)
        pair.target.run(revoke)
        assert ahead.cancel()
        ahead.exception(DEADLINE)
        regions.expect(op, [(0, 0, MIB)])
    assert isinstance(transfer.exception(DEADLINE), LeaseExpired)
    pair.check_usable()
    regions.verify()


def test_memory_is_free_to_reuse_once_a_lease_that_ran_out_is_not_live(pair):
    regions, lease, link = pair.regions(MIB), lend(pair.target), pair.link_id()
    transfer = regions.submit_endless("write", lease=lease)
    regions.await_whole_copy("write")

    def run_out(it):
        it.lease.renew(0.01)
        eventually(lambda: not it.lease.live)

    regions.refill_there(after=run_out)
    assert isinstance(transfer.exception(DEADLINE), LeaseExpired)
    regions.verify()
    assert pair.link_id() == link


def test_the_owner_runs_no_python(mesh, tmp_path):
    pair = mesh.pair()
    regions, fifo = pair.regions(200 * KIB), bytes(tmp_path / "fifo")
    lease = lend(pair.target)
    os.mkfifo(fifo)

    def hold_gil(it, alias):
        it.agent.notify(alias, it.agent.lend(3 if IN_LAB else 0.5).id.encode())
        # PyDLL keeps the GIL during a call, and opening a FIFO blocks until its other end opens.
        return ctypes.PyDLL(None).open(fifo, os.O_RDONLY)

    pair.target.begin(hold_gil, pair.agent.alias)
    brief = pair.agent.next_notification().wait(DEADLINE).payload.decode()
    assert isinstance(
        regions.submit_endless("write", lease=brief).exception(DEADLINE), LeaseExpired
    )
    for op in ("write", "read"):
        regions.refill_here()
        whole(regions, op, lease=lease, notify=op.encode()).wait(DEADLINE)
        regions.expect(op, [(0, 0, 200 * KIB)])
    os.close(os.open(fifo, os.O_WRONLY | os.O_NONBLOCK))  # This fails unless the target is waiting.
    assert pair.target.finish() >= 0
    regions.verify()


def test_a_cancel_or_timeout_does_not_wait_for_a_frozen_owner(mesh, op):
    pair = mesh.pair(timeout=LONG_TIMEOUT)
    regions, lease, link = pair.regions(64 * KIB), lend(pair.target), pair.link_id()
    pair.target.freeze()
    cancelled = whole(regions, op, lease=lease, notify=b"cancelled")
    timed = whole(regions, op, lease=lease, notify=b"timed", timeout=SHORT)
    assert isinstance(timed.exception(DEADLINE), TransferTimeout)
    assert cancelled.cancel()
    assert type(cancelled.exception(DEADLINE)) is TransferCancelled
    regions.refill_here()
    pair.target.thaw()
    pair.check_usable()
    pair.target.run(revoke)  # It would drop the link if a write had been left admitted.
    regions.verify()
    assert (payloads(pair.target), pair.link_id()) == ([], link)


def test_a_write_that_times_out_in_mid_flight_gives_the_lease_back(mesh):
    pair = mesh.pair(timeout=LONG_TIMEOUT)
    regions, lease, link = pair.regions(MIB), lend(pair.target), pair.link_id()
    transfer = regions.submit_endless("write", lease=lease, timeout=5 if IN_LAB else 1)
    regions.await_whole_copy("write")
    pair.target.freeze()
    assert isinstance(transfer.exception(DEADLINE), TransferTimeout)
    pair.target.thaw()
    regions.refill_there(after=revoke)
    pair.check_usable()
    regions.verify()
    assert pair.link_id() == link


def test_a_write_that_is_cancelled_in_mid_flight_does_not_wait_for_a_frozen_owner(mesh):
    pair = mesh.pair(timeout=LONG_TIMEOUT)
    regions, lease, link = pair.regions(MIB), lend(pair.target), pair.link_id()
    transfer = regions.submit_endless("write", lease=lease)
    regions.await_whole_copy("write")
    pair.target.freeze()
    assert transfer.cancel()
    assert type(transfer.exception(DEADLINE)) is TransferCancelled
    regions.refill_here()
    pair.target.thaw()
    regions.refill_there(after=revoke)
    pair.check_usable()
    regions.verify()
    assert pair.link_id() == link


@pytest.mark.parametrize("fate", ["frozen", "killed"])
def test_revoke_outlasts_a_writer_that_stops_in_mid_write(mesh, fate):
    timeout = 8 if IN_LAB else 0.5
    owner, writer = mesh.agent(timeout=timeout), mesh.target(timeout=LONG_TIMEOUT)
    if mesh.mode == "local-mapped":
        memory = owner.empty("lent", MIB, np.uint8)
    else:
        owner.register_tensor("lent", memory := random_bytes(MIB, 0))
    sent, lease = writer.register("sent", MIB, seed=1), owner.lend(LONG_TIMEOUT)

    def write(it, alias, lease):
        offsets = np.zeros(20_000 if IN_LAB else 200_000, np.int64)
        it.transfer = it.agent.write_many(
            *(it.agent.get_handle("sent"), it.agent.get_handle("lent", alias)),
            **{"local_offsets": offsets, "remote_offsets": offsets, "lengths": MIB},
            lease=lease,
        )

    writer.run(write, owner.alias, lease.id)
    eventually(lambda: np.array_equal(memory, sent))
    writer.freeze() if fate == "frozen" else writer.kill()
    is_frozen = fate == "frozen"
    try:
        lease.revoke()
    except PeerUnavailable:  # Nothing can stop a copy that a process on this host has begun.
        assert (is_frozen, mesh.transport, lease.live) == (True, "local", True)
        writer.thaw()
        lease.revoke()
    assert not lease.live
    memory[:] = fresh = random_bytes(MIB, 2)
    if is_frozen:
        writer.thaw()
        error = writer.run(lambda it: it.transfer.exception(DEADLINE))
        assert isinstance(error, LeaseExpired | PeerUnavailable)
    assert_same(memory, fresh)


def test_a_lease_outlives_links_and_a_replacement_fails_no_transfer(mesh, op):
    pair = mesh.pair()
    regions, lease = pair.regions(256 * KIB), lend(pair.target)
    for _ in range(3):
        link = pair.link_id()
        transfers = [whole(regions, op, lease=lease) for _ in range(20)]
        pair.renew()
        transfers += [whole(regions, op, lease=lease) for _ in range(5)]
        assert [each.exception(DEADLINE) for each in transfers] == [None] * 25
        assert pair.link_id() != link
    regions.expect(op, [(0, 0, 256 * KIB)])
    regions.verify()


def test_a_write_on_a_link_that_failed_does_not_hold_the_lease(mesh):
    pair = mesh.pair()
    regions, lease = pair.regions(MIB), lend(pair.target)
    transfer = regions.submit_endless("write", lease=lease)
    regions.await_whole_copy("write")
    Hooks(pair.agent).break_link(pair.peer)
    assert isinstance(transfer.exception(DEADLINE), PeerUnavailable)
    regions.refill_here()
    whole(regions, "write", lease=lease).wait(DEADLINE)
    regions.expect("write", [(0, 0, MIB)])
    regions.verify()
    link = pair.link_id()
    regions.refill_there(after=revoke)
    assert isinstance(whole(regions, "write", lease=lease).exception(DEADLINE), LeaseExpired)
    regions.verify()
    assert pair.link_id() == link


def test_a_transfer_that_awaits_the_owner_fails_when_the_owner_dies(mesh, op):
    pair = mesh.pair(timeout=LONG_TIMEOUT)
    regions, lease = pair.regions(8), lend(pair.target)
    pair.target.freeze()
    transfer = whole(regions, op, lease=lease)
    pair.target.kill()
    assert isinstance(transfer.exception(DEADLINE), PeerUnavailable)


def test_unregistering_does_not_wait_for_a_write_that_awaits_a_frozen_owner(mesh):
    pair = mesh.pair(timeout=LONG_TIMEOUT)
    regions, lease = pair.regions(8), lend(pair.target)
    pair.target.freeze()
    transfer = whole(regions, "write", lease=lease)
    pair.agent.unregister_memory_region(regions.name)
    assert isinstance(transfer.exception(DEADLINE), StaleRegion)


def test_reads_and_writes_race_with_an_owner_that_takes_its_memory_back(mesh):
    """The owner fills both halves with a round's number, and announces it with the lease.

    A read that succeeds must hold only that number. The owner checks that no write has changed
    its memory since it last took it back.
    """
    pair, half, rounds = mesh.pair(), 300 * KIB, examples(160)
    pair.target.register("lent", 2 * half, shared=mesh.mode == "local-mapped")
    lent, latest, stop = pair.agent.remote(pair.peer, "lent"), [None], threading.Event()
    outcomes = {(op, is_ok): 0 for op in ("read", "write") for is_ok in (True, False)}

    def own(it, alias):
        memory, rng = it.tensors["lent"], np.random.default_rng(0)
        memory[:] = 0
        for turn in range(rounds):
            fill = turn % 200
            assert (memory == fill).all(), "a write landed after its lease was over"
            lease = it.agent.lend(LONG_TIMEOUT)
            it.agent.notify(alias, bytes([fill]) + lease.id.encode())
            for _ in range(rng.integers(4)):
                it.agent.next_notification().wait(DEADLINE)
            if turn % 2:
                lease.revoke()
            else:
                lease.renew(1e-4)
                eventually(lambda lease=lease: not lease.live)
            memory[:] = (turn + 1) % 200
            it.agent.poll_notifications()
        return it.agent.notify(alias, b"").wait(DEADLINE)

    def use(op, size):
        buffer = random_bytes(size, 0)
        buffer[:] = 255
        while not stop.is_set():
            fill, lease = latest[0][0], latest[0][1:].decode()
            view = lent[:size] if op == "read" else lent[half : half + size]
            error = getattr(view, op)(buffer, lease=lease, notify=b"").exception(DEADLINE)
            assert error is None or isinstance(error, LeaseExpired)
            assert error or op == "write" or (buffer == fill).all(), "it read reused memory"
            outcomes[op, error is None] += 1

    pair.target.begin(own, pair.agent.alias)
    latest[0] = pair.agent.next_notification().wait(DEADLINE).payload
    with ThreadPoolExecutor(4) as threads:
        users = [threads.submit(use, op, size) for op in ("read", "write") for size in (8, half)]
        try:
            while news := pair.agent.next_notification().wait(DEADLINE).payload:
                latest[0] = news
        finally:
            stop.set()
            for user in users:
                user.result(DEADLINE)
            pair.target.finish()
    assert all(outcomes.values()), outcomes
