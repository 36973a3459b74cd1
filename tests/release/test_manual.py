"""Runs every Python sample of the manual, in the scene that its page takes for granted."""

import asyncio
import contextlib
import logging
import os
import re
import signal
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import yaml

import ctrlplane
import meshrdma
from meshrdma import weights
from tests.cuda import driver
from tests.faults.network import Network
from tests.release.pages import PAGES, Page, samples
from tests.support.process import Process
from tests.support.waiting import DEADLINE, eventually


@pytest.fixture
def client(mesh):
    with ctrlplane.Client(mesh.url, mesh.scope) as client:
        yield client


def test_every_page_with_samples_has_a_test():
    # test_api_reference.py and each integration's test_page.py run those.
    for page in {path.stem for path in PAGES} - {"api", "ray", "torchft"}:
        assert not samples(page) or f"test_{page.lower().replace('-', '_')}" in globals(), page


def test_every_link_leads_somewhere():
    for path in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
            linked = path.parent / target if target else path
            assert linked.exists(), (path.name, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, (path.name, target, anchor)


def test_readme(capsys):
    with Page("README") as page:
        page.run_next()
    assert capsys.readouterr().out == "meshrdma.Notification(peer='decode', payload=b'done')\n"


@pytest.mark.system
def test_getting_started(tmp_path):
    """As printed: its shell commands too, with each of the three on a host of its own."""
    for program in samples("getting-started"):
        (tmp_path / program.split()[1]).write_text(program)
    _, serve, join = samples("getting-started", "sh")
    variables = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "HOME": str(tmp_path)}

    def start(it, script):
        pipe = subprocess.PIPE
        it.job = subprocess.Popen(
            ["sh", "-ec", script], cwd=tmp_path, env=variables, stdout=pipe, stderr=pipe, text=True
        )
        return it.job.pid

    with Network() as network:
        server, owner, reader = (network.wired_host() for _ in range(3))
        serve, join = (text.replace("10.0.0.1", server.address) for text in (serve, join))
        scripts = {
            reader: f"{join}exec python reader.py",
            owner: f"{join}exec python owner.py",
            server: serve.replace("ctrlplane", "exec ctrlplane"),
        }
        for host, script in scripts.items():
            host.run(start, script)
            network.callback(host.run, lambda it: it.job.send_signal(signal.SIGKILL))
        printed = [host.run(lambda it: it.job.communicate()) for host in (reader, owner)]
    assert printed == [
        ("tcp\n[[ 4.  6.]\n [ 8. 10.]]\n", ""),
        ("meshrdma.Notification(peer='reader', payload=b'thanks')\n", ""),
    ]


def test_direct_agents(capsys):
    with Page("direct-agents") as page:
        page.run_next()
    assert capsys.readouterr().out == "[0 1 2 3]\n"


def test_tensors(mesh):
    import torch

    agent, trainer, prefill = mesh.agent(), mesh.agent("trainer"), mesh.agent("prefill")
    matrix, row, fused = torch.rand(300, 600), torch.rand(600), torch.zeros(600, 3)
    trainer.register_tensor("weights", matrix)
    caches = {f"kv.{layer}": np.random.rand(2, 50, 2, 8, 2) for layer in range(80)}
    prefill.register_tensors(caches)
    with Page("tensors", agent=agent, torch=torch) as page:
        page.run_next(tensor=torch.ones(3), model=torch.nn.Linear(2, 2))
        assert agent.list_mem_keys() == ["bias", "kv.0", "weight", "weights"]
        assert page.run_next(fused=fused, row=row)["rows"].equal(matrix[128:256, :512])
        assert (fused[:, 0].equal(matrix[0]), matrix[3].equal(row)) == (True, True)
        layers = page.run_next(layers=[np.zeros((2, 10, 2, 4, 2)) for _ in caches])["layers"]
        assert np.array_equal(layers[79][:, 1], caches["kv.79"][:, 42, :, :4])
        layers = [np.zeros((2, 10, 2, 8, 2)) for _ in caches]
        assert not page.run_next(prefill=prefill, layers=layers)["lease"].live
        assert np.array_equal(layers[9][:, 0], caches["kv.9"][:, 7])
        halves = [[np.zeros((2, 2, 2, 2, 2)) for _ in caches] for _ in range(2)]
        assert page.run_next(destinations=halves)["rate"] > 0
        assert np.array_equal(halves[1][3][:, 0], caches["kv.3"][:, 42, :, 2:4])
        fetch = page.run_next(names=list(caches), layers=layers, free=[4])["fetch"]
        asyncio.run(fetch(types.SimpleNamespace(peer="prefill", blocks=[6])))
        assert np.array_equal(layers[5][:, 4], caches["kv.5"][:, 6])


def test_weights(mesh):
    import torch

    trainer, replica = mesh.agent(), mesh.agent()
    model = torch.nn.ModuleDict({f"{part}_proj": torch.nn.Linear(4, 8, False) for part in "qkv"})
    loaded = {}
    engine = types.SimpleNamespace(
        load_weights=lambda pairs: loaded.update((name, it.clone()) for name, it in pairs)
    )
    with Page("weights", trainer=trainer, replica=replica, model=model) as page:
        assert page.run_next(step=5, version=None)["version"] == 5
        assert page.run_next(pause=contextlib.nullcontext)["pulled"].version == 5
        page.run_next(agent=trainer, step=4, rank=0, world_size=1)
        assert weights.latest(replica, "policy", newer_than=5, timeout=0) == 4
        qkv = page.run_next(agent=replica, qkv=torch.zeros(6, 4), lo=2, hi=4, n=2)["qkv"]
        assert qkv.equal(torch.cat([each.weight[2:4] for each in model.values()]))
        page.run_next(engine=engine)
        torch.testing.assert_close(loaded, dict(model.state_dict()))
        assert len(page.run_next(engine_on_meta=engine)["parts"]) == 3
        torch.testing.assert_close(loaded, dict(model.state_dict()))
        page.run_next()
        assert weights.pull(replica, "policy", into=model).version == 5


def test_fleet(mesh, client, monkeypatch, tmp_path):
    (topology,) = samples("fleet", "yaml")
    (file := tmp_path / "mesh.yaml").write_text(topology)
    client.apply_topology(file)
    assert len(client.get_topology()["links"]) == len(yaml.safe_load(topology)["links"])

    mesh.agent("reader", labels={"role": "reader"})
    with Page("fleet", meshrdma=meshrdma, client=client) as page:
        names = page.run_next(agent=mesh.agent(labels={"role": "worker"}))
        assert (names["job"].result(0), list(names["jobs"])) == ({"loss": 0.25}, ["reader"])

        with ctrlplane.embedded() as ctrl, ctrlplane.Client(ctrl.url) as operator:
            monkeypatch.setenv("MESHRDMA_CTRL_URL", ctrl.url)
            with ThreadPoolExecutor(1) as thread:
                worker = thread.submit(page.run_next)
                eventually(lambda: (operator.get_resource("worker-3") or {}).get("status"))
                operator.drain("worker-3")
                worker.result(DEADLINE)
            for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}.items():
                monkeypatch.setenv(name, value)
            with page.run_next()["agent"]:
                assert operator.list_agents({"role": "trainer"}) == ["rank-1"]


def test_cuda(mesh):
    def run(it, url, scope):
        contents = np.random.rand(64, 16, 8, 128).astype(np.float16)
        agent = meshrdma.start_peer_agent(url, scope=scope)
        prefill = meshrdma.start_peer_agent(url, "prefill", scope=scope)
        prefill.register_tensor("kv", driver.Array(contents))
        with Page("cuda", agent=agent, stream=driver.Stream()) as page:
            return np.array_equal(driver.download(page.run_next()["cache"]), contents)

    process = Process()  # a driver cannot be unloaded
    mesh.callback(process.kill)
    assert process.run(run, mesh.url, mesh.scope)


def test_control_plane():
    with Page("control-plane") as page:
        assert page.run_next()["client"].scope == "default"


def test_dlslime():
    with Page("dlslime") as page:
        assert page.run_next()["PeerAgent"].__module__.startswith("meshrdma.integrations.dlslime")
        assert page.run_next()["start_peer_agent"] is meshrdma.start_peer_agent


def test_troubleshooting(monkeypatch, caplog):
    caplog.set_level(logging.WARNING, "meshrdma")  # which puts it back afterwards
    monkeypatch.setattr(logging.root, "handlers", [])
    with Page("troubleshooting") as page:
        page.run_next()
    assert logging.getLogger("meshrdma").isEnabledFor(logging.DEBUG)
