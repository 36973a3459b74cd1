"""The key-value stores through which a job's ranks pass small values. No value in one is secret."""

import abc
import contextlib
import datetime
import errno
import importlib
import logging
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from meshrdma._errors import ControlPlaneError

_log = logging.getLogger("meshrdma")

# These are kept alive, since rank 0 may be serving one that torch later shares.
_torch_stores: list[object] = []


class Store(abc.ABC):
    @abc.abstractmethod
    def put(self, key: str, value: bytes) -> None: ...

    @abc.abstractmethod
    def read(self, keys: list[str]) -> dict[str, bytes]:
        """Return the values of those keys that have one. An earlier attempt may have put them."""

    @abc.abstractmethod
    def clean_up(self, keys: list[str]) -> None:
        """Remove the keys, which are all that this attempt has used. Only rank 0 calls this."""


class TorchStore(Store):
    """Torch's TCPStore, which anyone who reaches its port can read and write."""

    def __init__(self, host: str, port: int, prefix: str, rank: int, timeout: float) -> None:
        self._host, self._port, self._prefix = host, port, prefix
        self._rank, self._timeout = rank, datetime.timedelta(seconds=timeout)
        self._store: Any = None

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
        host, port = self._host, self._port
        try:
            if self._store is None:
                agent_serves = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
                serves, timeout = self._rank == 0 and not agent_serves, self._timeout
                self._store = importlib.import_module("torch.distributed").TCPStore(
                    host, port, None, serves, timeout, wait_for_workers=False, multi_tenant=True
                )
                _torch_stores.append(self._store)
            yield self._store
        except RuntimeError as error:
            self._store = None
            raise ControlPlaneError(
                f"rank {self._rank} cannot reach torch's store at MASTER_ADDR {host!r}, port "
                f"{port}: {str(error).splitlines()[0]}"
            ) from error


class PrivateFolder(Store):
    """A folder that only the job's user can write to."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def put(self, key: str, value: bytes) -> None:
        self._make()
        with _unless_removed():
            partial = self._path / f"{key}.{os.getpid()}.part"
            partial.write_bytes(value)
            partial.rename(self._path / key)

    def read(self, keys: list[str]) -> dict[str, bytes]:
        values = {}
        self._make()
        with _unless_removed():
            # List the folder, because NFS remembers for a minute that a name it was asked for is
            # missing.
            for key in set(keys).intersection(os.listdir(self._path)):
                values[key] = (self._path / key).read_bytes()
        return values

    def clean_up(self, keys: list[str]) -> None:
        try:
            shutil.rmtree(self._path)
        except OSError as error:
            # A rank that is still asking may add a file meanwhile. No later attempt trusts it.
            _log.info("cannot remove %s: %s", self._path, error)

    def _make(self) -> None:
        """Its name can be foreseen, so another user may have made it first."""
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _unless_removed():
            found = self._path.lstat()
            if found.st_uid != os.geteuid() or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                raise ControlPlaneError(
                    f"other users can write to {self._path}, and so could join this job; set "
                    "MESHRDMA_SHARED_DIR to a folder of your own"
                )


@contextlib.contextmanager
def _unless_removed() -> Iterator[None]:
    """Rank 0 removes the folder when it gives up. The other ranks then ask again."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
