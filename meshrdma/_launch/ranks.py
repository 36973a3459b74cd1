"""Detects the launcher that started this process, and passes small values between its ranks."""

import abc
import contextlib
import datetime
import importlib
import os
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from meshrdma._base.settings import environment_integer
from meshrdma._errors import ControlPlaneError

_STEP = ("CLUSTER_NAME", "JOB_ID", "STEP_ID", "RESTART_COUNT")
_MOST_RANKS = 2**31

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
    def read(self, keys: list[str]) -> dict[str, bytes]:
        """Return the values of those keys that have one. An earlier attempt may have put them."""

    @abc.abstractmethod
    def clean_up(self, keys: list[str]) -> None:
        """Remove the keys, which are all that this attempt has used. Only rank 0 calls this."""


class Torchrun(Launch):
    """A job under torchrun, or anything else that sets its variables. It uses torch's TCPStore."""

    def __init__(self, timeout: float, number: int) -> None:
        super().__init__("RANK", "WORLD_SIZE", "LOCAL_RANK", timeout)
        self._prefix = f"meshrdma/{number}/"
        self._store: Any = None

    def own_host(self) -> str | None:
        is_alone = environment_integer("LOCAL_WORLD_SIZE", 1, _MOST_RANKS) == self.world_size
        host = os.environ.get("MASTER_ADDR", "")
        return None if is_alone or host in ("localhost", "127.0.0.1", "::1") else host

    def put(self, key: str, value: bytes) -> None:
        with self._connected() as store:
            store.set(self._prefix + key, value.decode())

    def read(self, keys: list[str]) -> dict[str, bytes]:
        # This reads without waiting, and a missing key as empty. `get` would block on one that
        # rank 0 has just removed.
        with self._connected() as store:
            values = {key: bytes(store.compare_set(self._prefix + key, "", "")) for key in keys}
        return {key: value for key, value in values.items() if value}

    def clean_up(self, keys: list[str]) -> None:
        if self._store is not None:
            with self._connected() as store:
                for key in keys:
                    store.delete_key(self._prefix + key)

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Any]:
        host, port = os.environ.get("MASTER_ADDR", ""), _required("MASTER_PORT", 1, 65535)
        try:
            if self._store is None:
                serves = self.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
                timeout = datetime.timedelta(seconds=self.timeout)
                self._store = importlib.import_module("torch.distributed").TCPStore(
                    host, port, None, serves, timeout, wait_for_workers=False, multi_tenant=True
                )
                _stores.append(self._store)
            yield self._store
        except RuntimeError as error:
            self._store = None
            raise ControlPlaneError(
                f"rank {self.rank} cannot reach torch's store at MASTER_ADDR {host!r}, port "
                f"{port}: {str(error).splitlines()[0]}"
            ) from error


class Slurm(Launch):
    """A job under Slurm. It stores values in a private folder, which every node must see."""

    def __init__(self, timeout: float, number: int) -> None:
        super().__init__("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", timeout)
        parts = [os.environ.get(f"SLURM_{name}", "0") for name in _STEP]
        shared = os.environ.get("MESHRDMA_SHARED_DIR") or Path.home() / ".cache" / "meshrdma"
        self._folder = Path(shared, "-".join(["slurm", *parts, str(number)]))

    def own_host(self) -> str | None:
        nodes = os.environ.get("SLURM_STEP_NUM_NODES") or os.environ.get("SLURM_NNODES")
        return None if nodes == "1" else os.environ.get("SLURMD_NODENAME") or socket.gethostname()

    def put(self, key: str, value: bytes) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial = self._folder / f"{key}.part"
        partial.write_bytes(value)
        partial.rename(self._folder / key)

    def read(self, keys: list[str]) -> dict[str, bytes]:
        # List the folder, because NFS remembers for a minute that a name it was asked for is
        # missing.
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        present = set(os.listdir(self._folder))
        return {key: (self._folder / key).read_bytes() for key in keys if key in present}

    def clean_up(self, keys: list[str]) -> None:
        if self._folder.exists():
            shutil.rmtree(self._folder)


def current_launch(timeout: float, number: int) -> Launch:
    """`number` counts the launches that this process has finished. Each has its own keys."""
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
