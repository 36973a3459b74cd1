"""A trainer, sharded by FSDP over two ranks under torchrun, keeps three readers up to date.

The third reader joins late, and gets part of its weights from the other two. Needs torch.
"""

import multiprocessing
import os
import subprocess
import sys

import torch
import torch.distributed as dist
from torch import nn

import ctrlplane
import meshrdma
from meshrdma import weights

STEPS = 3
TOKENS = torch.arange(24).view(2, 12)


def build():
    """An odd vocabulary shards unevenly, and the head is tied to the embedding."""
    torch.set_num_threads(1)
    model = nn.Sequential(
        nn.Embedding(3001, 256), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 3001, bias=False)
    )
    model[3].weight = model[0].weight
    return model


def train():
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    ranks = {"rank": dist.get_rank(), "world_size": dist.get_world_size()}
    torch.manual_seed(0)
    model = fully_shard(build(), mesh=dist.init_device_mesh("cpu", (ranks["world_size"],)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with meshrdma.start_rank_agent() as agent:
        for version in range(1, STEPS + 1):
            nn.functional.cross_entropy(model(TOKENS).transpose(1, 2), TOKENS.roll(-1)).backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():  # The readers check their own logits against these.
                agent.register_tensor(f"logits-{version}", model(TOKENS), access="r")
            weights.publish(agent, "model", model.state_dict(), version=version, **ranks).wait()
            if ranks["rank"] == 0:
                for _ in range(2 if version < STEPS else 3):
                    agent.next_notification().wait(timeout=300)
            dist.barrier()
    dist.destroy_process_group()


def read(alias):
    model, version = build(), 0
    with meshrdma.start_peer_agent(alias=alias) as agent:
        while version < STEPS:
            weights.latest(agent, "model", newer_than=version, timeout=300)
            pulled = weights.pull(agent, "model", into=model, verify=True, offer=True)
            version = pulled.version
            expected = agent.remote("rank-0", f"logits-{version}").read().wait()
            if not torch.equal(model(TOKENS), expected):
                sys.exit(f"{alias}: the logits of version {version} differ")
            verdict = f"{alias} verified version {version}, from {sorted(pulled.sources)}\n"
            print(verdict, end="", flush=True)  # A single write keeps readers' lines apart.
            agent.notify("rank-0", b"updated").wait()
        agent.on_command("version", lambda command: version)
        agent.wait_stopped(timeout=300)


def main():
    def start_reader(alias):
        reader = multiprocessing.get_context("spawn").Process(
            target=read, args=(alias,), daemon=True
        )
        reader.start()
        return reader

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    with ctrlplane.embedded() as ctrl, ctrlplane.Client(ctrl.url) as client:
        os.environ.update(MESHRDMA_CTRL_URL=ctrl.url, OMP_NUM_THREADS="1")
        with subprocess.Popen([*torchrun, "--master-addr=127.0.0.1", __file__]) as trainer:
            try:
                readers = {alias: start_reader(alias) for alias in ("reader-0", "reader-1")}
                for alias in readers:
                    client.submit("version", to=alias).result(timeout=300)
                readers["late"] = start_reader("late")
                trainer.wait(timeout=300)
            finally:
                trainer.terminate()
        for alias, reader in readers.items():
            client.stop(alias)
            reader.join()
    sys.exit(trainer.returncode or max(reader.exitcode for reader in readers.values()))


if __name__ == "__main__":
    train() if "RANK" in os.environ else main()
