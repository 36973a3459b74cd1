"""An all-gather on a full mesh: each process finds the rest by label and reads their shards."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import ctrlplane
import meshrdma

WORKERS = 4
SHARD = 1 << 18  # elements
TIMEOUT = 60  # seconds


def shard_of(alias):
    return np.random.default_rng(list(alias.encode())).random(SHARD, np.float32)


def worker(url, alias, barrier):
    with meshrdma.start_peer_agent(url, alias, labels={"role": "worker"}) as agent:
        # Peers may read the shard, but not change it. They cannot reach the result at all.
        shard = shard_of(alias)
        agent.register_tensor("shard", shard, access="r")
        gathered = np.zeros((WORKERS, SHARD), np.float32)
        agent.register_tensor("gathered", gathered, access="none")
        barrier.wait(TIMEOUT)  # After this, every shard is registered.

        everyone = agent.list_agents({"role": "worker"}, at_least=WORKERS, timeout=TIMEOUT)
        gathered[everyone.index(alias)] = shard
        rows = {peer: row for row, peer in enumerate(everyone) if peer != alias}
        connections = [agent.connect_to(peer) for peer in rows]

        # Each tuple is (local region, remote region, local offset, remote offset, length).
        transfers = [
            agent.read(peer, [("gathered", "shard", row * shard.nbytes, 0, shard.nbytes)])
            for peer, row in rows.items()
        ]
        for transfer in transfers:
            transfer.wait()

        assert np.array_equal(gathered, [shard_of(name) for name in everyone])
        transports = ", ".join(sorted({connection.transport for connection in connections}))
        barrier.wait(TIMEOUT)  # After this, nobody needs this shard any more.
        return f"{alias} read {len(rows)} shards over {transports}: verified"


if __name__ == "__main__":
    spawn = multiprocessing.get_context("spawn")
    with (
        ctrlplane.embedded() as ctrl,
        spawn.Manager() as manager,
        ProcessPoolExecutor(WORKERS, spawn) as pool,
    ):
        barrier = manager.Barrier(WORKERS)
        jobs = [pool.submit(worker, ctrl.url, f"worker-{n}", barrier) for n in range(WORKERS)]
        for job in jobs:
            print(job.result())
