"""Draining and stopping agents, and what their heartbeats and the metrics report."""

import json
import logging
import os

import httpx
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import ctrlplane
from meshrdma import TransferCancelled
from meshrdma._testing import Hooks
from tests.faults.control_plane import ControlPlane
from tests.fleet.support import command
from tests.fleet.test_commands import BlockingHandler
from tests.support.mesh import Mesh
from tests.support.waiting import DEADLINE, eventually


def test_a_drain_finishes_commands_and_takes_no_more(fleet):
    mesh, client = fleet
    worker = mesh.agent("worker")
    worker.on_command("work", handler := BlockingHandler())
    running, waiting = client.submit("work", 1), client.submit("work", 2)
    handler.next()
    client.drain("worker")
    assert client.get_resource("worker")["state"] == "draining"
    assert not worker.wait_stopped(0.1)
    handler.release.set()
    assert worker.wait_stopped(DEADLINE)
    assert (running.state, waiting.state) == ("succeeded", "pending")
    eventually(lambda: client.get_resource("worker")["state"] == "drained")
    assert client.broadcast("work") == {}


def test_a_broadcast_leaves_out_an_agent_whose_order_the_control_plane_has_forgotten():
    with (
        ControlPlane(10) as server,
        Mesh(server.url) as mesh,
        ctrlplane.Client(server.url, mesh.scope) as client,
    ):
        agents = {alias: mesh.agent(alias) for alias in ("running", "drained", "stopped")}
        client.drain("drained")
        client.stop("stopped")
        assert agents["drained"].wait_stopped(DEADLINE)
        assert agents["stopped"].wait_stopped(DEADLINE)
        server.kill()
        server.start(keep_store=False)
        eventually(lambda: all((client.get_resource(it) or {}).get("state") == it for it in agents))
        assert client.broadcast("work").keys() == {"running"}


def test_a_drain_waits_for_a_peers_transfer(mesh, client):
    owner, reader = mesh.agent("owner", transports=["tcp"]), mesh.target("reader")
    owner.register_tensor("data", np.ones(2**22, np.uint8))

    def begin(it):
        remote, offsets = it.agent.get_handle("data", "owner"), np.zeros(10**6, np.int64)
        local = it.agent.register_tensor("landing", np.zeros(2**22, np.uint8))
        it.endless = it.agent.read_many(
            local, remote, local_offsets=offsets, remote_offsets=offsets, lengths=2**22
        )

    reader.run(begin)
    client.drain("owner")
    eventually(lambda: Hooks(owner).peers()["reader"].link.is_draining)
    assert not owner.wait_stopped(0.1)
    assert reader.run(lambda it: it.endless.cancel())
    assert owner.wait_stopped(DEADLINE)


def test_stop_wakes_at_once_and_concerns_one_run(fleet):
    mesh, client = fleet
    worker = mesh.agent("worker")
    worker.on_command("work", handler := BlockingHandler())
    job = client.submit("work", 1)
    handler.next()
    client.stop("worker")
    assert worker.wait_stopped(DEADLINE)
    client.drain("worker")
    assert client.get_resource("worker")["state"] == "stopped"
    handler.release.set()
    assert job.result(DEADLINE) == 1
    worker.shutdown()
    successor = mesh.agent("worker")
    successor.on_command("work", handler)
    assert client.submit("work", 2).result(DEADLINE) == 2
    assert not successor.wait_stopped(0)
    successor.shutdown()
    assert successor.wait_stopped(0)


@pytest.mark.parametrize("order", ["drain", "stop"])
def test_orders_from_the_command_line(mesh, client, order):
    worker = mesh.agent("worker")
    refused = command(client, order, "wroker")
    assert (refused.returncode, "did you mean 'worker'" in refused.stderr) == (1, True)
    assert json.loads(command(client, order, "worker", "--json").stdout)["order"] == order
    assert worker.wait_stopped(DEADLINE)


def test_heartbeats_carry_capabilities_status_load_and_counters(fleet):
    mesh, client = fleet
    agent, owner = mesh.agent("agent"), mesh.agent("owner")
    owner.register_tensor("data", np.zeros(100, np.uint8))
    agent.register_tensor("own", np.zeros(7, np.uint8))
    agent.remote("owner", "data").read().wait(DEADLINE)
    agent.set_status({"step": np.int64(3), "loss": float("nan")})
    eventually(lambda: client.get_resource("agent")["status"] == {"step": 3, "loss": None})
    resource = client.get_resource("agent")
    assert resource.keys() == agent.get_resource().keys()
    assert 1 <= resource["capabilities"]["cpus"] <= os.cpu_count()
    assert resource["capabilities"]["memory_bytes"] > resource["load"]["resident_bytes"] > 2**20
    assert (resource["load"]["regions"], resource["load"]["registered_bytes"]) == (1, 7)
    assert resource["counters"]["local"]["bytes_read"] == 100
    for status, error in (
        ([], TypeError),
        ({"a": object()}, TypeError),
        ({"a": "x" * 2**15}, ValueError),
    ):
        with pytest.raises(error, match="status"):
            agent.set_status(status)


def test_stats_and_metrics_count_by_transport_and_outlast_their_agent(own_mesh, caplog):
    reader, owner = own_mesh.agent('re"ader\\'), own_mesh.agent("owner")
    owner.register_tensor("data", data := np.zeros(2**20, np.uint8))
    remote = reader.remote("owner", "data")
    for _ in range(100):
        remote[:8].read().wait(DEADLINE)
    reader.connect_to("owner", transport="tcp").wait(DEADLINE)
    remote.write(data.copy()).wait(DEADLINE)
    offsets = np.zeros(10**5, np.int64)
    endless = reader.read_many(
        reader.register_tensor("landing", data.copy()),
        reader.get_handle("data", "owner"),
        local_offsets=offsets,
        remote_offsets=offsets,
        lengths=2**20,
    )
    endless.cancel()
    assert isinstance(endless.exception(DEADLINE), TransferCancelled)

    stats = json.loads(json.dumps(reader.stats()))
    local, tcp = stats["transports"]["local"], stats["transports"]["tcp"]
    assert (local["reads"], local["bytes_read"], local["writes"]) == (100, 800, 0)
    assert (tcp["writes"], tcp["bytes_written"], tcp["errors"]) == (
        1,
        2**20,
        {"TransferCancelled": 1},
    )
    assert sum(local["latency_histogram"].values()) == 100
    assert 0 < tcp["latency_seconds"] < DEADLINE
    assert stats["reads"] == stats["peers"]["owner"]["reads"] == 100

    reader.shutdown()
    samples = metrics_of(own_mesh.url)
    assert samples["meshrdma_transfer_bytes_total", "read", "local"] == 800
    assert samples["meshrdma_transfers_total", "write", "tcp"] == 1
    assert samples["meshrdma_transfer_errors_total", "TransferCancelled", "tcp"] == 1
    assert samples["meshrdma_transfer_seconds_count", "local"] == 100
    assert samples["meshrdma_agents", own_mesh.scope, "running"] == 1
    assert not [record for record in caplog.records if record.levelno > logging.INFO]


def test_a_scopes_name_stays_text_in_metrics(own_mesh):
    scope = 'a"} 1 \\n{b'
    with ctrlplane.Client(own_mesh.url, scope) as client:
        client.submit("work")
    assert metrics_of(own_mesh.url)["meshrdma_jobs", scope, "pending"] == 1


def metrics_of(url):
    text = httpx.get(f"{url}/metrics", trust_env=False).text
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
