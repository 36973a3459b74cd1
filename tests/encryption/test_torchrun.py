"""What a capture of the cable shows of a job that torchrun starts on two hosts."""

import pickle
import sys

import psutil

from ctrlplane._schema.tokens import link_key
from tests.encryption.cable import Capture, joined_hosts
from tests.faults.network import Network
from tests.support.waiting import DEADLINE

PROGRAM = """
import os, pathlib, pickle, sys
import meshrdma
from meshrdma._testing import Hooks

rank = int(os.environ["RANK"])
agent, other = meshrdma.start_rank_agent(launch_timeout=60), f"rank-{1 - rank}"
payload = bytearray(os.urandom(32))
agent.register_tensor("data", payload)
agent.notify(other, note := os.urandom(32)).wait(60)
assert len(agent.next_notification().wait(60).payload) == 32
assert agent.remote(other, "data").read().wait(60).any()
assert agent.connect_to(other).encryption == "all"
secrets = {"token": os.environ["MESHRDMA_TOKEN"], "payload": bytes(payload), "notification": note}
pathlib.Path(sys.argv[1], str(rank)).write_bytes(pickle.dumps(secrets | Hooks(agent).secrets()))
sent = agent.send(other, b"done")
agent.recv(other, bytearray(4)).wait(60)
"""


def run_node(it, rank, address, master, folder):
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={rank}"),
        *(f"--master-addr={master}", f"--local-addr={address}", "--monitor-interval=0.05"),
        *(folder / "program.py", folder),
    ]
    node = psutil.Popen(command)
    try:
        return node.wait(4 * DEADLINE)
    finally:
        if node.is_running():
            for process in [*node.children(recursive=True), node]:
                process.kill()


def test_the_token_that_rank_zero_makes_up_does_not_show(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    with Network() as network:
        hosts = joined_hosts(network)
        for rank, host in enumerate(hosts):
            host.begin(run_node, rank, host.address, hosts[0].address, tmp_path)
        assert [host.finish(5 * DEADLINE) for host in hosts] == [0, 0]
        capture = Capture(hosts[0])
    ranks = [pickle.loads((tmp_path / rank).read_bytes()) for rank in "01"]
    hidden = {name: [rank[name] for rank in ranks] for name in ranks[0]}
    hidden["link key"] = [link_key(ranks[0]["token"], "default")]
    # The keys of torchrun's store are in the clear, which shows that its traffic was captured.
    assert capture.shown(hidden | {"store": ["meshrdma/"]}) == {"store"}
