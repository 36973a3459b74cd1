"""`start_rank_agent` when a job restarts, or a rank calls it again."""

import json
import os
import resource
import subprocess
import sys

import psutil
import pytest

import meshrdma
from tests.faults.network import Network
from tests.support.ranks import rank_in, slurm, start
from tests.support.waiting import DEADLINE

# In each attempt the two ranks swap their numbers. The first attempt then loses rank 1.
PROGRAM = """
import json, os, pathlib, sys, time
import meshrdma

folder, rank = pathlib.Path(sys.argv[1]), int(os.environ["RANK"])
is_first = not (folder / "crashed").exists()
agent = meshrdma.start_rank_agent(timeout=10, launch_timeout=60)
other, seen = f"rank-{1 - rank}", bytearray(1)
sent = agent.send(other, bytes([rank]))
agent.recv(other, seen).wait(60)
sent.wait(60)
with open(folder / "attempts", "a") as file:
    print(json.dumps([rank, int(os.environ["TORCHELASTIC_RESTART_COUNT"]), seen[0]]), file=file)
if is_first:
    while rank == 0 or len((folder / "attempts").read_text().splitlines()) < 2:
        time.sleep(0.01)  # torchrun ends rank 0.
    (folder / "crashed").touch()
    os._exit(3)
"""


def run_nodes(it, folder):
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:29400", "--local-addr=127.0.0.1"),
        *("--rdzv-id=job", "--monitor-interval=0.05", folder / "program.py", folder),
    ]
    nodes = [psutil.Popen(command) for _ in range(2)]
    try:
        return [node.wait(4 * DEADLINE) for node in nodes]
    finally:
        for node in filter(psutil.Popen.is_running, nodes):
            for process in [*node.children(recursive=True), node]:
                process.kill()


def test_a_job_survives_a_crash_that_only_one_node_counts(tmp_path):
    """This runs on a host that has only loopback, since torchrun listens on every address."""
    (tmp_path / "program.py").write_text(PROGRAM)
    with Network() as network:
        assert network.bare_host().run(run_nodes, tmp_path, timeout=9 * DEADLINE) == [0, 0]
    attempts = sorted(map(json.loads, (tmp_path / "attempts").read_text().splitlines()))
    assert attempts == [[0, 0, 1], [0, 0, 1], [1, 0, 0], [1, 1, 0]]


def test_what_a_killed_attempt_has_left_in_the_store_misleads_nobody(mesh, tmp_path):
    old = [rank_in(mesh, slurm(rank, 3, tmp_path)) for rank in range(2)]
    old[0].begin(start)
    old[1].run(start)  # Rank 2 never comes, so rank 0 cleans nothing up.
    for process in old:
        process.kill()
    zero, one, two = (rank_in(mesh, slurm(rank, 3, tmp_path)) for rank in range(3))
    with pytest.raises(meshrdma.ControlPlaneError, match="nothing from rank 0"):
        one.run(start, 0.1)
    zero.begin(start)
    two.run(start)
    assert not zero.pipe.poll(0.3)  # Rank 1 has joined only the old control plane.
    one.run(start)
    assert zero.finish() == ["rank-0", "rank-1", "rank-2"]


def test_a_launch_that_has_timed_out_can_be_repeated(mesh, tmp_path):
    zero, one = (rank_in(mesh, slurm(rank, 2, tmp_path)) for rank in range(2))
    with pytest.raises(meshrdma.ControlPlaneError, match="rank 1 did not join"):
        zero.run(start, 0.01)
    one.begin(start)
    assert zero.run(start) == one.finish() == ["rank-0", "rank-1"]


def test_a_job_on_one_node_listens_only_on_loopback(tmp_path):
    def listening(it):
        return {s.laddr.ip for s in psutil.Process().net_connections() if s.status == "LISTEN"}

    with Network() as network:
        rank = network.wired_host()
        rank.run(lambda it: os.environ.update(slurm(0, 1, tmp_path)))
        rank.run(start)
        assert rank.run(listening) == {"127.0.0.1"}
        rank.run(lambda it: setattr(it, "second", meshrdma.start_rank_agent("second")))
        assert rank.run(listening) == {"127.0.0.1"}


def test_a_second_agent_shares_the_control_plane_and_does_not_hold_up_the_exit(tmp_path):
    program = """if True:
        import meshrdma
        meshrdma.start_rank_agent(timeout=600)
        print(meshrdma.start_rank_agent("second").list_agents())
    """
    environment = os.environ | slurm(0, 1, tmp_path)
    output = subprocess.check_output(
        [sys.executable, "-c", program], env=environment, text=True, timeout=DEADLINE
    )
    assert output == "['rank-0', 'second']\n"


def test_a_restarted_rank_waits_for_the_alias_of_a_lost_node(mesh):
    variables = {"RANK": "0", "WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "job"}
    lost, scope = mesh.target("rank-0"), mesh.scope
    rank = rank_in(mesh, variables | {"MESHRDMA_CTRL_URL": mesh.url})
    lost.freeze()
    rank.begin(lambda it: meshrdma.start_rank_agent(scope=scope).alias)
    assert not rank.pipe.poll(0.5)
    lost.kill()
    assert rank.finish() == "rank-0"
    with pytest.raises(meshrdma.AliasInUse):  # Waiting for its own first agent would be in vain.
        rank.run(lambda it: meshrdma.start_rank_agent(scope=scope, timeout=600))


def test_rank_zero_says_so_if_its_control_plane_cannot_fit(mesh, tmp_path):
    zero = rank_in(mesh, slurm(0, 600, tmp_path))
    zero.run(lambda it: resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024)))
    with pytest.raises(meshrdma.ControlPlaneError, match=r"600 ranks.*1024 open files"):
        zero.run(start)
