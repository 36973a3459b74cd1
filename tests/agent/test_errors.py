"""An error keeps its class when it reaches the caller by way of a Transfer."""

import pytest

import meshrdma
from meshrdma._testing import Hooks
from tests.support.waiting import DEADLINE

EXPORTED = [
    value
    for value in map(vars(meshrdma).get, meshrdma.__all__)
    if isinstance(value, type) and issubclass(value, meshrdma.MeshError)
    # Only Python raises these two, in `shutdown` and in `Connection.wait`.
    if value not in (meshrdma.DeliveryError, meshrdma.ConnectTimeout)
]


@pytest.mark.parametrize("kind", EXPORTED)
def test_the_data_plane_can_carry_every_exported_class(mesh, kind):
    agent = mesh.agent()
    waiting = agent.next_notification()
    Hooks(agent).fail_receives(kind("why"))
    error = waiting.exception(DEADLINE)
    assert (type(error), str(error)) == (kind, "why")


def test_a_wait_that_ends_with_the_loss_of_the_alias_raises_alias_in_use(mesh):
    waiting = mesh.agent("name").next_notification()
    mesh.agent("name", replace=True)
    with pytest.raises(meshrdma.AliasInUse):
        waiting.wait(DEADLINE)
