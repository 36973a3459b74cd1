"""A connection gets the best transport that both ends allow, and says why not the others."""

import time

import pytest

from meshrdma import TransportUnavailable
from tests.agent.support import check_reads
from tests.support.mesh import random_bytes
from tests.support.waiting import DEADLINE, eventually


def test_agents_on_one_host_use_local_and_pass_nothing_over(mesh):
    connection = mesh.agent().connect_to(mesh.agent().alias).wait(DEADLINE)
    assert (connection.transport, connection.passed_over) == ("local", {})


def test_both_ends_say_why_better_transports_were_passed_over(mesh):
    free, narrow = mesh.agent("free"), mesh.agent("narrow", transports=["tcp"])
    here, there = (
        free.connect_to("narrow").wait(DEADLINE),
        narrow.connect_to("free").wait(DEADLINE),
    )
    assert here.transport == there.transport == "tcp"
    assert list(here.passed_over) == list(there.passed_over) == ["local", "rdma"]
    assert here.passed_over["local"] == "at 'narrow', it is not among the allowed transports"
    assert there.passed_over["local"] == "here, it is not among the allowed transports"
    assert "over tcp; not local: at 'narrow'" in repr(here)


def test_the_order_of_the_allowed_transports_is_a_preference(mesh):
    agent, other = (mesh.agent(transports=["tcp", "local"]) for _ in range(2))
    assert agent.connect_to(other.alias).wait(DEADLINE).transport == "tcp"


def test_a_transport_named_in_connect_to_is_used_and_given_as_the_reason(mesh):
    connection = mesh.agent().connect_to(mesh.agent().alias, transport="tcp").wait(DEADLINE)
    assert connection.transport == "tcp"
    assert connection.passed_over["local"] == "connect_to or the topology asked for tcp"


def test_ib_port_and_qp_num_force_no_transport(mesh):
    connection = mesh.agent().connect_to(mesh.agent().alias, ib_port=2, qp_num=8)
    assert connection.wait(DEADLINE).transport == "local"


def test_naming_a_device_that_is_absent_does_not_fall_back(mesh):
    connection = mesh.agent().connect_to(mesh.agent().alias, local_device="no-such-device")
    with pytest.raises(TransportUnavailable, match="rdma: "):
        connection.wait(DEADLINE)


def test_the_nic_that_a_resource_lists_may_be_named(mesh):
    agent, other = (mesh.agent(transports=["tcp"]) for _ in range(2))
    assert agent.connect_to(other.alias, "lo", "lo").wait(DEADLINE).transport == "tcp"


def test_a_transport_that_this_agent_lacks_is_refused_at_once(mesh):
    agent = mesh.agent(transports=["tcp"])
    with pytest.raises(TransportUnavailable, match=r"local.*not among the allowed"):
        agent.connect_to("anyone", transport="local")
    assert agent.query_connection("anyone") is None


def test_agents_with_no_transport_in_common_say_so(mesh):
    agent, other = mesh.agent(transports=["local"]), mesh.agent("other", transports=["tcp"])
    connection = agent.connect_to(other.alias)
    with pytest.raises(TransportUnavailable, match="local: at 'other'") as refusal:
        connection.wait(DEADLINE)
    assert "tcp: here" in str(refusal.value)
    assert connection.state == "failed"


def test_conflicting_demands_fail_until_one_side_gives_way(mesh):
    agent = mesh.agent("one")
    connection = agent.connect_to("other", transport="local")
    other = mesh.agent("other")
    with pytest.raises(TransportUnavailable, match=r"different transports.*local and tcp"):
        other.connect_to("one", transport="tcp").wait(DEADLINE)
    other.connect_to("one").wait(DEADLINE)
    eventually(lambda: connection.transport == "local", "the link")
    check_reads(agent, other)


def test_a_changed_spec_replaces_the_link_and_keeps_the_handles(mesh):
    agent, other = mesh.agent(), mesh.agent()
    here, there = random_bytes(100, 0), random_bytes(100, 1)
    other.register_tensor("data", there)
    batch = [
        (agent.register_tensor("data", here), agent.get_handle("data", other.alias), 0, 0, 100)
    ]
    for transport in ("tcp", "local", "tcp"):
        connection = agent.connect_to(other.alias, transport=transport).wait(DEADLINE)
        assert connection.transport == transport
        there += 1
        agent.read(other.alias, batch).wait(DEADLINE)
        assert here.tobytes() == there.tobytes()


def test_wait_never_returns_a_link_that_was_begun_before_connect_to(mesh):
    agent = mesh.agent()
    for attempt in range(20):
        with mesh.agent() as eager:
            eager.connect_to(agent.alias)
            # The delay makes connect_to fall at each stage of the set-up in turn.
            time.sleep(attempt / 2000)
            connection = agent.connect_to(eager.alias, transport="tcp")
            assert connection.wait(DEADLINE).transport == "tcp"
