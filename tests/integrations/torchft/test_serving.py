"""A receiver gets one whole state or an error, whatever the source does meanwhile."""

import threading
import unittest
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torchft.checkpointing.transport_test import run_multi_recovery_test

import meshrdma
from meshrdma.integrations.torchft import MeshTransport, _memory
from tests.integrations.torchft.support import LONG, SHORT, carried, receive
from tests.support.waiting import DEADLINE


def _state(value):
    return {"value": value, "tensors": [torch.full([2**18], value) for _ in range(4)]}


def _change(state, value):
    state["value"] = value
    for tensor in state["tensors"]:
        tensor.fill_(value)


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool


@pytest.fixture
def pause(monkeypatch, pool):
    """Holds a receiver that has found its step, just before it reads the tensors."""
    reached, resume, allocate = threading.Event(), threading.Event(), _memory.allocate

    def held(sizes):
        reached.set()
        assert resume.wait(DEADLINE)
        return allocate(sizes)

    monkeypatch.setattr(_memory, "allocate", held)
    yield reached, resume
    resume.set()


def test_torchfts_own_recovery_test():
    run_multi_recovery_test(unittest.TestCase(), lambda *_: MeshTransport(), torch.device("cpu"))


def test_several_receivers_may_come_before_the_send(make_transport, pool):
    source = make_transport()
    source.send_checkpoint([], 1, _state(1), LONG)
    receiving = [pool.submit(receive, make_transport(), source, 2) for _ in range(3)]
    with pytest.raises(TimeoutError, match=r"timed out after 0\.2 s .* step 2 from replica 0"):
        receive(make_transport(), source, 2, SHORT)
    source.send_checkpoint([1, 2, 3], 2, _state(2), LONG)
    for each in receiving:
        torch.testing.assert_close(each.result(DEADLINE), _state(2))


def test_a_step_is_served_only_until_it_is_disallowed_and_can_be_sent_again(make_transport):
    source, receiver = pair = make_transport(), make_transport()
    for value in range(3):
        torch.testing.assert_close(carried(pair, _state(value)), _state(value))
    with pytest.raises(TimeoutError):
        receive(receiver, source, timeout=SHORT)


def test_disallowing_waits_for_a_receiver_that_has_begun(make_transport, pool, pause):
    source, state, (reached, resume) = make_transport(), _state(1), pause
    source.send_checkpoint([1], 1, state, LONG)
    receiving = pool.submit(receive, make_transport(), source)
    assert reached.wait(DEADLINE)
    stepping = pool.submit(lambda: (source.disallow_checkpoint(), _change(state, 2)))
    with pytest.raises(TimeoutError):
        stepping.result(0.3)
    resume.set()
    torch.testing.assert_close(receiving.result(DEADLINE), _state(1))
    stepping.result(DEADLINE)


def test_a_receiver_that_is_too_slow_gets_the_whole_of_the_next_send(make_transport, pool, pause):
    source, state, (reached, resume) = make_transport(), _state(1), pause
    source.send_checkpoint([1], 1, state, SHORT)
    receiving = pool.submit(receive, make_transport(), source)
    assert reached.wait(DEADLINE)
    source.disallow_checkpoint()
    _change(state, 2)
    source.send_checkpoint([1], 1, state, LONG)
    resume.set()
    torch.testing.assert_close(receiving.result(DEADLINE), _state(2))


def test_transports_share_an_agent_and_leave_it_running(pair):
    with meshrdma.start_direct_agent() as agent:
        one, other = MeshTransport(agent), MeshTransport(agent)
        one.send_checkpoint([1], 1, "one", LONG)
        other.send_checkpoint([1], 1, "other", LONG)
        assert receive(pair[1], one) == "one"
        one.shutdown()
        assert receive(pair[1], other) == "other"
        other.shutdown()
        assert agent.list_mem_keys() == []


def test_a_source_with_another_transport_is_named(pair):
    with pytest.raises(ValueError, match="replica 3 does not use MeshTransport"):
        pair[1].recv_checkpoint(3, "http://127.0.0.1:1/checkpoint/", 1, LONG)
