"""Processes that play the ranks of a job."""

import os

import meshrdma
from tests.support.process import Process
from tests.support.waiting import DEADLINE


def slurm(rank, size, folder):
    numbers = {"PROCID": rank, "NTASKS": size, "STEP_NUM_NODES": 1}
    return {"MESHRDMA_SHARED_DIR": str(folder)} | {f"SLURM_{k}": str(v) for k, v in numbers.items()}


def rank_in(mesh, variables):
    process = Process()
    mesh.callback(process.kill)
    process.run(lambda it: os.environ.update(variables))
    return process


def start(it, launch_timeout=DEADLINE):
    it.agent = meshrdma.start_rank_agent(launch_timeout=launch_timeout)
    return it.agent.list_agents()
