"""Skips a test for what the machine lacks."""

import os

import pytest

# This also runs what is left out to keep `make test` short: the same checks, in slower settings.
IS_THOROUGH = os.environ.get("MESHRDMA_THOROUGH") == "1"
SKIPS_ARE_FAILURES = os.environ.get("MESHRDMA_NO_SKIPS") == "1"


def require(condition, what, remedy):
    if not condition:
        pytest.skip(f"needs {what}; to enable it: {remedy}")
