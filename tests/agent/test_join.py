"""Joins of transfers that Python completes, wrong arguments, and shutdown.

tests/conformance/test_join.py has the joins of reads and writes.
"""

import queue
import time
from concurrent.futures import Future

import numpy as np
import pytest

import meshrdma
from meshrdma import DeliveryError, LeaseExpired, MeshError, TransferCancelled
from tests.support.waiting import DEADLINE


def pending(agent):
    """Return a transfer that goes on until its future ends or it is cancelled, and that future."""
    future = Future()
    return agent.transfer_from(future, on_cancel=lambda: None), future


def test_an_empty_join_is_done_at_once(mesh):
    joined = mesh.agent().join([], notify=b"nobody", timeout=0)
    assert (joined.done(), joined.wait(), joined.nbytes) == (True, [], 0)


def test_a_future_gives_its_result_or_its_own_exception(mesh):
    agent = mesh.agent()
    (good, to_pass), (bad, to_fail), (other, _) = (pending(agent) for _ in range(3))
    passing, failing = agent.join([good]), agent.join([good, agent.join([other]), bad])
    passing.add_done_callback((finished := queue.Queue()).put)
    assert (passing.nbytes, passing.duration) == (None, None)
    to_pass.set_result(5)
    assert finished.get(timeout=DEADLINE).wait() == [5]
    to_fail.set_exception(KeyError("mine"))
    with pytest.raises(KeyError, match="mine"):
        failing.wait(DEADLINE)
    assert isinstance(other.exception(0), TransferCancelled)


def test_it_outlasts_a_part_that_cannot_be_cancelled(mesh):
    agent, future = mesh.agent(), Future()
    joined = agent.join([agent.transfer_from(future)])
    assert joined.cancel()
    with pytest.raises(TimeoutError, match="not done"):
        joined.wait(0.02)
    future.set_result(None)
    assert isinstance(joined.exception(DEADLINE), TransferCancelled)


def test_its_duration_counts_from_its_first_part(mesh):
    agent, began = mesh.agent(), time.monotonic()
    first = agent.notify("absent", b"", timeout=0.05)
    first.exception(DEADLINE)
    assert 0.04 < first.duration <= agent.join([first]).duration <= time.monotonic() - began


@pytest.mark.parametrize("size", [5, 2**21])
def test_messages_have_a_size_and_a_send_can_be_joined(mesh, size):
    sender, receiver = mesh.agent(), mesh.agent()
    joined = sender.join([sender.send(receiver.alias, bytes(size))], notify=b"sent")
    arrival = receiver.recv(sender.alias, bytearray(size + 1))
    meshrdma.wait([joined, arrival], DEADLINE)
    assert (joined.wait(0), joined.nbytes, arrival.nbytes) == ([None], size, size)
    assert receiver.poll_notifications() == [(sender.alias, b"sent")]


def test_wrong_arguments_leave_the_parts_alone(mesh):
    agent, stranger = mesh.agent(), mesh.agent()
    part, future = pending(agent)
    deep = agent.join([])
    for _ in range(99):
        deep = agent.join([deep, deep])
    for error, match, transfers, options in [
        (TypeError, "a list of transfers", part, {}),
        (TypeError, "not int", [part, 1], {}),
        (TypeError, "bytes", [part], {"notify": "text"}),
        (ValueError, "timeout", [part], {"timeout": -1}),
        (ValueError, "another agent", [part, stranger.join([])], {}),
        (ValueError, "a receive", [part, agent.next_notification()], {}),
        (ValueError, "nested", [part, deep], {}),
    ]:
        with pytest.raises(error, match=match):
            agent.join(transfers, **options)
    future.set_result(1)
    assert (part.wait(DEADLINE), len(deep.wait())) == (1, 2)


def test_a_shutdown_finishes_the_notification_and_fails_the_rest(mesh):
    agent, owner = mesh.agent(), mesh.agent()
    owner.register_tensor("data", np.zeros(2**24, np.uint8))
    agent.join([agent.remote(owner.alias, "data").read()], notify=b"read")
    stuck = agent.join([agent.remote_async("absent", "data")])
    agent.shutdown()
    assert owner.poll_notifications() == [(agent.alias, b"read")]
    assert isinstance(stuck.exception(0), MeshError)
    with pytest.raises(MeshError, match="shut down"):
        agent.join([])


@pytest.mark.parametrize("is_seen", [True, False])
def test_a_shutdown_reports_a_failure_unless_the_joins_error_was_seen(mesh, is_seen):
    agent, owner = mesh.agent(), mesh.agent()
    owner.register_tensor("data", np.zeros(1))
    write = agent.remote(owner.alias, "data").write(np.ones(1), lease="0" * 32)
    joined = agent.join([agent.join([write])], notify=b"")
    if is_seen:
        assert isinstance(joined.exception(DEADLINE), LeaseExpired)
        agent.shutdown()
    else:
        with pytest.raises(DeliveryError, match="lease"):
            agent.shutdown()
