"""Transfers that check their own bytes."""

import numpy as np

from tests.support.mesh import random_bytes
from tests.support.waiting import DEADLINE

KIB, MIB = 1 << 10, 1 << 20


def read_whole(agent, peer, name, size):
    landing = np.zeros(size, np.uint8)
    agent.register_tensor("landing", landing)
    agent.read(peer, [("landing", name, 0, 0, size)]).wait(DEADLINE)
    return landing


def assert_round_trip(agent, target, size=128 * KIB):
    """Read a new region of the target's, overwrite it, and check both ends."""
    original = target.register("round-trip", size, seed=1)
    assert np.array_equal(read_whole(agent, target.alias, "round-trip", size), original)
    replacement = random_bytes(size, seed=2)
    agent.register_tensor("replacement", replacement)
    agent.write(target.alias, [("replacement", "round-trip", 0, 0, size)]).wait(DEADLINE)
    assert np.array_equal(target.contents("round-trip"), replacement)


def read_from(reader, owner, name, size):
    """Run `read_whole` on the agent of another process."""
    peer = owner.alias
    return reader.run(lambda it: read_whole(it.agent, peer, name, size))
