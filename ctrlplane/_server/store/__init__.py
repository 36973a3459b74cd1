"""The key-value stores in which the server keeps its state: SQLite and etcd."""

from pathlib import Path

from ctrlplane._server.store.interface import Store
from ctrlplane._server.store.sqlite import SqliteStore

MEMORY_URL = "sqlite:///:memory:"

_SQLITE = "sqlite:///"


async def open_store(url: str) -> Store:
    """Open sqlite:///FILE, sqlite:///:memory: or etcd://HOST:PORT,..."""
    if url.startswith(("etcd://", "etcds://")):
        from ctrlplane._server.store.etcd import EtcdStore

        return await EtcdStore.open(url)
    if url == MEMORY_URL:
        return SqliteStore(None)
    if url.startswith(_SQLITE) and url != _SQLITE:
        return SqliteStore(Path(url.removeprefix(_SQLITE)).expanduser())
    # The message leaves out the URL, which may hold a password.
    raise ValueError(
        f"the store must be sqlite:///relative/file, sqlite:////absolute/file, {MEMORY_URL} "
        "or etcd://HOST:PORT,..."
    )
