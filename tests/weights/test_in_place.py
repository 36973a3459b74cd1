"""What ends a version that is served from its caller's memory."""

import numpy as np
import pytest

from meshrdma import VersionUnavailable, weights
from tests.support.waiting import DEADLINE
from tests.weights.support import assert_same, publish, state_of


def overwrite(agent, other, tensor):
    weights.publish(other, "other", {"w": np.ones_like(tensor)}, version=0).wait(DEADLINE)
    weights.pull(agent, "other", into={"w": tensor})


USES = {
    "mapping": lambda agent, other, tensor: publish(agent, 2, {"w": tensor}),
    "generator": lambda agent, other, tensor: publish(agent, 2, iter([("w", tensor)])),
    "pull": overwrite,
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("part", [np.s_[10:20], np.s_[19:], np.s_[:11], np.s_[::-1], np.s_[12:14]])
def test_a_use_of_any_of_a_versions_bytes_ends_the_version(trainer, reader, use, part):
    row = np.arange(30)
    publish(trainer, 1, {"first": np.ones(3), "w": row[10:20]}, copy=False)
    USES[use](trainer, reader, row[part])
    with pytest.raises(VersionUnavailable):
        weights.pull(reader, "model", version=1, timeout=0)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("part", [np.s_[:1], np.s_[3:], np.s_[1:3, 2:], np.s_[1:1]])
def test_a_use_of_the_bytes_beside_and_between_does_not_end_the_version(trainer, reader, use, part):
    matrix = np.arange(16).reshape(4, 4)
    publish(trainer, 1, {"w": matrix[1:3, :2]}, copy=False)
    USES[use](trainer, reader, matrix[part])
    assert weights.pull(reader, "model", version=1).state["w"].tolist() == [[4, 5], [8, 9]]


def test_a_version_is_not_pulled_over_other_parts_of_itself(trainer):
    publish(trainer, 1, state := state_of(1), copy=False)
    with pytest.raises(ValueError, match="serves it from"):
        weights.pull(trainer, "model", into={"w0": state["w1"]})
    assert_same(weights.pull(trainer, "model", into=state, verify=True).state, state_of(1))
