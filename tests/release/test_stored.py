"""The stores that a server of schema version 1 left behind open whole. Never regenerate them.

The JSON file has every key of an etcd that the server of commit 1a2b2a3 wrote, in commit order.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import ctrlplane
import meshrdma
from ctrlplane._server.embedded import ServerThread
from ctrlplane._server.settings import Settings
from meshrdma import weights
from tests.support.waiting import DEADLINE

_DATABASE = Path(__file__).with_name("frozen") / "store-1.db"
_ETCD_KEYS = _DATABASE.with_name("store-1.etcd.json")
_FOR_EVER = 1e12


def _fill(etcd):
    """Put the frozen keys under a new root, and return the store's URL."""
    url, rows = etcd.url(), json.loads(_ETCD_KEYS.read_text())
    leases = {0: 0}
    for row in rows:
        if row["lease"] not in leases:
            leases[row["lease"]] = etcd.post(0, "/v3/lease/grant", {"TTL": 600})["ID"]
        key = url.rpartition("/")[2] + row["key"].removeprefix("meshrdma")
        etcd.put(key, row["value"], leases[row["lease"]])
    return url


@pytest.fixture(params=["sqlite", "etcd"])
def client(request, tmp_path):
    if request.param == "etcd":
        store = _fill(request.getfixturevalue("etcd"))
    else:
        store = f"sqlite:///{shutil.copy(_DATABASE, tmp_path)}"
    settings = Settings(store=store, keep_finished=_FOR_EVER)
    with ServerThread(settings) as server, ctrlplane.Client(server.url, "team/a") as client:
        yield client


def test_the_fixture_has_every_lasting_kind_of_key():
    with closing(sqlite3.connect(f"file:{_DATABASE}?immutable=1", uri=True)) as database:
        keys = [key for (key,) in database.execute("SELECT CAST(key AS TEXT) FROM entries")]
    kinds = {key.removeprefix("fleet/").partition("/")[0] for key in keys}
    assert kinds >= {"agents", "wishes", "holdings", "topologies", "jobs", "regions"}


def test_agents_and_their_regions(client):
    assert client.list_agents({"role": "trainer"}) == ["trainer/0"]
    region = client.get_resource("trainer/0")["regions"]["kv 100%"]
    assert (region["dtype"], region["shape"], region["access"]) == ("float32", [2, 3], "r")


def test_the_topology_and_the_declared_connections(client):
    (rule,) = client.get_topology()["links"]
    assert (rule["kind"], rule["select"], rule["qp_num"]) == ("ring", {"role": "reader"}, 4)
    (link,) = client.topology_status()["links"]
    assert set(link["agents"]) == {"trainer/0", "absent"}


def test_commands_keep_their_outcomes_and_a_pending_one_still_runs(client):
    assert client.job("succeeded").result(DEADLINE) == {"loss": 0.25}
    assert client.job("cancelled").state == "cancelled"
    with pytest.raises(ctrlplane.CommandFailed, match="ZeroDivisionError"):
        client.job("failed").result(DEADLINE)
    with meshrdma.start_peer_agent(client.url, scope=client.scope) as agent:
        agent.on_command("later", lambda command: command.args)
        assert client.job("pending").result(DEADLINE) == [1, "two"]


@pytest.mark.parametrize("client", ["etcd"], indirect=True)
def test_a_report_a_large_result_and_a_running_command(client):
    assert client.get_resource("trainer/0")["status"] == {"step": 7}
    assert client.job("large").result(DEADLINE) == list(range(400))
    assert (client.job("running").state, client.job("running").agent) == ("running", "trainer/0")
    with meshrdma.start_peer_agent(
        client.url, "trainer/0", scope=client.scope, replace=True
    ) as agent:
        agent.on_command("train", lambda command: [command.args, command.attempt])
        assert client.job("running").result(DEADLINE) == [3, 2]


def test_the_versions_of_weights(client):
    with meshrdma.start_peer_agent(client.url, scope=client.scope) as agent:
        assert weights.latest(agent, "policy", timeout=DEADLINE) == 7
