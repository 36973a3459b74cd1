"""etcd is wiped, or restored from a backup, under live replicas and agents."""

import collections
import contextlib
import threading
import types

import numpy as np
import pytest

import ctrlplane
from ctrlplane._server.embedded import ServerThread
from ctrlplane._server.settings import Settings
from meshrdma._testing import Hooks
from tests.operations.etcd_proxy import EtcdProxy
from tests.support.etcd import QUICK, Etcd, encode
from tests.support.mesh import Mesh
from tests.support.waiting import DEADLINE, eventually

# With a lease this long, nothing recovers merely because a heartbeat was due.
_LEASE = 600


class Fleet(contextlib.ExitStack):
    """An etcd, two replicas with a client each, and a mesh that may use either replica."""

    def __init__(self, lease=_LEASE):
        super().__init__()
        self.etcd = self.enter_context(Etcd(1, *QUICK))
        self._store, self._lease = self.etcd.url(), lease
        self._replicas = self.enter_context(contextlib.ExitStack())
        self._ports = [int(self.etcd.reserve().partition(":")[2]) for _ in range(2)]
        urls = self.start_replicas()
        self.mesh = self.enter_context(Mesh(",".join(urls)))
        self.clients = [self.enter_context(ctrlplane.Client(url, self.mesh.scope)) for url in urls]

    def start_replicas(self):
        settings = [Settings(port=it, store=self._store, lease=self._lease) for it in self._ports]
        return [self._replicas.enter_context(ServerThread(each)).url for each in settings]

    def stop_replicas(self):
        self._replicas.close()

    def restore(self, backup, how="plain"):
        revision = self.etcd.put("other")

        def grow():
            """Make the revision pass the old one, also for the marker that replicas watch."""
            while self.etcd.put("other") <= revision:
                pass
            self.etcd.put(f"{self._store.rpartition('/')[2]}/fleet/")

        if how == "replicas_too":
            self.stop_replicas()
        if how == "wiped":
            self.etcd.flags.append("--initial-cluster-token=another")
        meanwhile = grow if how == "grown" else None
        self.etcd.restart(data=None if how == "wiped" else backup, meanwhile=meanwhile)
        if how == "replicas_too":
            self.start_replicas()

    def both_show(self, read, expected):
        for client in self.clients:
            eventually(lambda client=client: read(client) == expected, f"{expected}")


def _regions(client, alias):
    return sorted((client.get_resource(alias) or {}).get("regions", ()))


def _declared(client):
    return [sorted(link["agents"]) for link in client.topology_status()["links"]]


@pytest.mark.parametrize("how", ["wiped", "plain", "grown", "replicas_too"])
def test_what_live_agents_have_published_becomes_current_again(how):
    with Fleet() as fleet:
        mesh = fleet.mesh
        owner, idle, first_run = map(mesh.agent, ["owner", "idle", "restarted"])
        owner.register_tensor("old", np.arange(4))
        owner.announce("topic", "old")
        owner.connect_to("old-peer")
        fleet.both_show(_declared, [["old-peer", "owner"]])
        backup = fleet.etcd.back_up()

        owner.unregister_memory_region("old")
        owner.register_tensor("new", np.arange(4))
        owner.announce("topic", "new")
        owner.disconnect("old-peer")
        owner.connect_to("restarted")
        first_run.shutdown()
        second_run, late = mesh.agent("restarted"), mesh.agent("late")
        second_run.register_tensor("second", np.arange(5))
        remote = owner.remote("restarted", "second")
        fleet.both_show(_declared, [["owner", "restarted"]])
        link = Hooks(owner).peers()["restarted"].link.id
        fleet.restore(backup, how)

        fleet.both_show(lambda client: _regions(client, "owner"), ["new"])
        fleet.both_show(lambda client: _regions(client, "restarted"), ["second"])
        fleet.both_show(_declared, [["owner", "restarted"]])
        fleet.both_show(ctrlplane.Client.list_agents, ["idle", "late", "owner", "restarted"])
        assert late.announcements("topic").by_peer == {"owner": "new"}
        assert list(remote.read().wait(DEADLINE)) == [0, 1, 2, 3, 4]
        assert Hooks(owner).peers()["restarted"].link.id == link
        newcomer = mesh.agent("newcomer")
        assert list(newcomer.remote("owner", "new").read().wait(DEADLINE)) == [0, 1, 2, 3]
        assert Hooks(idle).rejoins() == 0 or how in ("wiped", "replicas_too")


def test_an_earlier_run_that_comes_back_breaks_no_link():
    with Fleet() as fleet:
        with fleet.mesh.agent("restarted"):
            reader = fleet.mesh.agent("reader")
            reader.connect_to("restarted")
            fleet.both_show(_declared, [["reader", "restarted"]])
            backup = fleet.etcd.back_up()
        target = fleet.mesh.target("restarted")
        target.register("x", 8)
        reader.remote("restarted", "x").read().wait(DEADLINE)
        link = Hooks(reader).peers()["restarted"].link.id
        target.freeze()  # It cannot take its alias back before the reader has seen the earlier run.
        fleet.restore(backup)
        eventually(lambda: not Hooks(reader).peers()["restarted"].is_listed)
        target.thaw()
        eventually(lambda: Hooks(reader).peers()["restarted"].is_listed)
        assert Hooks(reader).peers()["restarted"].link.id == link


def test_an_agent_that_had_left_comes_back_for_only_one_term():
    with Fleet(lease=2) as fleet:
        fleet.mesh.agent("stays")
        with fleet.mesh.agent("gone"):
            backup = fleet.etcd.back_up()
        fleet.restore(backup)
        fleet.both_show(ctrlplane.Client.list_agents, ["stays"])
        fleet.mesh.agent("gone")


def test_a_watch_that_a_proxy_keeps_open_to_the_old_etcd_is_given_up():
    with (
        Etcd(1, *QUICK) as old,
        Etcd(1, *QUICK) as new,
        EtcdProxy(old.clients[0]) as proxy,
        ServerThread(Settings(store=proxy.url, lease=_LEASE)) as server,
        Mesh(server.url) as mesh,
        ctrlplane.Client(server.url, mesh.scope) as client,
    ):
        mesh.agent("a").register_tensor("x", np.arange(4))
        proxy.upstream = new.clients[0]
        eventually(lambda: _regions(client, "a") == ["x"])


def _worker(fleet):
    """Start an agent whose handler counts its calls, and waits until its job is released."""
    it = types.SimpleNamespace(
        calls=collections.Counter(), release=collections.defaultdict(threading.Event)
    )

    def work(command):
        it.calls[command.id] += 1
        it.release[command.id].wait(DEADLINE)
        return command.args

    it.agent = fleet.mesh.agent("worker")
    it.agent.on_command("work", work)
    return it


def test_no_job_runs_again():
    with Fleet() as fleet:
        client, other = fleet.clients
        worker, ids = _worker(fleet), ["ran", "queued", "cancelled", "running", "waiting"]
        releases = {id: worker.release[id] for id in ids}
        jobs = {id: client.submit("work", id, id=id, retries=1) for id in ids}
        eventually(lambda: worker.calls["ran"])
        backup = fleet.etcd.back_up()

        jobs["cancelled"].cancel()
        releases["ran"].set()
        releases["queued"].set()
        eventually(lambda: worker.calls["running"])
        forgotten = client.submit("work")
        assert other.job("running").state == "running"
        fleet.restore(backup)

        with pytest.raises(ctrlplane.CommandFailed, match="no longer knows"):
            forgotten.result(DEADLINE)
        releases["running"].set()
        releases["waiting"].set()
        for id in ("running", "waiting"):
            assert other.job(id).result(DEADLINE) == id
        fleet.stop_replicas()  # What follows must therefore come from etcd.
        fleet.start_replicas()
        for id in ("ran", "queued"):
            with pytest.raises(ctrlplane.CommandFailed, match=r"'succeeded', but .* restore"):
                other.job(id).result(DEADLINE)
        assert other.job("cancelled").state == "cancelled"
        assert worker.calls == dict.fromkeys(["ran", "queued", "running", "waiting"], 1)


def test_an_agent_does_not_repeat_an_attempt_that_no_replica_remembers():
    with Fleet() as fleet:
        client, worker = fleet.clients[0], _worker(fleet)
        release, job = worker.release["job"], client.submit("work", id="job")
        eventually(lambda: worker.calls)
        backup = fleet.etcd.back_up()
        release.set()
        job.result(DEADLINE)
        eventually(lambda: not Hooks(worker.agent).running_commands())
        fleet.restore(backup, "replicas_too")
        with pytest.raises(ctrlplane.CommandFailed, match="has run already"):
            client.job("job").result(DEADLINE)
        assert worker.calls == {"job": 1}


def test_a_restart_of_etcd_or_the_deletion_of_its_keys_loses_no_agent(caplog):
    with Fleet() as fleet:
        agent = fleet.mesh.agent("a")
        fleet.etcd.restart()
        agent.register_tensor("x", np.arange(4))
        fleet.both_show(lambda client: _regions(client, "a"), ["x"])
        assert Hooks(agent).rejoins() == 0
        assert "reading all of its keys again" not in caplog.text
        fleet.etcd.post(0, "/v3/kv/deleterange", {"key": encode("\0"), "range_end": encode("\0")})
        eventually(Hooks(agent).rejoins)
        fleet.both_show(lambda client: _regions(client, "a"), ["x"])
