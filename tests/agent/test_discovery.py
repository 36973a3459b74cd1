"""An agent can list the agents in its scope, their regions and their resources."""

import json
import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.agent.support import record_of
from tests.support.waiting import DEADLINE


def test_list_agents_selects_by_all_the_given_labels(mesh):
    agent = mesh.agent("a", labels={"role": "decode", "rank": 0})
    mesh.agent("b", labels={"role": "decode", "rank": 1})
    mesh.agent("c")
    assert sorted(agent.list_agents()) == ["a", "b", "c"]
    assert sorted(agent.list_agents({"role": "decode"})) == ["a", "b"]
    assert agent.list_agents({"role": "decode", "rank": 1}) == ["b"]
    assert agent.list_agents({"role": "prefill"}) == []


def test_list_agents_waits_for_at_least_so_many(mesh):
    agent = mesh.agent("first")
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(agent.list_agents, at_least=2, timeout=DEADLINE)
        with pytest.raises(TimeoutError):
            agent.list_agents(at_least=2, timeout=0.1)
        mesh.agent("second")
        assert sorted(waiting.result()) == ["first", "second"]


def test_an_agent_is_unlisted_once_its_shutdown_returns(mesh):
    agent, leaver = mesh.agent("stays"), mesh.agent("leaves")
    leaver.register_tensor("gone", np.zeros(1))
    leaver.shutdown()
    assert agent.list_agents() == ["stays"]
    assert agent.get_resource("leaves") is None
    assert agent.list_mem_keys("leaves") == []


def test_a_region_is_listed_exactly_while_it_is_registered(owner, reader):
    for name in [*(f"key-{i}" for i in range(20)), "layers/0.weight ?#% é"]:
        owner.register_tensor(name, np.zeros(1))
        assert reader.list_mem_keys("owner") == owner.list_mem_keys() == [name]
        owner.unregister_memory_region(name)
        assert reader.list_mem_keys("owner") == owner.list_mem_keys("owner") == []


def test_a_resource_is_plain_json_and_the_same_from_either_side(mesh):
    agent = mesh.agent("described", labels={"role": "decode", "rank": 3})
    agent.register_tensor("weights", np.zeros((2, 3), np.float32), "r")
    resource = mesh.agent().get_resource("described")
    own = agent.get_resource()
    # The load that a peer sees is one heartbeat old.
    assert own.pop("load").keys() == resource.pop("load").keys()
    assert resource == own == json.loads(json.dumps(resource))
    assert resource["host"]["address"] == "127.0.0.1"
    assert resource["labels"] == {"role": "decode", "rank": "3"}
    assert resource["memory_keys"] == ["weights"]
    region = resource["regions"]["weights"]
    assert [region[key] for key in ("nbytes", "access", "dtype", "shape")] == [
        24,
        "r",
        "float32",
        [2, 3],
    ]


def test_a_resource_holds_no_secret_and_no_memory_address(mesh):
    agent, tensor = mesh.agent(token="hush-hush"), np.zeros(8)
    agent.register_tensor("weights", tensor)
    text = json.dumps([agent.get_resource(), mesh.agent().get_resource(agent.alias)])
    address = tensor.ctypes.data
    for private in ("hush-hush", record_of(agent).contact.secret, str(address), f"{address:x}"):
        assert private not in text


def test_without_a_usable_device_the_tcp_interface_is_listed_as_a_nic(mesh):
    nics = mesh.agent(transports=["tcp"], device="lo").get_resource()["nics"]
    (nic,) = (nic for nic in nics if nic["health"] == "AVAILABLE")
    (port,) = nic["ports"]
    assert nic["name"] == "lo"
    assert (port["port"], port["link_type"], port["state"]) == (1, "Loopback", "ACTIVE")


def test_on_peer_reports_those_present_then_each_change_once(mesh):
    agent, present = mesh.agent("watcher"), mesh.agent("present")
    events = queue.SimpleQueue()
    agent.on_peer(lambda *_: 1 / 0)  # A callback that raises does not stop the others.
    agent.on_peer(lambda *event: events.put(event))
    assert events.get(timeout=DEADLINE) == ("present", "joined")
    mesh.agent("outsider", scope=f"{mesh.scope}-2")
    late = mesh.agent("late")
    assert events.get(timeout=DEADLINE) == ("late", "joined")
    late.connect_to("watcher").wait(DEADLINE)
    late.shutdown()
    assert events.get(timeout=DEADLINE) == ("late", "lost")
    present.shutdown()
    assert events.get(timeout=DEADLINE) == ("present", "lost")


def test_on_peer_reports_a_replacement_as_lost_then_joined(mesh):
    agent, events = mesh.agent(), queue.SimpleQueue()
    mesh.agent("phoenix")
    agent.on_peer(lambda alias, event: events.put(event))
    assert events.get(timeout=DEADLINE) == "joined"
    mesh.agent("phoenix", replace=True)
    assert [events.get(timeout=DEADLINE) for _ in range(2)] == ["lost", "joined"]


def test_an_on_peer_callback_may_connect_and_wait(mesh):
    agent, states = mesh.agent(), queue.SimpleQueue()
    agent.on_peer(lambda alias, _: states.put(agent.connect_to(alias).wait(DEADLINE).state))
    mesh.agent()
    assert states.get(timeout=DEADLINE) == "connected"
