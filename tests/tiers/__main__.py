"""Runs tiers of the tests. A tier is one run of pytest, on the tests that its markers select."""

import argparse
import itertools
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.support.needs import IS_THOROUGH, SKIPS_ARE_FAILURES
from tests.tiers import settings


class Tier(NamedTuple):
    summary: str
    setting: Callable
    folders: str
    markers: str
    thinned: str = ""  # These folders run only one case of each test.
    cuda: str = ""  # This is the value of MESHRDMA_TEST_CUDA.
    too_slow: str = ""  # These markers are left out, unless MESHRDMA_THOROUGH is 1.


_NOT_FAST = "slow or system or download"

TIERS = {
    "fast": Tier(
        "quick tests that need no root, guest or download",
        settings.on_host,
        "tests",
        f"not ({_NOT_FAST})",
    ),
    "host": Tier(
        "the other tests that need no special setting",
        settings.on_host,
        "tests",
        _NOT_FAST,
        thinned="tests/conformance tests/faults",
        too_slow="thorough",
    ),
    "cuda": Tier(
        "the CUDA and conformance suites on the stand-in driver",
        settings.on_host,
        "tests/cuda tests/conformance",
        "cuda or conformance",
        thinned="tests/conformance",
        cuda="stand-in",
        too_slow="encrypted",
    ),
    "cuda-old": Tier(
        "the CUDA paths on a stand-in that lacks every optional call",
        settings.on_host,
        "tests/cuda",
        "old_driver",
        cuda="old-stand-in",
    ),
    "asan": Tier(
        "the conformance suite under AddressSanitizer and UBSan",
        settings.sanitized,
        "tests/conformance",
        "conformance",
        thinned="tests/conformance",
        too_slow="encrypted",  # The host tier runs encrypted links under this sanitizer, from C.
    ),
    "vllm": Tier(
        "a hand-off and a weight update between real vLLM servers, on the CPU",
        settings.with_vllm,
        "tests/integrations/vllm",
        "vllm_ci",
    ),
    "rdma": Tier(
        "the rdma cases, on soft-RoCE in a guest",
        settings.in_guest,
        "tests/rdma tests/conformance tests/faults",
        "rdma",
        thinned="tests/rdma tests/conformance tests/faults",
        too_slow="slow_in_guest",
    ),
    "rdma-cuda": Tier(
        "the rdma cases with device memory, on soft-RoCE and the stand-in driver",
        settings.in_guest,
        "tests/cuda tests/conformance",
        "rdma",
        thinned="tests/cuda tests/conformance",
        cuda="stand-in",
        too_slow="slow_in_guest or slow_in_cuda_guest",
    ),
}


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.tiers",
        description=f"{__doc__} Options that it does not know go to pytest.",
        epilog="".join(f"  {name:10} {tier.summary}\n" for name, tier in TIERS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--tiers", default=",".join(TIERS), metavar="NAME,...", help="default: all")
    options, for_pytest = parser.parse_known_args()
    names = options.tiers.split(",")
    if unknown := [name for name in names if name not in TIERS]:
        parser.error(f"there is no tier {unknown[0]!r}; there are {', '.join(TIERS)}")

    # Two guests at once slow each other more than twofold, so they take turns on one core while
    # the other tiers take turns on another. The first core then helps with those that are left.
    guests = [name for name in names if TIERS[name].setting is settings.in_guest]
    others = iter([name for name in names if name not in guests])
    queues = [itertools.chain(guests, others)]
    if not guests:
        for_pytest = ["--numprocesses=2", "--dist=worksteal", *for_pytest]
    elif guests != names:
        queues.append(others)

    def run_queue(queue):
        return [_run(name, for_pytest, is_alone=len(queues) == 1) for name in queue]

    with ThreadPoolExecutor() as threads:
        outcomes = [outcome for each in threads.map(run_queue, queues) for outcome in each]
    print(*(line for _, line in outcomes), sep="\n")
    return 0 if all(has_passed for has_passed, _ in outcomes) else 1


def _run(name, for_pytest, *, is_alone):
    """Return whether the tier has passed, and a line that says so."""
    tier, started = TIERS[name], time.monotonic()
    variables = {"MESHRDMA_TEST_CUDA": tier.cuda} if tier.cuda else {}
    # Beside another tier, its output is held back until it ends, so that the two do not mix.
    with tempfile.TemporaryFile(buffering=0) as held:
        output = sys.stdout.buffer if is_alone else held
        output.write(f"\nTier {name}: {tier.summary}\n".encode())
        output.flush()
        try:
            status = tier.setting([*_arguments(tier), *for_pytest], variables, output)
        except settings.Unavailable as remedy:
            return not SKIPS_ARE_FAILURES, f"{name}: not run; to enable it: {remedy}"
        finally:
            held.seek(0)
            shutil.copyfileobj(held, sys.stdout.buffer)
            sys.stdout.buffer.flush()
    verdict = f"FAILED with status {status}" if status else "passed"
    return not status, f"{name}: {verdict} in {time.monotonic() - started:.0f} s"


def _arguments(tier):
    arguments = ["-q", "-p", "no:cacheprovider", *tier.folders.split()]
    if IS_THOROUGH:
        return [*arguments, "-m", tier.markers]
    markers = f"({tier.markers}) and not ({tier.too_slow})" if tier.too_slow else tier.markers
    return [*arguments, "-m", markers, *(f"--thin={folder}" for folder in tier.thinned.split())]


if __name__ == "__main__":
    os.chdir(settings.ROOT)
    sys.exit(main())
