"""Helpers for nested dicts. They remove a row once it is empty, so that churn leaks no memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

K = TypeVar("K")
N = TypeVar("N")
V = TypeVar("V")


def set_cell(table: dict[K, dict[N, V]], key: K, name: N, value: V | None) -> None:
    """Set `table[key][name]`, or remove it if `value` is None."""
    row = table.setdefault(key, {})
    if value is not None:
        row[name] = value
        return
    row.pop(name, None)
    if not row:
        del table[key]


@contextmanager
def added_to(table: dict[K, set[V]], key: K, value: V) -> Iterator[None]:
    """Keep `value` in the set `table[key]` until the block ends."""
    table.setdefault(key, set()).add(value)
    try:
        yield
    finally:
        table[key].remove(value)
        if not table[key]:
            del table[key]
