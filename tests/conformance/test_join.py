"""A join ends once all its parts have, and gives one result, one error and one notification."""

import asyncio
import ctypes
import gc
import sys
import time
import weakref

import numpy as np
import pytest

from meshrdma import LeaseExpired, PeerUnavailable, TransferCancelled, TransferTimeout
from tests.conformance.pair import KIB, MIB, Pair, assert_same
from tests.conformance.test_deadlines import LONG_TIMEOUT, SHORT
from tests.conformance.test_leases import lend, payloads, whole
from tests.support.mesh import random_bytes
from tests.support.waiting import DEADLINE, eventually


@pytest.fixture
def pairs(mesh):
    """One agent, with each of two targets."""
    first = mesh.pair(timeout=LONG_TIMEOUT)
    second = Pair(mesh, first.agent, mesh.target(timeout=LONG_TIMEOUT))
    second.connect()
    return first, second


def test_it_gives_every_result_and_notifies_each_peer_once(pairs):
    agent, (one, other) = pairs[0].agent, (pair.regions(2 * MIB) for pair in pairs)
    here, there = agent.remote(one.peer, one.name), agent.remote(other.peer, other.name)
    (early := here[:8].read(random_bytes(8, 0))).wait(DEADLINE)
    inner = agent.join([there.read(random_bytes(2 * MIB, 0)), agent.join([])])
    parts = [early, inner, here[8:].write(one.bytes_here[8:]), agent.read(one.peer, [])]
    joined = agent.join(iter(parts), notify=b"all")
    first, (second, nothing), *rest = joined.wait(DEADLINE)
    assert all(part.done() for part in parts)
    assert_same(first, one.model_there[:8])
    assert_same(second, other.model_there)
    assert (nothing, rest, joined.wait() is joined.wait()) == ([], [None, None], True)
    assert [payloads(pair.target) for pair in pairs] == [[b"all"], [b"all"]]
    one.expect("write", [(8, 8, 2 * MIB - 8)])
    one.verify()
    assert joined.nbytes == 4 * MIB
    assert joined.duration >= max(part.duration for part in parts)


def test_a_part_that_was_done_at_once_still_names_its_peer(pair):
    part = pair.regions(8).submit("read", [(0, 0, 8)])
    part.wait(DEADLINE)
    assert pair.agent.join([part]).done()
    for each in (part, pair.agent.read(pair.peer, [])):
        assert pair.agent.join([each], notify=b"late").wait(DEADLINE) == [None]
    assert payloads(pair.target) == [b"late", b"late"]


def test_one_failure_cancels_the_rest_and_is_the_error(pairs, op):
    agent, (one, other) = pairs[0].agent, (pair.regions(MIB) for pair in pairs)
    endless = [one.submit_endless(op), other.submit_endless(op)]
    failing = other.submit_many(op, [0], [0], 0, lease="0" * 32)
    joined = agent.join([endless[0], agent.join([endless[1]]), failing], notify=b"never")
    assert isinstance(joined.exception(DEADLINE), LeaseExpired)
    assert [type(part.exception(0)) for part in endless] == [TransferCancelled] * 2
    assert [payloads(pair.target) for pair in pairs] == [[], []]


def test_a_part_that_had_failed_cancels_the_rest_at_once(pair):
    regions = pair.regions(MIB)
    failed, endless = whole(regions, "read", lease="0" * 32), regions.submit_endless("read")
    failed.exception(DEADLINE)
    assert isinstance(pair.agent.join([endless, failed]).exception(DEADLINE), LeaseExpired)
    assert type(endless.exception(0)) is TransferCancelled


@pytest.mark.parametrize("how", ["cancel", "timeout", "task", "part"])
def test_it_stops_though_a_peer_is_frozen(pairs, how):
    agent, (one, other) = pairs[0].agent, (pair.regions(MIB) for pair in pairs)
    lease = lend(pairs[0].target)
    pairs[0].target.freeze()
    parts = [whole(one, "read", lease=lease), other.submit_endless("read")]
    joined = agent.join(parts, notify=b"never", timeout=SHORT if how == "timeout" else None)
    if how == "task":
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(joined, SHORT))
        assert joined.done()
    elif how != "timeout":
        assert (joined if how == "cancel" else parts[0]).cancel()
    expected = TransferTimeout if how == "timeout" else TransferCancelled
    assert type(joined.exception(DEADLINE)) is expected
    assert (all(part.done() for part in parts), joined.cancel()) == (True, False)
    for regions in (one, other):
        regions.refill_here()
    pairs[0].target.thaw()
    for pair, regions in zip(pairs, (one, other), strict=True):
        pair.check_usable()
        regions.verify()
        assert payloads(pair.target) == []


def test_it_waits_for_the_notification_until_its_timeout_or_the_links_end(mesh):
    pair = mesh.pair(timeout=LONG_TIMEOUT)
    (part := pair.regions(8).submit("read", [(0, 0, 8)])).wait(DEADLINE)
    pair.target.freeze()
    waiting = pair.agent.join([part], notify=b"")
    timed = pair.agent.join([part], notify=b"", timeout=SHORT)
    assert isinstance(timed.exception(DEADLINE), TransferTimeout)
    assert (waiting.done(), waiting.cancel()) == (False, False)
    pair.target.kill()
    assert isinstance(waiting.exception(DEADLINE), PeerUnavailable)


def test_it_ends_while_the_polling_thread_keeps_the_gil(pair):
    regions, lease, before = pair.regions(MIB), lend(pair.target), sys.getswitchinterval()
    keep_gil_for = ctypes.PyDLL(None).usleep
    sys.setswitchinterval(10 * DEADLINE)
    try:
        parts = [whole(regions, "read", lease=lease) for _ in range(8)]
        joined = pair.agent.join([pair.agent.join(parts[:4]), *parts[4:]], notify=b"polled")
        deadline = time.monotonic() + DEADLINE
        while not (is_done := joined.done()) and time.monotonic() < deadline:
            keep_gil_for(1000)
    finally:
        sys.setswitchinterval(before)
    assert (is_done, joined.exception(0), payloads(pair.target)) == (True, None, [b"polled"])


def test_it_goes_on_after_every_handle_is_dropped(mesh):
    pair = mesh.pair(timeout=LONG_TIMEOUT)
    regions, lease = pair.regions(512 * KIB), lend(pair.target)
    remote, data = pair.agent.remote(pair.peer, regions.name), random_bytes(512 * KIB, 7)
    regions.model_there[:] = data
    pair.target.freeze()
    pair.agent.join([pair.agent.join([remote.write(data, lease=lease)])], notify=b"dropped")
    is_kept = weakref.ref(data)
    del data
    gc.collect()
    assert is_kept() is not None
    pair.target.thaw()
    assert eventually(lambda: payloads(pair.target)) == [b"dropped"]
    regions.verify()
    eventually(lambda: is_kept() is None)


@pytest.mark.parametrize("size", [8, MIB])
def test_a_finished_transfer_has_its_size_and_duration(pair, op, size):
    regions, began = pair.regions(size), time.monotonic()
    (transfer := whole(regions, op, notify=b"x" if size > 8 else None)).wait(DEADLINE)
    duration = transfer.duration
    assert 0 < duration <= time.monotonic() - began
    payloads(pair.target)
    assert (transfer.nbytes, transfer.duration) == (size, duration)
    endless = regions.submit_many(op, *[np.zeros(20_000, np.int64)] * 2, size, lease="0" * 32)
    endless.cancel()
    endless.exception(DEADLINE)
    assert (endless.nbytes, endless.duration > 0) == (20_000 * size, True)
