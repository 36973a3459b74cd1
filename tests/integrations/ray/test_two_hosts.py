"""A Ray cluster of two nodes, each in a network namespace, with no token set."""

import contextlib
import subprocess
import sys
import tempfile

import psutil
import pytest

from tests.faults.network import Network
from tests.support.waiting import eventually

_PORT = 6379


def _start_node(it, address, *options):
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=0"]
    sizes = f"--object-store-memory={2**27}"
    return subprocess.Popen([*command, sizes, f"--node-ip-address={address}", *options]).pid


def _stop_node(pid):
    node = psutil.Process(pid)
    for process in [*node.children(recursive=True), node]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def _listens(it):
    return any(each.laddr.port == _PORT for each in psutil.net_connections())


def _drive(it, head, other):
    import ray
    import torch

    from tests.integrations.ray import actors

    def check(it, received):
        assert torch.equal(received, torch.arange(2**20))
        (connections,) = actors.agent().get_connections().values()
        return [(each.transport, each.encryption) for each in connections.values()]

    ray.init(f"{head}:{_PORT}", _node_ip_address=head)
    try:
        sender = actors.Actor.options(resources={f"node:{other}": 0.1}).remote()
        return check(it, ray.get(sender.send.remote(lambda it: torch.arange(2**20)), timeout=100))
    finally:
        ray.shutdown()


@pytest.mark.timeout(400)
def test_tensors_cross_hosts_encrypted_by_default():
    # The folder's name is short because Ray puts Unix sockets in it.
    with tempfile.TemporaryDirectory() as folder, Network() as network:
        head, other = network.wired_host(), network.wired_host()
        options = "--head", f"--port={_PORT}", "--include-dashboard=false", f"--temp-dir={folder}"
        network.callback(_stop_node, head.run(_start_node, head.address, *options))
        eventually(lambda: head.run(_listens), timeout=100)
        joining = f"--address={head.address}:{_PORT}"
        network.callback(_stop_node, other.run(_start_node, other.address, joining))
        ((transport, encryption),) = head.run(_drive, head.address, other.address, timeout=250)
    assert (transport, encryption) == ("tcp", "all")
