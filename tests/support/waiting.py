"""Waits for a condition, with the deadline that all tests share."""

import os
import time

IN_LAB = os.environ.get("MESHRDMA_LAB") == "1"

# Only a failing test waits this long. Emulation is slow.
DEADLINE = 90 if IN_LAB else 20


def eventually(condition, what="the condition", timeout=DEADLINE):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    pause = 0.001
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what} did not come true within {timeout} s"
        time.sleep(pause)
        pause = min(2 * pause, 0.05)
    return value
