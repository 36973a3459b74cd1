"""The rdma rounds. `run` boots the lab once, and the guest runs this module as a program."""

import contextlib
import json
import os
import platform
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path

from tests import lab

from . import driver, lineup
from .cases import STRIPED_READ
from .contenders import perftest
from .results import Results, announce

_SECONDS_PER_CASE = 1.0  # longer than on the host: emulation moves only tens of MB a second
_CABLES = {"cable-1-share": "net0", "cable-2-share": "net2"}  # the initiator's ends


def run(results: Results, contenders: Collection[str], cases: Collection[str], rounds: int) -> None:
    print("Running the rdma cases in the soft-RoCE guest", file=sys.stderr)
    command = [sys.executable, "-m", __name__, json.dumps([list(contenders), list(cases), rounds])]
    with tempfile.TemporaryDirectory() as out:
        done = lab.run(command, timeout=300 + 120 * rounds, out=out)
        if done.returncode != 0:
            raise RuntimeError(f"the rdma cases failed in the guest:\n{done.stdout}{done.stderr}")
        from_guest = Results.load(Path(out) / "results.json")
    results.about.update(from_guest.about)
    results.samples.extend(from_guest.samples)


def _run_rounds(contenders: list[str], cases: list[str], rounds: int) -> Results:
    results = Results({"Guest": f"soft-RoCE on Linux {platform.release()}, emulated by QEMU"})
    one_cable, two_cables = lineup.ONE_CABLE, lineup.TWO_CABLES
    chosen = [case for case in one_cable.cases if case.name in cases]

    with contextlib.ExitStack() as stack:
        # The pair is kept across rounds, since Python starts slowly here and idle agents sleep.
        pair = None
        if chosen and one_cable.contender in contenders:
            pair = stack.enter_context(driver.connected_pair(one_cable, chosen))
        for number in range(1, rounds + 1):
            for case in chosen:
                announce(number, case.name)
                if lineup.PERFTEST in contenders:
                    results.add(lineup.PERFTEST, perftest.measure(case))
                if pair is not None:
                    results.add(one_cable.contender, pair.measure(case, _SECONDS_PER_CASE))

    if STRIPED_READ.name in cases and two_cables.contender in contenders:
        with driver.connected_pair(two_cables, [STRIPED_READ]) as pair:
            for number in range(1, rounds + 1):
                announce(number, STRIPED_READ.name)
                results.add(two_cables.contender, _measure_striped(pair))
    return results


def _measure_striped(pair: driver.Pair) -> dict[str, float]:
    before = _received_bytes()
    figures = pair.measure(STRIPED_READ, _SECONDS_PER_CASE)
    carried = {cable: count - before[cable] for cable, count in _received_bytes().items()}
    total = sum(carried.values())
    if total < STRIPED_READ.size:
        raise AssertionError(f"the cables carried only {total} bytes, so the read went elsewhere")
    return figures | {cable: count / total for cable, count in carried.items()}


def _received_bytes() -> dict[str, int]:
    return {
        cable: int(Path(f"/sys/class/net/{end}/statistics/rx_bytes").read_text())
        for cable, end in _CABLES.items()
    }


if __name__ == "__main__":
    destination = Path(os.environ["LAB_OUT"]) / "results.json"
    _run_rounds(*json.loads(sys.argv[1])).save(destination)
