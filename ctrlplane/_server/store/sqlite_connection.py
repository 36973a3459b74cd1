"""Runs the statements of one SQLite connection, on a thread of its own if they can block."""

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Concatenate, ParamSpec, TypeVar

from ctrlplane._server.store.interface import StoreError

P = ParamSpec("P")
T = TypeVar("T")


class Connection:
    """Only one event loop may use it. Without a thread's name, statements run on that loop."""

    def __init__(self, db: sqlite3.Connection, thread_name: str | None) -> None:
        self._db = db
        self._thread = None if thread_name is None else ThreadPoolExecutor(1, thread_name)
        self._is_closed = False

    async def run(
        self,
        work: Callable[Concatenate[sqlite3.Connection, P], T],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        if self._is_closed:
            raise StoreError("the SQLite store is closed")
        try:
            if self._thread is None:
                return work(self._db, *args, **kwargs)
            return await asyncio.wrap_future(self._thread.submit(work, self._db, *args, **kwargs))
        except sqlite3.Error as error:
            raise StoreError(f"the SQLite store failed ({error}); check its disk") from error

    def close(self) -> None:
        """Wait for the work that has been started, and close the connection."""
        self._is_closed = True
        if self._thread is not None:
            self._thread.shutdown()
        self._db.close()
