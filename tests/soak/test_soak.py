import re
import subprocess
import sys
from pathlib import Path

import pytest


def soak(*options):
    done = subprocess.run(
        [sys.executable, "-m", "tests.soak", "--seed=1", *options],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.timeout(300)
def test_every_guarantee_holds_through_a_quarter_of_a_minute_of_faults():
    report = soak("--seconds=15", "--faults=30")
    assert int(re.search(r"faults: (\d+)", report)[1]) >= 30
    assert re.search(r"links seen.*local", report)
    assert re.search(r"links seen.*tcp", report)


@pytest.mark.timeout(300)
def test_every_guarantee_holds_on_encrypted_links():
    report = soak("--encrypt", "--transports=tcp", "--agents=4", "--seconds=0", "--faults=20")
    assert re.search(r"links seen after a round: encrypted tcp \d+\n", report)
