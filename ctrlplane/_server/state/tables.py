"""Two-level tables that drop a row once it is empty, so that churn leaves nothing behind."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

K = TypeVar("K")
N = TypeVar("N")
V = TypeVar("V")


def set_cell(table: dict[K, dict[N, V]], key: K, name: N, value: V | None) -> None:
    """None removes it."""
    row = table.setdefault(key, {})
    if value is not None:
        row[name] = value
        return
    row.pop(name, None)
    if not row:
        del table[key]


@contextmanager
def enrolled(table: dict[K, set[V]], key: K, value: V) -> Iterator[None]:
    table.setdefault(key, set()).add(value)
    try:
        yield
    finally:
        table[key].remove(value)
        if not table[key]:
            del table[key]
