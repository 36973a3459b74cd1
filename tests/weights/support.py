"""Helpers that the weights tests share."""

import numpy as np

from meshrdma import weights
from meshrdma._testing import Hooks
from tests.support.waiting import DEADLINE


def state_of(version, tensors=3, size=1000):
    """Return a state in which every element encodes its version, its tensor and its index."""
    return {
        f"w{index}": np.arange(size, dtype=np.int64) + (version << 40) + (index << 28)
        for index in range(tensors)
    }


def publish(agent, version, state=None, **options):
    state = state_of(version) if state is None else state
    weights.publish(agent, "model", state, version=version, **options).wait(DEADLINE)


def assert_same(state, expected):
    assert state.keys() == expected.keys()
    for key, tensor in expected.items():
        assert np.array_equal(state[key], tensor), key


def bytes_served(agent):
    return sum(it.nbytes for it in Hooks(agent).regions() if not it.is_ending)
