"""The rates, latencies, errors and served bytes that the status page gets from real agents."""

import asyncio
import time

import msgspec
import numpy as np
import pytest

import ctrlplane
import meshrdma
from ctrlplane._schema.limits import MAX_SPECS
from ctrlplane._schema.models import LinkReport, Recent, Report, Traffic
from ctrlplane._schema.reports import fitted
from ctrlplane._server.embedded import ServerThread
from ctrlplane._server.services.pacing import paced
from ctrlplane._server.settings import Settings
from meshrdma._fleet import reporter, traffic
from tests.control.support import record
from tests.fleet.simulated import join
from tests.fleet.support import dashboard
from tests.support.waiting import DEADLINE, eventually

SIZE = 2**20


@pytest.fixture(autouse=True)
def _short_window(monkeypatch):
    for module in (reporter, traffic):
        monkeypatch.setattr(module, "WINDOW_SECONDS", 0.2)


def totals(client, alias):
    flow = dashboard(client, alias=alias)["detail"]["row"]["flow"] or {}
    return [flow.get(name) for name in ("fetched", "served", "written", "received")]


@pytest.mark.parametrize("transport", ["local", "tcp"])
def test_served_bytes_outlast_links_and_initiators_but_not_the_target(fleet, transport):
    mesh, client = fleet
    mesh.transport = transport
    target = mesh.agent("target")
    target.register_tensor("data", np.ones(SIZE, np.uint8))
    for alias in ("reader", "other", "reader"):
        agent = mesh.agent(alias)
        for _ in range(2):
            agent.connect_to("target").wait(DEADLINE)
            agent.remote("target", "data").read(np.empty(SIZE, np.uint8)).wait()
            agent.disconnect("target")
        agent.connect_to("target").wait(DEADLINE)
        agent.remote("target", "data")[:100].write(np.zeros(100, np.uint8)).wait()
        agent.shutdown()
    eventually(lambda: totals(client, "target") == [0, 6 * SIZE, 0, 300])
    target.shutdown()
    mesh.agent("target")
    eventually(lambda: totals(client, "target") == [0, 0, 0, 0])


def test_rates_and_latencies_are_current_and_errors_outlast_the_peer(fleet):
    mesh, client = fleet
    mesh.transport = "tcp"
    reader, target = mesh.agent("reader"), mesh.target("target")
    target.register("data", SIZE)
    remote, into = reader.remote("target", "data"), np.empty(SIZE, np.uint8)

    def link():
        rows = dashboard(client)["links"]["rows"]
        return rows[0] if rows else {}

    def read_until_shown():
        remote.read(into).wait()
        return (row := link()).get("mean_seconds") and row

    busy = eventually(read_until_shown)
    assert busy["rates"] == [0, pytest.approx(SIZE * busy["transfer_rate"], rel=0.01)]
    assert 0 < busy["mean_seconds"] <= busy["p99_seconds"]
    eventually(lambda: link()["mean_seconds"] is None and link()["rates"] == [0, 0])
    eventually(lambda: link()["moved"] == [0, reader.stats()["bytes_read"]])

    target.freeze()
    with pytest.raises(meshrdma.TransferTimeout):
        remote.read(into, timeout=0.05).wait()
    target.kill()
    error = {"alias": "reader", "peer": "target", "kind": "TransferTimeout", "count": 1}
    eventually(
        lambda: (now := dashboard(client))["lost"]["total"] and error in now["errors"]["rows"]
    )


def test_the_rates_of_an_old_report_are_not_shown_as_current():
    with ServerThread(Settings(lease=1.2)) as server, ctrlplane.Client(server.url) as client:
        member = join(client, record("stuck"))
        recent = Recent(1000, 0, 1, 0.1, 1.0)
        member.heartbeat(Report(1, traffic={"peer": Traffic("run", recent=recent)}))

        def row():
            member.heartbeat()  # It keeps its lease, and sends no report.
            return dashboard(client)["agents"]["rows"][0]

        assert row()["flow"]["rate_in"] == 1000
        assert eventually(lambda: row()["overdue_age"]) >= 1
        assert row()["flow"]["rate_in"] == 0
        assert dashboard(client)["counts"]["overdue"] == 1


@pytest.mark.parametrize(("length", "keeps_all_links"), [(20, True), (256, False)])
def test_the_largest_report_fits_through_a_reverse_proxy(length, keeps_all_links):
    aliases = [f"{index:0{length}}" for index in range(MAX_SPECS)]
    links = dict.fromkeys(aliases, LinkReport("rdma", "x" * 512, "control"))
    usage = dict.fromkeys(aliases, Traffic("r" * 32, 2**60, 2**60, {"TransferTimeout": 1}))
    report = fitted(Report(1, links=links, traffic=usage))
    assert len(msgspec.json.encode(report)) < 2**20 - 4096
    assert report.links
    assert (len(report.links) == MAX_SPECS) == keeps_all_links


def test_a_paced_loop_lets_other_tasks_run():
    async def main():
        turns = 0

        async def other():
            nonlocal turns
            while True:
                turns += 1
                await asyncio.sleep(0)

        task = asyncio.create_task(other())
        seen = {time.sleep(0.002) or turns async for _ in paced(range(20))}
        task.cancel()
        return seen

    assert len(asyncio.run(main())) == 20
