"""Bytes that any peer may read from an agent and check, to prove that the path between works."""

import hashlib

SAMPLE_KEY = ""  # no region can have this name
SAMPLE_BYTES = 512 * 2**10


def sample_of(run: str) -> bytes:
    return hashlib.shake_128(run.encode()).digest(SAMPLE_BYTES)
