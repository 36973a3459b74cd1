"""Two torchft replicas train a model. One is killed, and its successor heals through meshrdma.

Run it with `scripts/in-layer integrations python examples/torchft_recovery.py`.
"""

import hashlib
import multiprocessing
import os
import signal
from datetime import timedelta
from urllib.parse import urlsplit

import torch
import torchft
from torchft.coordination import LighthouseServer

from meshrdma.integrations.torchft import MeshTransport

STEPS, FATAL_STEP = 10, 5
PATIENCE = timedelta(seconds=120)


def train(name, lighthouse, results, dies=False):
    torch.manual_seed(os.getpid())  # Each process has its own data and its own initial weights.
    model = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.GELU(), torch.nn.Linear(512, 1))
    optimizer = torch.optim.AdamW(model.parameters())

    def state_dict():
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    def load_state_dict(state):
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        print(f"{name} healed at step {manager.current_step()}", flush=True)

    # Under torchrun, the Manager takes its store, rank and world size from the environment.
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(PATIENCE),
        state_dict=state_dict,
        load_state_dict=load_state_dict,
        checkpoint_transport=MeshTransport(),  # This is the only line that concerns meshrdma.
        min_replica_size=1,
        replica_id=name,
        lighthouse_addr=lighthouse,
        hostname="127.0.0.1",
        store_addr="127.0.0.1",
        store_port=store.port,
        rank=0,
        world_size=1,
        quorum_timeout=PATIENCE,
    )
    tolerant = torchft.Optimizer(manager, optimizer)
    for _ in range(3 * STEPS):  # A step that fails is tried again.
        tolerant.zero_grad()
        batch = torch.randn(32, 64)
        loss = (model(batch) - batch.sum(1, keepdim=True)).square().mean()
        if dies and manager.current_step() == FATAL_STEP:
            manager.wait_quorum()
            os.kill(os.getpid(), signal.SIGKILL)
        loss.backward()
        for parameter in model.parameters():
            manager.allreduce(parameter.grad).wait()
        tolerant.step()
        if manager.current_step() == STEPS:
            break
    manager.shutdown()

    moments = [it for each in optimizer.state_dict()["state"].values() for it in each.values()]
    tensors = [*model.state_dict().values(), *moments]
    digest = hashlib.sha256(b"".join(it.numpy().tobytes() for it in tensors)).hexdigest()
    results.put((manager.current_step(), digest))


def main():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torchft"])
    results = context.Queue()
    lighthouse = LighthouseServer(bind="127.0.0.1:0", min_replicas=2, join_timeout_ms=100)
    address = f"http://127.0.0.1:{urlsplit(lighthouse.address()).port}"

    def start(name, dies=False):
        replica = context.Process(target=train, args=(name, address, results, dies), daemon=True)
        replica.start()
        return replica

    survivor, victim = start("survivor"), start("victim", dies=True)
    victim.join(PATIENCE.total_seconds())
    assert victim.exitcode == -signal.SIGKILL, f"the victim's status is {victim.exitcode}"
    print(f"victim was killed in step {FATAL_STEP}", flush=True)
    successor = start("successor")

    one, other = (results.get(timeout=PATIENCE.total_seconds()) for _ in range(2))
    for replica in (survivor, successor):
        replica.join(PATIENCE.total_seconds())
    lighthouse.shutdown()
    assert one == other, f"the replicas differ: {one} and {other}"
    print(f"verified: weights and optimizer state are equal after step {one[0]}")


if __name__ == "__main__":
    main()
