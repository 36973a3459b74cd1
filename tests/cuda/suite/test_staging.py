"""Transfers whose lanes get no staging buffer."""

import numpy as np
import pytest

from tests.cuda import driver
from tests.cuda.suite.support import Ends, numbers
from tests.support.waiting import DEADLINE


@pytest.fixture
def ends(mesh):
    """The target is a new process, so it has no buffer in its pool and can get none."""
    return Ends(mesh, cannot_pin=True, is_remappable=True)


def test_a_lane_without_a_buffer_moves_every_byte(ends):
    assert ends.round_trip(700_001) == {"staged"}

    layers = [numbers(60_000, seed).reshape(200, 300) for seed in range(4)]
    for index, layer in enumerate(layers):
        ends.register_there(layer, str(index), device=index // 2 if index % 2 else None)
    remote = ends.agent.remote(ends.peer, list("0123"))[:, 7:200]
    outs = [np.zeros((200, 193), np.int32) for _ in layers]
    remote.read(outs).wait(DEADLINE)
    assert np.array_equal(outs, [layer[:, 7:200] for layer in layers])
    remote.write([driver.Array(-out) for out in outs]).wait(DEADLINE)
    for index, layer in enumerate(layers):
        layer[:, 7:200] *= -1
        assert np.array_equal(ends.contents(str(index)), layer)
    assert ends.target.run(lambda it: driver.count("pinned_bytes")) == 0
