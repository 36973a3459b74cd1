"""A misspelt name gets the nearest names in its error."""

import re
import subprocess
import sys
import time

import numpy as np
import pytest

import ctrlplane
import meshrdma
from ctrlplane._schema.spelling import did_you_mean
from meshrdma import RegionNotFound, weights
from tests.support.waiting import DEADLINE, eventually

SHORT = 0.05


def suggests(call, name):
    """A timeout does not wait for its suggestion, so on a busy machine only a later one has it."""

    def has_suggestion():
        with pytest.raises((meshrdma.MeshError, TimeoutError)) as caught:
            call()
        return f"did you mean {name!r}?" in str(caught.value)

    eventually(has_suggestion, "the suggestion")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("vk", "'kv'"),
        ("PREFILL-0", "'prefill-0'"),
        ("prefill", "'prefill-0' or 'prefill-1'"),
        ("layer.7.wieght", "'layers.7.weight'"),
        ("decode", None),
        ("\N{SNOWMAN}", None),
    ],
)
def test_the_nearest_names(typed, meant):
    known = ["kv", "prefill-0", "prefill-1", *(f"layers.{i}.weight" for i in range(10))]
    hint = did_you_mean(typed, dict.fromkeys(known))
    assert hint == (f"; did you mean {meant}?" if meant else "")


def test_the_cost_does_not_grow_with_the_number_of_names():
    def seconds(known, name):
        began = time.thread_time()
        did_you_mean(name, known)
        return time.thread_time() - began

    few, many = ({f"layers.{i}.weight": None for i in range(n)} for n in (1000, 100_000))
    assert did_you_mean("layers.98765.wieght", many) == "; did you mean 'layers.98765.weight'?"
    for name in ("lyaers.98765.wieght", "x" * 1024):
        assert min(seconds(many, name) for _ in range(3)) < 5 * seconds(few, name)


ALIAS_CALLS = {
    "wait": lambda it: it.connect_to("perfill").wait(SHORT),
    "remote": lambda it: it.remote("perfill", "kv"),
    "remote_async": lambda it: it.remote_async("perfill", "kv", timeout=SHORT).wait(),
    "retain": lambda it: it.retain("perfill", "kv", timeout=SHORT).wait(),
    "read": lambda it: it.read("perfill", [("kv", 0, 0, 1)], timeout=SHORT),
    "notify": lambda it: it.notify("perfill", b"", timeout=SHORT).wait(),
    "send": lambda it: it.send("perfill", b"x").wait(),
    "large_send": lambda it: it.send("perfill", bytes(2**21), timeout=SHORT).wait(),
}


@pytest.mark.parametrize("call", ALIAS_CALLS)
def test_an_alias(mesh, call):
    mesh.agent("prefill")
    mesh.agent("perfil", scope=f"{mesh.scope}-other")
    agent = mesh.agent("perfill2", timeout=0.25 if call in ("remote", "send") else DEADLINE)
    agent.register_tensor("kv", bytearray(1))
    suggests(lambda: ALIAS_CALLS[call](agent), "prefill")


def test_the_alias_of_a_killed_agent_is_not_called_misspelt(mesh):
    agent, client = mesh.agent(), mesh.enter_context(ctrlplane.Client(mesh.url, mesh.scope))
    mesh.agent("decode-1")
    (killed := mesh.target("decode-2")).await_watch(client)
    killed.kill()
    eventually(lambda: "decode-2" not in client.list_agents())
    with pytest.raises(ctrlplane.ControlPlaneError, match="it is lost"):
        client.drain("decode-2")

    def is_explained():
        with pytest.raises(meshrdma.ConnectTimeout) as caught:
            agent.connect_to("decode-2").wait(SHORT)
        return "one had it earlier" in str(caught.value)

    eventually(is_explained, "the explanation")


def test_the_alias_of_a_contact(mesh):
    mesh.url = None
    agent = mesh.agent()
    agent.connect_to(mesh.agent("prefill").contact).wait(DEADLINE)
    suggests(lambda: agent.notify("perfill", b"", timeout=SHORT).wait(), "prefill")
    with pytest.raises(ValueError, match="did you mean 'prefill'"):
        agent.connect_to("perfill")


def test_a_region_but_never_an_unlisted_one(mesh):
    owner, agent = mesh.agent("owner"), mesh.agent()
    owner.register_tensors({f"block-{i}": bytearray(1) for i in range(2000)})
    owner.register_tensor("kv-cache", bytearray(1))
    owner.register_tensors({"kv-cahe": bytearray(1), "private": bytearray(1)}, listed=False)
    for call in (
        owner.get_handle,
        owner.unregister_memory_region,
        lambda name: agent.remote("owner", ["block-0", name, "another"]),
        lambda name: agent.get_handle(name, "owner"),
    ):
        with pytest.raises(RegionNotFound, match=r"did you mean 'kv-cache'\?$"):
            call("kv-cahce")
        with pytest.raises(RegionNotFound, match=r"registered 'block-0', .*'block-7', \.\.\.$"):
            call("privat")


def test_the_name_of_weights(mesh):
    other_scope = mesh.agent(scope=f"{mesh.scope}-other")
    for agent, name in ((mesh.agent(), "policy"), (other_scope, "polciy2")):
        weights.publish(agent, name, {"w": np.zeros(1)}, version=1)
    reader = mesh.agent()
    suggests(lambda: weights.pull(reader, "polciy", timeout=0), "policy")


def test_a_job_an_order_and_the_topology_status(mesh):
    mesh.agent("prefill")
    client = mesh.enter_context(ctrlplane.Client(mesh.url, mesh.scope))
    hint = re.escape("did you mean 'prefill'?")
    job = client.job(client.submit("ping", to="perfill").id)
    with pytest.raises(TimeoutError, match=f"no agent 'perfill'; {hint}"):
        job.result(0)
    with pytest.raises(TimeoutError, match=r"is free after 0 s$"):
        client.submit("ping", to="prefill").result(0)
    with pytest.raises(ctrlplane.ControlPlaneError, match=hint):
        client.drain("perfill")
    mesh.agent().connect_to("perfill")
    (link,) = eventually(lambda: client.topology_status()["links"])
    assert re.search(hint, link["reason"])


@pytest.mark.parametrize("command", ["doctor", "bench --peer"])
def test_the_command_line(mesh, command):
    mesh.agent("prefill")
    flags = ["--url", mesh.url, "--scope", mesh.scope]
    done = subprocess.run(
        [sys.executable, "-m", "meshrdma", *command.split(), "perfill", *flags],
        capture_output=True,
        text=True,
        timeout=DEADLINE,
    )
    assert "did you mean 'prefill'?" in " ".join((done.stdout + done.stderr).split())
