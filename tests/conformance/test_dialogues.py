"""After a quick exchange of notifications, an agent holds acks back and polls for frames itself.

Each test stops such an exchange at a point where nobody polls any more. Heartbeats would hide a
frame that is left behind, so the checks repeat too often to pass at a heartbeat's pace.
"""

import asyncio
import os
import time

import numpy as np
import pytest

from tests.conformance.pair import MIB
from tests.support.waiting import DEADLINE, IN_LAB, eventually

ANSWERS = 40 if IN_LAB else 150
REPEATS = 2 if IN_LAB else 25
_TIME_PER_REPEAT = DEADLINE if IN_LAB else 0.4


def echo(it, then=lambda it: None):
    """Send each notification back, until one says "last"."""
    while (notification := it.agent.next_notification().wait(DEADLINE)).payload != b"last":
        it.agent.notify(*notification)
        until = time.perf_counter() + 300e-6 * (notification.payload == b"compute")
        while time.perf_counter() < until:
            pass
    return then(it)


def converse(pair, then=lambda it: None):
    pair.target.begin(echo, then)
    for number in range(ANSWERS):
        pair.agent.notify(pair.peer, payload := b"%d" % number)
        assert pair.agent.next_notification().wait(DEADLINE) == (pair.peer, payload)


def is_acknowledged(pair, last):
    last.wait(DEADLINE)
    pair.target.finish()


def answers_a_lookup(pair, last):
    pair.target.finish()
    pair.target.run(lambda it: it.agent.register_tensor("new", np.arange(3)).name)
    assert pair.agent.remote(pair.peer, "new").read().wait(DEADLINE).tolist() == [0, 1, 2]


def _send_one_more(pair):
    me = pair.agent.alias
    pair.target.finish()
    pair.target.run(lambda it: it.agent.notify(me, b"more").wait(DEADLINE))


def delivers_to_a_poll(pair, last):
    _send_one_more(pair)
    assert pair.agent.poll_notifications() == [(pair.peer, b"more")]


def delivers_to_asyncio(pair, last):
    async def receive():
        arrival = asyncio.create_task(pair.agent.next_notification())
        await asyncio.to_thread(_send_one_more, pair)
        return await arrival

    assert asyncio.run(receive()).payload == b"more"


@pytest.mark.timeout(REPEATS * _TIME_PER_REPEAT, func_only=True)
@pytest.mark.parametrize(
    "check", [is_acknowledged, answers_a_lookup, delivers_to_a_poll, delivers_to_asyncio]
)
def test_an_agent_that_stops_answering_still(pair, check):
    for _ in range(REPEATS):
        converse(pair)
        check(pair, pair.agent.notify(pair.peer, b"last"))


def test_notifications_of_any_size_come_back_whole_and_in_order(pair):
    converse(pair)
    sizes = [0, 1, 4087, 4096, 70_000, 256 * 1024 - 40, MIB, 3, MIB - 1, 5]
    payloads = [os.urandom(size) for size in sizes]
    for payload in payloads:
        pair.agent.notify(pair.peer, payload)
    assert [pair.agent.next_notification().wait(DEADLINE).payload for _ in sizes] == payloads
    is_acknowledged(pair, pair.agent.notify(pair.peer, b"last"))


@pytest.mark.parametrize("following", [None, 16_000])
def test_a_notification_succeeds_if_its_receiver_takes_it_and_dies(mesh, following):
    for _ in range(1 if IN_LAB else 3):
        pair = mesh.pair()
        converse(pair, then=lambda it: os._exit(0))
        pair.agent.notify(pair.peer, b"compute")  # Meanwhile both of the next two arrive.
        pair.agent.next_notification().wait(DEADLINE)
        last = pair.agent.notify(pair.peer, b"last")
        if following:
            pair.agent.notify(pair.peer, bytes(following))
        eventually(last.done, "the end of the notification")
        assert last.exception() is None
