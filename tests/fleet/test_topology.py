"""Real agents follow a topology, and its status explains the links that are down."""

import json

import numpy as np

import ctrlplane
from meshrdma._testing import Hooks
from tests.fleet.support import command, converged, links_of, pairs
from tests.support.mesh import Mesh
from tests.support.waiting import DEADLINE, eventually

ROLES = {"a": "x", "b": "x", "c": "x", "d": "y", "e": "y"}
FULL_MESH = {"links": [{"kind": "full-mesh"}]}


def test_agents_follow_each_kind_of_rule_in_turn(fleet):
    mesh, client = fleet
    agents = [mesh.agent(name, labels={"role": role, "id": name}) for name, role in ROLES.items()]
    x, y = {"role": "x"}, {"role": "y"}
    for rules, expected in [
        ([{"kind": "full-mesh", "select": x}], "a-b a-c b-c"),
        ([{"kind": "ring"}], "a-b b-c c-d d-e e-a"),
        ([{"kind": "star", "to": {"id": "c"}}], "a-c b-c c-d c-e"),
        ([{"kind": "bipartite", "select": x, "to": y}], "a-d a-e b-d b-e c-d c-e"),
        ([{"kind": "ring", "select": y}, {"kind": "star", "select": x, "to": {"id": "e"}}],
         "d-e a-e b-e c-e"),
        ([], ""),
    ]:  # fmt: skip
        client.apply_topology({"links": rules})
        assert client.get_topology() == {"links": rules}
        status = converged(client, len(pairs(expected)))
        assert {tuple(link["agents"]) for link in status["links"]} == pairs(expected)
        eventually(lambda expected=expected: links_of(agents) == pairs(expected), expected)
    eventually(
        lambda: not any(Hooks(agent).peers() for agent in agents),
        "no peer is kept",
    )


def test_a_ring_closes_around_joins_departures_and_restarts(fleet):
    mesh, client = fleet
    client.apply_topology({"links": [{"kind": "ring"}]})
    agents = [mesh.agent(alias) for alias in ("r1", "r2", "r10", "r11")]
    eventually(lambda: links_of(agents) == pairs("r1-r2 r2-r10 r10-r11 r11-r1"))
    for _ in range(2):
        target = mesh.target("r3")
        eventually(lambda: links_of(agents) == pairs("r1-r2 r2-r3 r3-r10 r10-r11 r11-r1"))
        converged(client, 5)
        target.kill()
        eventually(lambda: links_of(agents) == pairs("r1-r2 r2-r10 r10-r11 r11-r1"))


def test_a_rule_sets_transport_and_lanes_unless_connect_to_names_a_path(mesh, client):
    one, other = mesh.agent("one"), mesh.agent("other")
    one.connect_to("other").wait(DEADLINE)
    client.apply_topology({"links": [{"kind": "full-mesh", "transport": "tcp", "qp_num": 3}]})
    assert converged(client, 1)["by_transport"] == {"tcp": 1}
    assert Hooks(other).peers()["one"].link.lanes == 3
    connection = one.connect_to("other", transport="local")
    eventually(lambda: connection.transport == "local")
    eventually(lambda: converged(client, 1)["by_transport"] == {"local": 1})


def test_a_link_that_is_no_longer_wanted_finishes_its_transfers_first(mesh, client):
    reader, owner = mesh.agent("reader", transports=["tcp"]), mesh.target("owner")
    expected = owner.register("data", 2**20)
    client.apply_topology(FULL_MESH)
    converged(client, 1)
    remote = reader.remote("owner", "data")
    owner.freeze()
    transfer = remote.read()
    client.apply_topology({"links": []})
    eventually(lambda: Hooks(reader).peers()["owner"].link.is_draining)
    assert not transfer.done()
    owner.thaw()
    assert np.array_equal(transfer.wait(DEADLINE), expected)
    eventually(lambda: not links_of([reader]))
    assert np.array_equal(remote.read().wait(DEADLINE), expected)


def test_the_status_says_what_each_link_encrypts(mesh, client):
    mesh.agent("a"), mesh.agent("b"), mesh.agent("c", transports=["tcp"], encrypt=True)
    client.apply_topology(FULL_MESH)
    found = {"-".join(it["agents"]): it["encryption"] for it in converged(client, 3)["links"]}
    assert found == {"a-b": "none", "a-c": "all", "b-c": "all"}


def test_a_link_that_an_agent_declared_outlives_the_topology(mesh, client):
    agents = [mesh.agent(alias) for alias in "abc"]
    client.apply_topology(FULL_MESH)
    agents[0].connect_to("b")
    converged(client, 3)
    link = Hooks(agents[1]).peers()["a"].link
    client.apply_topology({"links": []})
    assert converged(client, 1)["links"][0]["wanted_by"] == "agent"
    assert Hooks(agents[1]).peers()["a"].link == link


def test_topology_links_outlive_their_control_plane():
    with ctrlplane.embedded() as ctrl, Mesh(ctrl.url) as mesh:
        agents = [mesh.agent(alias) for alias in "ab"]
        with ctrlplane.Client(ctrl.url, mesh.scope) as client:
            client.apply_topology(FULL_MESH)
            converged(client, 1)
        ctrl.close()
        agents[0].register_tensor("data", np.arange(3))
        assert agents[1].remote("a", "data").read().wait(DEADLINE).tolist() == [0, 1, 2]


def test_status_gives_the_reason_for_each_link_that_is_down(fleet):
    mesh, client = fleet
    a = mesh.agent("a", labels={"role": "Decode"})
    mesh.agent("b", transports=["tcp"])
    mesh.agent("c", transports=["local"])
    a.connect_to("ghost")
    rules = [{"kind": "full-mesh"}, {"kind": "star", "to": {"role": "decode"}}]
    client.apply_topology({"links": rules})
    a.connect_to("b").wait(DEADLINE)
    a.disconnect("b")

    def reasons():
        links = client.topology_status()["links"]
        return {"-".join(each["agents"]): each["reason"] for each in links if each["reason"]}

    eventually(lambda: reasons().keys() == {"a-b", "a-ghost", "b-c"})
    eventually(lambda: "disconnected" in reasons()["a-b"] and "no transport" in reasons()["b-c"])
    assert reasons()["a-ghost"] == "there is no agent 'ghost'"
    status = client.topology_status()
    assert (status["converged"], status["wanted"], status["up"]) == (False, 4, 1)
    assert "did you mean 'role=Decode'" in status["rules"][1]["problem"]


def test_the_command_line_applies_shows_and_keeps_the_old_one_on_a_mistake(mesh, client, tmp_path):
    for alias in ("[bold]a", "b"):
        mesh.agent(alias)
    file = tmp_path / "mesh.yaml"
    file.write_text("links:\n  - kind: ring\n")
    assert command(client, "topology", "apply", file).returncode == 0
    converged(client, 1)
    file.write_text("links:\n  - kind: ring\n  - kind: ful-mesh\n")
    refused = command(client, "topology", "apply", file)
    assert refused.returncode == 1
    assert (
        "line 3, links[1].kind: unknown kind 'ful-mesh'; did you mean 'full-mesh'?"
        in refused.stderr
    )
    text = command(client, "topology", "status").stdout
    assert "1 of 1 wanted links are up (1 over local)" in text
    assert "[bold]a" in text
    status = json.loads(command(client, "topology", "status", "--json").stdout)
    assert [each["rule"] for each in status["rules"]] == [{"kind": "ring"}]


def test_a_topology_holds_in_its_own_scope_alone(mesh, client):
    client.apply_topology(FULL_MESH)
    with ctrlplane.Client(mesh.url, f"{mesh.scope}-other") as other:
        assert other.get_topology() == {"links": []}


def test_a_link_to_a_lost_agent_says_so_and_suggests_no_other(fleet):
    mesh, client = fleet
    victim = mesh.target("decode-1")
    mesh.agent("decode-2").connect_to("decode-1").wait(DEADLINE)
    victim.kill()
    eventually(
        lambda: [it["reason"] for it in client.topology_status()["links"]] == ["'decode-1' is lost"]
    )
