"""The test pattern: bytes that any peer may read from an agent to check the path between them."""

import hashlib

PATTERN_KEY = ""  # Peers look the pattern up by this name, which no other region can have.
PATTERN_BYTES = 512 * 2**10


def pattern_of(run: str) -> bytes:
    return hashlib.shake_128(run.encode()).digest(PATTERN_BYTES)
