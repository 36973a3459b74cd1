"""A server pauses for a collection only when garbage has piled up."""

import subprocess
import sys

from .support import ROOT, TIMEOUT

_PROGRAM = """
import asyncio, gc, sys
from ctrlplane._server import garbage

async def collections_after(work):
    before = gc.get_stats()[2]["collections"]
    for _ in range(sys.getallocatedblocks() // 10):
        work([])
    await asyncio.sleep(2 * garbage._CHECK_SECONDS)
    return gc.get_stats()[2]["collections"] - before

async def main():
    garbage._CHECK_SECONDS = 0.01
    garbage.collect_only_on_growth()
    print(await collections_after(len), await collections_after(lambda it: it.append(it)))

asyncio.run(main())
"""


def test_cycles_are_collected_and_other_allocations_cause_no_pause():
    command = [sys.executable, "-c", _PROGRAM]
    assert subprocess.check_output(command, cwd=ROOT, text=True, timeout=TIMEOUT) == "0 1\n"
