"""Detects the launcher that started this process, and chooses the store that its ranks share."""

import abc
import functools
import hashlib
import os
import socket
from pathlib import Path

from meshrdma._base import network
from meshrdma._base.settings import environment_integer
from meshrdma._launch.stores import PrivateFolder, Store, TorchStore

_STEP = ("CLUSTER_NAME", "JOB_ID", "STEP_ID", "RESTART_COUNT")
_MOST_RANKS = 2**31
_MEMORY_FOLDER = Path("/dev/shm")


class Launch(abc.ABC):
    """This process's rank in a job.

    `number` counts the launches that this process has finished. Each has its own keys in the store.
    """

    def __init__(
        self, rank: str, world_size: str, local_rank: str, timeout: float, number: int
    ) -> None:
        """`rank`, `world_size` and `local_rank` are the names of environment variables."""
        self.world_size = _required(world_size, 1, _MOST_RANKS)
        self.rank = _required(rank, 0, self.world_size - 1)
        self.local_rank = environment_integer(local_rank, 0, _MOST_RANKS) or 0
        self.timeout, self._number = timeout, number

    @abc.abstractmethod
    def own_host(self) -> str | None:
        """On rank 0, return the name of its host, or None if every rank is on that host."""

    @functools.cached_property
    def store(self) -> Store:
        return self._choose_store()

    @abc.abstractmethod
    def _choose_store(self) -> Store: ...

    def _folder(self, default: Path, *job: str) -> PrivateFolder:
        parent = os.environ.get("MESHRDMA_SHARED_DIR") or default.expanduser()
        return PrivateFolder(Path(parent, "-".join([*job, str(self._number)])))


class Torchrun(Launch):
    """A job under torchrun, or anything else that sets its variables."""

    def __init__(self, timeout: float, number: int) -> None:
        super().__init__("RANK", "WORLD_SIZE", "LOCAL_RANK", timeout, number)

    def own_host(self) -> str | None:
        host = os.environ.get("MASTER_ADDR", "")
        return None if self._has_one_node() or host in ("localhost", "127.0.0.1", "::1") else host

    def _choose_store(self) -> Store:
        host, port = os.environ.get("MASTER_ADDR", ""), _required("MASTER_PORT", 1, 65535)
        run = os.environ.get("TORCHELASTIC_RUN_ID")
        # Torch's store is open to the network even on one node. Ranks that one torchrun has
        # started share a user and a file system, so they need not use it.
        if run is not None and self._has_one_node() and os.access(_MEMORY_FOLDER, os.W_OK):
            job = repr((os.geteuid(), network.loopback_id(), host, port, run))
            name = hashlib.sha256(job.encode()).hexdigest()[:16]
            return self._folder(_MEMORY_FOLDER, "meshrdma-torchrun", name)
        return TorchStore(host, port, f"meshrdma/{self._number}/", self.rank, self.timeout)

    def _has_one_node(self) -> bool:
        return environment_integer("LOCAL_WORLD_SIZE", 1, _MOST_RANKS) == self.world_size


class Slurm(Launch):
    """A job under Slurm. Every node must see its folder."""

    def __init__(self, timeout: float, number: int) -> None:
        super().__init__("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", timeout, number)

    def own_host(self) -> str | None:
        nodes = os.environ.get("SLURM_STEP_NUM_NODES") or os.environ.get("SLURM_NNODES")
        return None if nodes == "1" else os.environ.get("SLURMD_NODENAME") or socket.gethostname()

    def _choose_store(self) -> Store:
        step = [os.environ.get(f"SLURM_{name}", "0") for name in _STEP]
        return self._folder(Path("~/.cache/meshrdma"), "slurm", *step)


def current_launch(timeout: float, number: int) -> Launch:
    if "RANK" in os.environ:  # This comes first, since Slurm often starts torchrun.
        return Torchrun(timeout, number)
    if "SLURM_PROCID" in os.environ:
        return Slurm(timeout, number)
    raise ValueError(
        "neither RANK nor SLURM_PROCID is set; run this under torchrun or srun, "
        "or call start_peer_agent"
    )


def _required(variable: str, least: int, most: int) -> int:
    if (number := environment_integer(variable, least, most)) is None:
        raise ValueError(f"{variable} is not set, though the launcher's other variables are")
    return number
