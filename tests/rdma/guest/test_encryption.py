"""An rdma link encrypts its control socket, and says that it encrypts no more than that."""

import pytest

from tests.rdma.guest.traffic import assert_round_trip
from tests.support.waiting import DEADLINE


@pytest.mark.parametrize("asker", ["dialler", "acceptor"])
def test_only_the_control_socket_is_encrypted(mesh, asker):
    """Without `local` among the transports, the control socket is a TCP socket."""
    agent = mesh.agent(transports=["rdma"], encrypt=asker == "dialler" or None)
    target = mesh.target(transports=["rdma"], encrypt=asker == "acceptor" or None)

    connection = agent.connect_to(target.alias).wait(DEADLINE)

    assert (connection.transport, connection.encryption) == ("rdma", "control")
    assert_round_trip(agent, target)
    agent.notify(target.alias, b"sealed").wait(DEADLINE)
    assert target.run(lambda it: it.agent.next_notification().wait(DEADLINE).payload) == b"sealed"
