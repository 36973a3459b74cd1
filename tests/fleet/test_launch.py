"""`start_rank_agent` under torchrun, and with Slurm's variables."""

import json
import os
import subprocess
import sys

import pytest

import meshrdma
from meshrdma import ControlPlaneError
from tests.faults.network import Network
from tests.support.waiting import DEADLINE

PROGRAM = """
import json, os, sys
import numpy as np
import ctrlplane, meshrdma

os.environ.pop("LOCAL_WORLD_SIZE", None)  # It then uses torch's store, as on several nodes.
with meshrdma.start_rank_agent(labels={"role": "worker"}) as agent:
    labels = agent.get_resource()["labels"]
    rank, size = int(labels["rank"]), int(labels["world_size"])
    if "gloo" in sys.argv:
        import torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        dist.destroy_process_group()
    agent.register_tensor("rank", np.array([rank]))
    after, before = f"rank-{(rank + 1) % size}", f"rank-{(rank - 1) % size}"
    agent.notify(before, b"registered")
    agent.next_notification().wait(60)
    seen = agent.remote(after, "rank").read().wait(60).item()
    agent.send(after, b"read").wait(60)
    agent.recv(before, bytearray(4)).wait(60)
    with ctrlplane.Client() as client:
        assert agent.alias in client.list_agents({"rank": rank, "role": "worker"})
    os.write(1, (json.dumps([rank, seen]) + "\\n").encode())
"""


@pytest.fixture
def program(tmp_path):
    (file := tmp_path / "program.py").write_text(PROGRAM)
    return str(file)


def slurm(rank, size, folder, **more):
    numbers = {"PROCID": rank, "NTASKS": size, "JOB_ID": 7, "STEP_NUM_NODES": 1} | more
    return {"MESHRDMA_SHARED_DIR": str(folder)} | {f"SLURM_{k}": str(v) for k, v in numbers.items()}


def test_under_torchrun_beside_a_process_group(program):
    """This runs on a host that has only loopback, since torchrun listens on every address."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command = [*torchrun, "--master-addr=127.0.0.1", program, "gloo"]
    with Network() as network:
        done = network.bare_host().run(
            lambda it: subprocess.run(command, capture_output=True, text=True, timeout=90),
            timeout=100,
        )
    assert done.returncode == 0, done.stderr
    assert sorted(map(json.loads, done.stdout.splitlines())) == [[0, 1], [1, 0]]


def test_with_slurms_variables_on_three_hosts(program, tmp_path):
    def rank(it, variables):
        return subprocess.run(
            [sys.executable, program], env=os.environ | variables, capture_output=True, text=True
        )

    shared = tmp_path / "shared"
    with Network() as network:
        hosts = [network.wired_host() for _ in range(3)]
        for index, host in enumerate(hosts):
            # As on Debian, the node's own name gives a loopback address.
            variables = slurm(index, 3, shared, STEP_NUM_NODES=3) | {"SLURMD_NODENAME": "localhost"}
            host.begin(rank, variables)
        results = [host.finish(3 * DEADLINE) for host in hosts]
    assert [(done.returncode, done.stderr) for done in results] == [(0, "")] * 3
    assert [json.loads(done.stdout) for done in results] == [[0, 1], [1, 2], [2, 0]]
    assert not list(shared.iterdir())


@pytest.mark.parametrize(
    ("rank", "message"), [(0, "rank 1 did not join"), (1, "nothing from rank 0")]
)
def test_a_missing_rank_is_named(monkeypatch, tmp_path, rank, message):
    monkeypatch.setattr(os, "environ", dict(os.environ) | slurm(rank, 2, tmp_path))
    with pytest.raises(ControlPlaneError, match=message):
        meshrdma.start_rank_agent(launch_timeout=0.2)


def test_a_control_plane_that_is_named_is_used(mesh, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", dict(os.environ) | slurm(3, 4, tmp_path, LOCALID=1))
    with meshrdma.start_rank_agent(ctrl_url=mesh.url, scope=mesh.scope):
        labels = mesh.agent().get_resource("rank-3")["labels"]
    assert labels == {"rank": "3", "local_rank": "1", "world_size": "4"}


def test_outside_a_job_it_says_so(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    with pytest.raises(ValueError, match="torchrun or srun"):
        meshrdma.start_rank_agent()
