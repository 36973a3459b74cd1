"""Measures meshrdma under load, delay, huge batches and a dying peer, checking every byte."""

import argparse
import dataclasses
import sys

from ctrlplane._terminal import print_json, print_table
from meshrdma._cli import children
from meshrdma._cli.errors import CommandFailed

from . import (
    beside_bulk,
    crowded,
    cuda,
    delay,
    fleet,
    healing,
    huge,
    idle,
    killed,
    many_pieces,
    node,
    offsets,
    spreading,
    tensors,
    weights,
)
from .figure import Figure

_CONDITIONS = {
    "beside-bulk": beside_bulk.measure,
    "idle": idle.measure,
    "crowded": crowded.measure,
    "delay": delay.measure,
    "many-pieces": many_pieces.measure,
    "offsets": offsets.measure,
    "huge": huge.measure,
    "killed": killed.measure,
    "paged-kv": tensors.measure_paged,
    "slices": tensors.measure_slices,
    "registration": tensors.measure_registration,
    "gpt2": weights.measure_gpt2,
    "many-weights": weights.measure_many,
    "changed-weights": weights.measure_changed,
    "many-keys": weights.measure_keys,
    "spreading": spreading.measure_copies,
    "limited-links": spreading.measure_limited,
    "crowd": fleet.measure_crowd,
    "convergence": fleet.measure_convergence,
}
# These need a GPU or another environment, so they run only when named.
_ON_REQUEST = {"cuda": cuda.measure, "torchft": healing.measure}


def main() -> None:
    known = _CONDITIONS | _ON_REQUEST
    parser = argparse.ArgumentParser(prog="python -m benchmarks.conditions", description=__doc__)
    parser.add_argument("--only", metavar="NAME,...", help=f"of: {', '.join(known)}")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    options = parser.parse_args()
    names = options.only.split(",") if options.only else list(_CONDITIONS)
    if unknown := [name for name in names if name not in known]:
        parser.error(f"{unknown[0]!r} is none of: {', '.join(known)}")

    children.preload(node.__name__)
    figures: list[tuple[str, Figure]] = []
    failures = []
    for name in names:
        print(f"Measuring {name}", file=sys.stderr)
        try:
            figures.extend((name, figure) for figure in known[name]())
        except (CommandFailed, MemoryError) as error:  # the other conditions are still worth having
            notes = getattr(error, "__notes__", [])
            failures += [f"{name} failed: {error}", *notes]

    if options.json:
        print_json([{"condition": name, **dataclasses.asdict(figure)} for name, figure in figures])
    else:
        rows = [(name, *figure.cells()) for name, figure in figures]
        print_table(("CONDITION", "WHAT", "FIGURE", "AGAINST", "RATIO"), rows)
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
