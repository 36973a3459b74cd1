"""An etcd that is overloaded, or whose storage quota is filling up."""

import contextlib
import logging
import secrets
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ctrlplane
from ctrlplane._client.membership import Membership
from ctrlplane._schema.models import Changes, Report
from ctrlplane._server.embedded import ServerThread
from ctrlplane._server.settings import Settings
from ctrlplane._server.store import etcd_compaction
from meshrdma._testing import Hooks
from tests.control.support import record
from tests.operations.etcd_proxy import EtcdProxy
from tests.support.etcd import QUICK, Etcd, encode
from tests.support.mesh import Mesh
from tests.support.waiting import DEADLINE, eventually

_QUOTA = 16 * 2**20
_LEASE = 2


@pytest.fixture
def small_etcd():
    # The size that etcd reports lags by a batch, which must be small beside so small a quota.
    flags = [f"--quota-backend-bytes={_QUOTA}", "--backend-batch-interval=10ms"]
    with Etcd(1, *QUICK, *flags) as etcd:
        yield etcd


@contextlib.contextmanager
def _serving(store, **settings):
    with (
        ServerThread(Settings(store=store, **settings)) as server,
        Mesh(server.url) as mesh,
        ctrlplane.Client(server.url, mesh.scope) as client,
    ):
        yield mesh.agent("a"), client


def _idle_lease(etcd):
    """Return a test of whether a lease that nobody renews, and that is a little longer, is over."""
    lease = etcd.post(0, "/v3/lease/grant", {"TTL": _LEASE + 1})["ID"]
    return lambda: int(etcd.post(0, "/v3/lease/timetolive", {"ID": lease}).get("TTL", 0)) < 0


def test_too_many_requests_are_waited_out_and_cost_no_lease(small_etcd, caplog):
    with (
        EtcdProxy(small_etcd.clients[0]) as proxy,
        _serving(proxy.url, lease=_LEASE) as (agent, client),
        ThreadPoolExecutor(2) as pool,
    ):
        agent.on_command("ping", lambda command: "pong")
        proxy.is_overloaded = True
        registering = pool.submit(agent.register_tensor, "x", np.zeros(1))
        submitting = pool.submit(client.submit, "ping")
        eventually(_idle_lease(small_etcd))
        assert client.list_agents() == ["a"]
        assert 2 <= proxy.refused < 100
        proxy.is_overloaded = False
        registering.result(DEADLINE)
        assert submitting.result(DEADLINE).result(DEADLINE) == "pong"
        eventually(lambda: "x" in client.get_resource("a")["regions"])
        assert Hooks(agent).rejoins() == 0
    assert not [each for each in caplog.records if each.levelno >= logging.ERROR]


def _has_history(etcd, revision):
    try:
        etcd.post(0, "/v3/kv/range", {"key": encode("other"), "revision": str(revision)})
    except urllib.error.HTTPError as error:
        with error:
            if b"compacted" in error.read():
                return False
        raise
    return True


def _churn(agent, share):
    """Write that share of the quota, of which nearly all becomes history."""
    size = 2**16
    for _ in range(int(_QUOTA * share / size)):
        agent.announce("topic", secrets.token_hex(size // 2))


def test_history_is_compacted_only_once_it_threatens_the_quota(small_etcd):
    with _serving(small_etcd.url()) as (agent, _):
        first = small_etcd.put("other", "kept")
        _churn(agent, 0.3)
        assert _has_history(small_etcd, first)
        _churn(agent, 1)
        recent = small_etcd.put("another")
        _churn(agent, 0.05)
        assert not _has_history(small_etcd, first)
        assert _has_history(small_etcd, recent)
        assert "errors" not in small_etcd.post(0, "/v3/maintenance/status", {})
        assert Hooks(agent).rejoins() == 0


def test_old_history_goes_sooner_than_recent_history(small_etcd, monkeypatch):
    monkeypatch.setattr(etcd_compaction, "_CRITICAL", 1)
    with _serving(small_etcd.url()) as (agent, _):
        first = small_etcd.put("other")
        _churn(agent, 0.4)
        assert _has_history(small_etcd, first)
        monkeypatch.setattr(etcd_compaction, "_KEEP_SECONDS", 0)
        _churn(agent, 0.05)
        eventually(lambda: not _has_history(small_etcd, first))


def _fill(etcd):
    with pytest.raises(urllib.error.HTTPError) as caught:
        [etcd.put("other", bytes(2**20)) for _ in range(100)]
    caught.value.close()


@pytest.mark.parametrize("last_report", [None, Report(serial=1)], ids=["silent", "reporting"])
def test_an_agent_can_leave_a_full_etcd(small_etcd, last_report):
    with (
        ServerThread(Settings(store=small_etcd.url(), lease=600)) as server,
        ctrlplane.Client(server.url) as client,
    ):
        member = Membership(client, timeout=DEADLINE)
        member.join(record("a"), Changes())
        _fill(small_etcd)
        with pytest.raises(ctrlplane.ControlPlaneError, match="NOSPACE"):
            member.leave(DEADLINE, last_report)
        eventually(lambda: client.list_agents() == [])


def test_a_full_etcd_is_named_and_its_agents_stay_listed(small_etcd):
    store = small_etcd.url()
    with _serving(store, lease=_LEASE) as (agent, client):
        is_over = _idle_lease(small_etcd)
        _fill(small_etcd)
        with pytest.raises(ctrlplane.ControlPlaneError, match=r"NOSPACE.*alarm disarm"):
            client.submit("ping")
        agent.register_tensor("x", np.zeros(1))
        eventually(is_over)
        with (
            ServerThread(Settings(store=store)) as late,
            ctrlplane.Client(late.url, client.scope) as reader,
        ):
            assert reader.list_agents() == ["a"]

        header = small_etcd.post(0, "/v3/maintenance/status", {})["header"]
        small_etcd.post(0, "/v3/kv/compaction", {"revision": header["revision"], "physical": True})
        small_etcd.post(0, "/v3/maintenance/defragment", {})
        alarm = {"action": "DEACTIVATE", "memberID": header["member_id"], "alarm": "NOSPACE"}
        small_etcd.post(0, "/v3/maintenance/alarm", alarm)
        eventually(lambda: "x" in client.get_resource("a")["regions"])
