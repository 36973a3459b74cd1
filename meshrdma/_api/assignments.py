"""Turns whatever a caller passed to a read or write into the plain forms that the engine takes.

The engine handles plain arguments with resolved names by itself, so this is the slow path: it
resolves, converts, or says what is wrong.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ctrlplane._schema.arguments import as_integer
from meshrdma._base.settings import check_integer_array
from meshrdma._core import Engine, LocalRegion, RemoteRegion

ByHandle = tuple[LocalRegion, RemoteRegion, int, int, int]
Assignment = ByHandle | tuple[str, int, int, int] | tuple[str, str, int, int, int]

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
    match assignments:
        case (str(), *_):  # A single assignment by name needs no list around it.
            assignments = [assignments]
    rows: list[Any] = []
    remote: str | RemoteRegion
    for index, assignment in enumerate(assignments):
        match assignment:
            case (str() as name, here, there, length):
                local, remote = find_local(str(name)), str(name)
            case (str() as local_name, str() as remote_name, here, there, length):
                local, remote = find_local(str(local_name)), str(remote_name)
            case (LocalRegion() as local, RemoteRegion() as remote, there, here, length):
                check_handles(engine, local, remote)
                if remote.peer != peer:
                    raise ValueError(
                        f"assignment {index} holds a handle of peer {remote.peer!r}, not {peer!r}"
                    )
            case _:
                raise TypeError(f"assignment {index} is {assignment!r}; it must be {_FORMS}")
        what = f"assignment {index}: each offset and length"
        rows.append((local, remote, *(as_integer(what, it) for it in (there, here, length))))
    names = list(dict.fromkeys(row[1] for row in rows if isinstance(row[1], str)))
    found = find_remote(names) if names else {}
    return [
        (local, found[remote] if isinstance(remote, str) else remote, there, here, length)
        for local, remote, there, here, length in rows
    ]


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
    one_length = [] if numpy.ndim(lengths) else [as_integer("lengths", columns.pop("lengths"))]
    arrays = {name: check_integer_array(name, column) for name, column in columns.items()}
    sizes = {name: len(array) for name, array in arrays.items()}
    if len(set(sizes.values())) > 1:
        raise ValueError(f"the arrays must have one size, but have {sizes}")
    return [*arrays.values(), *one_length]
