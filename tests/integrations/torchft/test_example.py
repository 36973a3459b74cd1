"""The example, which is a real run with torchft's lighthouse and a killed replica."""

import subprocess
import sys
from pathlib import Path

import pytest

_EXAMPLE = Path(__file__).parents[3] / "examples" / "torchft_recovery.py"


@pytest.mark.timeout(400)
def test_a_killed_replica_is_healed():
    done = subprocess.run([sys.executable, _EXAMPLE], capture_output=True, text=True, timeout=380)
    assert done.returncode == 0, done.stderr
    assert "successor healed at step 5" in done.stdout
    assert "verified: weights and optimizer state are equal after step 10" in done.stdout
