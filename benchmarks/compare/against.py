"""Runs the comparison's cases for meshrdma on the working tree and on a commit, in turns."""

import argparse
import collections
import contextlib
import dataclasses
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from ctrlplane._terminal import print_table

from . import driver, lineup
from .paths import OUTPUT, ROOT

_HOME = OUTPUT / "against"
# This interpreter lacks the editable install, which would take precedence over PYTHONPATH.
_PYTHON = _HOME / "bare" / "bin" / "python"
_TURNS_PER_START = 4
_SECONDS_PER_TURN = 0.15


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--cases", default="", metavar="PREFIX,...", help="default: all")
    parser.add_argument("--starts", type=int, default=8, help="of the processes; default: 8")
    options = parser.parse_args()
    # The guest can only use what the host has built.
    is_guest = os.environ.get("MESHRDMA_LAB") == "1"
    if not is_guest:
        _install(options.commit)
    rows = []
    for entry in [lineup.ONE_CABLE] if is_guest else lineup.PAIRS:
        cases = [it for it in entry.cases if it.name.startswith(tuple(options.cases.split(",")))]
        # A build that polls busily would take a core from the other during that one's turn.
        if entry.family == "meshrdma" and cases and "MESHRDMA_BUSY_POLL" not in entry.env:
            print(f"Measuring {entry.contender}", file=sys.stderr)
            rows += _compare(dataclasses.replace(entry, cases=tuple(cases)), options.starts)
    print_table(("PATH", "CASE", "THEN, µs", "NOW, µs", "TIME", "QUARTILES"), rows)


def _install(commit: str) -> None:
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", _HOME / "bare"], check=True)
    with tempfile.TemporaryDirectory() as then:
        archive = subprocess.check_output(["git", "archive", "--end-of-options", commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", then], input=archive, check=True)
        for name, source in (("then", Path(then)), ("now", ROOT)):
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
            pip += ["--no-build-isolation", "--target", str(_HOME / name), str(source)]
            subprocess.run(pip, check=True)


def _compare(entry: lineup.Entry, starts: int) -> list[tuple[str, ...]]:
    """Each ratio is of two turns that follow each other, since a shared host's speed drifts."""
    times: dict[tuple[str, str], list[float]] = collections.defaultdict(list)
    for start in range(starts):
        with contextlib.ExitStack() as stack:
            pairs = [
                (
                    name,
                    stack.enter_context(
                        driver.connected_pair(_using_build(entry, name), entry.cases)
                    ),
                )
                for name in ("then", "now")[:: 1 if start % 2 else -1]
            ]
            for case in entry.cases * _TURNS_PER_START:
                for name, pair in pairs:
                    for metric, value in pair.measure(case, _SECONDS_PER_TURN).items():
                        times[name, metric].append(value)
    rows: list[tuple[str, ...]] = []
    for metric in dict.fromkeys(metric for _, metric in times):
        then, now = times["then", metric], times["now", metric]
        low, middle, high = statistics.quantiles(
            new / old for old, new in zip(then, now, strict=True)
        )
        medians = (f"{statistics.median(each) * 1e6:,.3f}" for each in (then, now))
        rows.append(
            (entry.contender, metric, *medians, f"{middle:.3f}x", f"{low:.2f} to {high:.2f}")
        )
    return rows


def _using_build(entry: lineup.Entry, name: str) -> lineup.Entry:
    """The entry's control plane runs from that build too, since releases need not interoperate."""
    packages = Path(np.__file__).parents[1]
    path = os.pathsep.join(map(str, [_HOME / name, ROOT, packages]))
    environment = {**entry.env, "PYTHONPATH": path, "PYTHONSAFEPATH": "1"}
    return dataclasses.replace(entry, setting=name, env=environment, interpreter=_PYTHON)


if __name__ == "__main__":
    main()
