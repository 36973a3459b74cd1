"""Turns whatever a caller passed to a read or write into the plain forms that the engine takes.

The engine handles plain arguments with resolved names by itself, so this is the slow path: it
resolves, converts, or says what is wrong.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from meshrdma._core import Engine, LocalRegion, RemoteRegion

Assignment = (
    tuple[LocalRegion, RemoteRegion, int, int, int]
    | tuple[str, int, int, int]
    | tuple[str, str, int, int, int]
)
ByHandle = tuple[LocalRegion, RemoteRegion, int, int, int]

_FORMS = (
    "(local_handle, remote_handle, remote_offset, local_offset, length), "
    "(name, local_offset, remote_offset, length) or "
    "(local_name, remote_name, local_offset, remote_offset, length)"
)


def by_handle(
    engine: Engine,
    peer: str,
    assignments: Iterable[Any],
    find_local: Callable[[str], LocalRegion],
    find_remote: Callable[[list[str]], dict[str, RemoteRegion]],
) -> list[ByHandle]:
    """Rewrite every assignment in the form that has two handles."""
    if isinstance(assignments, str) or not isinstance(assignments, Iterable):
        raise TypeError(f"assignments must be a list of tuples, each {_FORMS}")
    rows = []
    for index, assignment in enumerate(assignments):
        match assignment:
            case (str() as name, here, there, length):
                row = (find_local(str(name)), str(name), there, here, length)
            case (str() as local_name, str() as remote_name, here, there, length):
                row = (find_local(str(local_name)), str(remote_name), there, here, length)
            case (LocalRegion() as local, RemoteRegion() as remote, there, here, length):
                check_handles(engine, local, remote)
                if remote.peer != peer:
                    raise ValueError(
                        f"assignment {index} holds a handle of peer {remote.peer!r}, not {peer!r}"
                    )
                row = (local, remote, there, here, length)  # type: ignore[assignment]
            case _:
                raise TypeError(f"assignment {index} is {assignment!r}; it must be {_FORMS}")
        rows.append((*row[:2], *(_integer(index, number) for number in row[2:])))
    names = list(dict.fromkeys(row[1] for row in rows if isinstance(row[1], str)))
    found: dict[Any, RemoteRegion] = find_remote(names) if names else {}
    resolved: list[Any] = [(row[0], found.get(row[1], row[1]), *row[2:]) for row in rows]
    return resolved


def check_handles(engine: Engine, local: object, remote: object) -> None:
    if not isinstance(local, LocalRegion) or not isinstance(remote, RemoteRegion):
        raise TypeError(
            "expected a local handle and then a remote one, from get_handle(name) and "
            f"get_handle(name, peer); got {type(local).__name__} and {type(remote).__name__}"
        )
    for handle in (local, remote):
        if not engine.owns(handle):
            raise ValueError(f"{handle!r} belongs to another agent; ask this one for a handle")


def as_arrays(local_offsets: Any, remote_offsets: Any, lengths: Any) -> Sequence[object]:
    """Return flat int64 arrays of one size. `lengths` may instead come back as one int."""
    import numpy

    columns = {"local_offsets": local_offsets, "remote_offsets": remote_offsets, "lengths": lengths}
    converted: dict[str, Any] = {}
    for name, column in columns.items():
        array = numpy.asarray(column)
        if array.size and array.dtype.kind not in "iu":
            raise TypeError(f"{name} must hold 64-bit or smaller integers, not {array.dtype}")
        if name == "lengths" and not array.ndim:
            converted[name] = int(array)
        elif array.ndim != 1:
            raise ValueError(f"{name} must have one dimension, but has shape {array.shape}")
        else:
            converted[name] = numpy.array(array, numpy.int64, order="C")
    sizes = {name: len(array) for name, array in converted.items() if not isinstance(array, int)}
    if len(set(sizes.values())) > 1:
        raise ValueError(f"the arrays must have one size, but have {sizes}")
    return list(converted.values())


def _integer(index: int, number: object) -> int:
    if isinstance(number, bool) or not hasattr(number, "__index__"):
        raise TypeError(f"assignment {index}: offsets and lengths are integers, not {number!r}")
    return int(operator.index(number))
