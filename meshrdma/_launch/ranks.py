"""Detects the launcher that started this process, and passes small values between its ranks."""

import abc
import datetime
import importlib
import itertools
import os
import shutil
import socket
import time
from pathlib import Path
from typing import Any

from meshrdma._base.settings import environment_integer
from meshrdma._errors import ControlPlaneError

_STEP = ("CLUSTER_NAME", "JOB_ID", "STEP_ID", "RESTART_COUNT")
_POLL_SECONDS = 0.05
_MOST_RANKS = 2**31

_launch_numbers = itertools.count()
# Stores are kept alive, since rank 0 may be serving one that torch later shares.
_stores: list[object] = []


class Launch(abc.ABC):
    """This process's rank in a job, and a key-value store that all the job's ranks share."""

    def __init__(self, rank: str, world_size: str, local_rank: str, timeout: float) -> None:
        """`rank`, `world_size` and `local_rank` are the names of environment variables."""
        self.world_size = _required(world_size, 1, _MOST_RANKS)
        self.rank = _required(rank, 0, self.world_size - 1)
        self.local_rank = environment_integer(local_rank, 0, _MOST_RANKS) or 0
        self.timeout = timeout

    @abc.abstractmethod
    def own_host(self) -> str | None:
        """On rank 0, return the name of its host, or None if every rank is on that host."""

    @abc.abstractmethod
    def put(self, key: str, value: bytes) -> None: ...

    @abc.abstractmethod
    def _read(self, key: str) -> bytes | None:
        """Return the value of `key`, or None if no rank has put it yet."""

    def get(self, key: str, deadline: float) -> bytes | None:
        """Wait for another rank to put `key`. Returns None if the deadline passes first."""
        while (value := self._read(key)) is None and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return value

    def clean_up(self) -> None:
        """Remove what the ranks have stored. Rank 0 calls this once all the others have joined."""
        return


class Torchrun(Launch):
    """A job under torchrun, or anything else that sets its variables. It uses torch's TCPStore."""

    def __init__(self, timeout: float) -> None:
        super().__init__("RANK", "WORLD_SIZE", "LOCAL_RANK", timeout)
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._prefix = f"meshrdma/{attempt}/{next(_launch_numbers)}/"
        self._store: Any = None

    def own_host(self) -> str | None:
        is_alone = environment_integer("LOCAL_WORLD_SIZE", 1, _MOST_RANKS) == self.world_size
        host = os.environ.get("MASTER_ADDR", "")
        return None if is_alone or host in ("localhost", "127.0.0.1", "::1") else host

    def put(self, key: str, value: bytes) -> None:
        self._connect().set(self._prefix + key, value.decode())

    def _read(self, key: str) -> bytes | None:
        store, key = self._connect(), self._prefix + key
        return bytes(store.get(key)) if store.check([key]) else None

    def _connect(self) -> Any:
        if self._store is None:
            distributed = importlib.import_module("torch.distributed")
            host, port = os.environ.get("MASTER_ADDR", ""), _required("MASTER_PORT", 1, 65535)
            serves = self.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
            timeout = datetime.timedelta(seconds=self.timeout)
            try:
                self._store = distributed.TCPStore(
                    host, port, None, serves, timeout, wait_for_workers=False, multi_tenant=True
                )
            except RuntimeError as error:
                raise ControlPlaneError(
                    f"rank {self.rank} cannot reach torch's store at MASTER_ADDR {host!r}, port "
                    f"{port}: {str(error).splitlines()[0]}"
                ) from error
            _stores.append(self._store)
        return self._store


class Slurm(Launch):
    """A job under Slurm. It stores values in a private folder, which every node must see."""

    def __init__(self, timeout: float) -> None:
        super().__init__("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", timeout)
        parts = [os.environ.get(f"SLURM_{name}", "0") for name in _STEP]
        shared = os.environ.get("MESHRDMA_SHARED_DIR") or Path.home() / ".cache" / "meshrdma"
        self._folder = Path(shared, "-".join(["slurm", *parts, str(next(_launch_numbers))]))

    def own_host(self) -> str | None:
        nodes = os.environ.get("SLURM_STEP_NUM_NODES") or os.environ.get("SLURM_NNODES")
        return None if nodes == "1" else os.environ.get("SLURMD_NODENAME") or socket.gethostname()

    def put(self, key: str, value: bytes) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial = self._folder / f"{key}.part"
        partial.write_bytes(value)
        partial.rename(self._folder / key)

    def _read(self, key: str) -> bytes | None:
        # List the folder, because NFS remembers for a minute that a name it was asked for is
        # missing.
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return (self._folder / key).read_bytes() if key in os.listdir(self._folder) else None

    def clean_up(self) -> None:
        shutil.rmtree(self._folder)


def current_launch(timeout: float) -> Launch:
    if "RANK" in os.environ:  # This comes first, since Slurm often starts torchrun.
        return Torchrun(timeout)
    if "SLURM_PROCID" in os.environ:
        return Slurm(timeout)
    raise ValueError(
        "neither RANK nor SLURM_PROCID is set; run this under torchrun or srun, "
        "or call start_peer_agent"
    )


def _required(variable: str, least: int, most: int) -> int:
    if (number := environment_integer(variable, least, most)) is None:
        raise ValueError(f"{variable} is not set, though the launcher's other variables are")
    return number
